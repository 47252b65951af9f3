#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest; VENV=.venv-oldest tests on torch 2.7 and transformers 4.55.
set -euo pipefail
cd "$(dirname "$0")/.."

venv="${VENV:-.venv}"
if [ "$venv" = .venv-oldest ]; then ci/setup-oldest.sh; else ci/setup.sh test; fi
exec "$venv/bin/python" -m pytest "$@"
