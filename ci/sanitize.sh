#!/usr/bin/env bash
# Runs the C++ kernels' tests under AddressSanitizer and UndefinedBehaviorSanitizer. Needs GCC on Linux.
set -euo pipefail
cd "$(dirname "$0")/.."

ci/setup.sh test
export CXX=g++ ACCEL_DETR_CACHE="$PWD/.kernel_cache"
export ACCEL_DETR_CXXFLAGS="-O1 -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
export ASAN_OPTIONS=detect_leaks=0 # Python never frees everything
runtime="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)"

# First, that it can fail: tell the kernel of more pixels than there are.
report="$(LD_PRELOAD="$runtime" .venv/bin/python -c '
import torch
from accel_detr.cpu import deformable
deformable.check_arguments = lambda *_: None
deformable._forward(torch.ones(1, 4, 1, 16), [5, 1], torch.full((1, 1, 1, 1, 2), 0.9), torch.ones(1, 1, 1, 1), [1], True)
' 2>&1 || true)"
grep -q heap-buffer-overflow <<<"$report" || { echo "The sanitizer missed a planted overflow: $report"; exit 1; }

LD_PRELOAD="$runtime" .venv/bin/python -m pytest -q --capture=sys tests/cpu/test_deformable.py -k "not opcheck"
