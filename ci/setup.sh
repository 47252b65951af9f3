#!/usr/bin/env bash
# Makes .venv and installs the checkout into it, unless that is already done.
# Usage: ci/setup.sh EXTRA    (examples, test or dev; PYTHON picks the interpreter)
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=".venv/installed-$1"
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing accel-detr[$1] into .venv; torch makes this take a few minutes." >&2
    .venv/bin/python -m pip install --quiet --editable ".[$1]" >&2
    for extra in examples test dev; do # each one includes those before it
        cp pyproject.toml ".venv/installed-$extra"
        [ "$extra" != "$1" ] || break
    done
fi
