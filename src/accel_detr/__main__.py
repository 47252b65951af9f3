from accel_detr.cli.main import main

raise SystemExit(main())
