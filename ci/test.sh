#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest; VENV=.venv-4.55 tests on transformers 4.55.
set -euo pipefail
cd "$(dirname "$0")/.."

venv="${VENV:-.venv}"
if [ "$venv" = .venv-4.55 ]; then ci/setup-4.55.sh; else ci/setup.sh test; fi
exec "$venv/bin/python" -m pytest "$@"
