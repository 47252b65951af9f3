#!/usr/bin/env bash
# Builds the wheel from the sdist, installs it outside the checkout and runs it there.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/setup.sh dev
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
.venv/bin/python -m build --outdir "$scratch/dist" . >"$scratch/build.log" 2>&1 || { cat "$scratch/build.log"; exit 1; }

# The new environment borrows its dependencies from .venv. Python does not follow that folder's .pth files from here,
# so the checkout stays invisible.
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
.venv/bin/python -m venv "$scratch/venv"
"$scratch/venv/bin/python" -m pip install --quiet --no-deps "$scratch"/dist/*.whl
packages .venv >"$(packages "$scratch/venv")/dependencies.pth"

cd "$scratch"
export ACCEL_DETR_CACHE="$scratch/cache"
venv/bin/python - <<'PYTHON'
import pathlib, sys
import accel_detr

package = pathlib.Path(accel_detr.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").is_file()
PYTHON
venv/bin/accel-detr doctor
venv/bin/accel-detr bench --family deformable_detr --backend cpu --size 128x160 --runs 1
