#!/usr/bin/env bash
# Makes .venv-oldest with what a Gaudi has: torch 2.7, transformers 4.55 and optimum-habana. PyAV is the oldest allowed.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venv-oldest
cmp -s pyproject.toml "$venv/installed" && exit

[ -x $venv/bin/python ] || "${PYTHON:-python3}" -m venv $venv
$venv/bin/python -m pip install --quiet --editable ".[test,hpu]" "torch==2.7.*" "torchvision==0.22.*" "transformers==4.55.*" "av==17.1.*"
cp pyproject.toml "$venv/installed"
