#!/usr/bin/env bash
# Runs tests/hpu over the real graph, weight-sharing and overwrite modules of Intel's bridge. It needs no Gaudi.
# Usage: ci/bridge.sh CHECKOUT [pytest arguments]    (of HabanaAI/gaudi-pytorch-bridge; VENV as for ci/test.sh)
set -euo pipefail

if [ ! -f "${1:-}/python_packages/habana_frameworks/torch/hpu/graphs.py" ]; then
    echo "'${1:-}' is no checkout of HabanaAI/gaudi-pytorch-bridge. Usage: ci/bridge.sh CHECKOUT [pytest arguments]" >&2
    exit 2
fi
STANDIN_BRIDGE="$(cd "$1" && pwd)"
export STANDIN_BRIDGE PYTHONDONTWRITEBYTECODE=1 VENV="${VENV:-.venv-oldest}"
exec "$(dirname "$0")/test.sh" tests/hpu "${@:2}"
