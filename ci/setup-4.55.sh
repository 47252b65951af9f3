#!/usr/bin/env bash
# Makes .venv-4.55: a twin of .venv with transformers 4.55 and optimum-habana. Hard links spare a second copy of torch.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/setup.sh test
twin=.venv-4.55
cmp -s pyproject.toml "$twin/installed" && exit

packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
.venv/bin/python -m venv --clear --without-pip "$twin"
cp -al "$(packages .venv)/." "$(packages $twin)"
# transformers 5 brings `kernels`, which 4.55 would import and fail on.
$twin/bin/python -m pip uninstall --quiet --yes kernels
$twin/bin/python -m pip install --quiet --editable ".[test,hpu]" "transformers==4.55.*"
cp pyproject.toml "$twin/installed"
