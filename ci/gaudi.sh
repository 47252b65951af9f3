#!/usr/bin/env bash
# The hardware tests and the benchmark, in lazy and in eager mode. Run it in Intel's container (docs/gaudi.md).
set -uo pipefail
cd "$(dirname "$0")/.."

python="${PYTHON:-python3}"
export PYTHONPATH="$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}" GAUDI2_CI=1 RUN_SLOW=1
"$python" -c 'import sys; from accel_detr.hpu import bridge; sys.exit(bridge.problem())' || exit 1

failed=()
for mode in 1 0; do
    echo "== PT_HPU_LAZY_MODE=$mode"
    PT_HPU_LAZY_MODE=$mode ACCEL_DETR_TEST_ON_THE_CARD=1 "$python" -m pytest tests/hpu/test_hardware.py || failed+=("tests($mode)")
    PT_HPU_LAZY_MODE=$mode "$python" -m benchmarks.gaudi || failed+=("benchmark($mode)")
done
echo "Failed: ${failed[*]:-nothing}."
[ ${#failed[@]} = 0 ]
