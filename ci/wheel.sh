#!/usr/bin/env bash
# Builds the wheel from the sdist, and runs it as a user would: outside the checkout, with no compiler and no home.
# Needs Linux on x86-64, and installs QEMU if it is missing.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/setup.sh dev
checkout="$PWD" tools="$PWD/.venv/bin"
scratch="$(mktemp -d)"
trap 'rm -rf "$scratch"' EXIT
logged() { "$@" >"$scratch/log" 2>&1 || { cat "$scratch/log"; exit 1; }; }
said() { grep -q "$1" "$scratch/log" || { cat "$scratch/log"; echo "Expected: $1"; exit 1; }; }
if ! command -v qemu-x86_64 >/dev/null; then
    logged $([ "$(id -u)" = 0 ] || echo sudo) sh -c 'apt-get update && apt-get install -y --no-install-recommends qemu-user'
fi

logged "$tools/python" -m build --outdir "$scratch/built" .
PATH="$tools:$PATH" logged auditwheel repair --plat manylinux_2_28_x86_64 --wheel-dir "$scratch/dist" "$scratch"/built/*.whl

# The new environment borrows its dependencies from .venv. Python does not follow that folder's .pth files from here,
# so the checkout stays invisible.
packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$tools/python" -m venv --without-pip "$scratch/venv"
install() { logged "$tools/python" -m pip --python "$scratch/venv" install --verbose --no-deps --force-reinstall "$@"; }
install "$scratch"/dist/*.whl
packages .venv >"$(packages "$scratch/venv")/dependencies.pth"

cd "$scratch"
mkdir -m 555 home
mkdir support && ln -s "$checkout/tests" support/tests
"$tools/python" -c '
import huggingface_hub, skimage.data, skimage.io
print(huggingface_hub.snapshot_download("facebook/detr-resnet-50", allow_patterns=["*.json", "*.safetensors"]))
skimage.io.imsave("coffee.png", skimage.data.coffee())' >model
bare() { env -i HOME="$scratch/home" PATH="$scratch/venv/bin" PYTHONPATH="$scratch/support" "$@"; }

logged bare accel-detr doctor
said "cpu  *came with the package"
logged bare python -m tests.support.installed "$(cat model)" coffee.png
said "cup  *0\.9"
[ -z "$(ls -A home)" ] || { echo "It wrote into the home folder: $(find home)"; exit 1; }
bare python -m tests.support.shipped
bare "$(command -v qemu-x86_64)" -cpu Nehalem venv/bin/python -m tests.support.shipped baseline

# With no compiler, the source installs too, says what that costs, and still finds the cup.
CXX=absent install built/*.tar.gz
said "installed without its CPU kernels"
logged bare accel-detr detect coffee.png --model "$(cat model)" --size 400
said "warning: .*install g++"
said "cup  *0\.9"
