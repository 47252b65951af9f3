#!/usr/bin/env bash
# Sets up .venv and runs the example with its detections printed. Arguments go to the example.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"

"$root/ci/setup.sh" examples
exec "$root/.venv/bin/python" "$root/examples/object-detection/run_example.py" --print_result "$@"
