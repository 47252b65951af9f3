#!/usr/bin/env bash
# Everything that needs a GPU, offline, in steps of at most 8 minutes each.
# Usage: ci/cuda.sh [--rehearse] [STEP...]    (default: every step, in this order)
#   checks trained ours operators attention detector training sanitize exported peers-DETR-R50 peers-RT-DETR-R50 peers-RF-DETR-M ...
# Runs from the source tree with $PYTHON (default: .venv's, or python3), and leaves cuda-logs.tar.gz in $LOGS.
# With --rehearse it goes through the same steps on the emulator.
set -uo pipefail
cd "$(dirname "$0")/.."

python="${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}"
logs="$(mktemp -d)" archive="${LOGS:-$(mktemp -d)}/cuda-logs.tar.gz"
mkdir -p "$(dirname "$archive")"
export PYTHONPATH="$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
export ACCEL_DETR_CACHE="${ACCEL_DETR_CACHE:-$PWD/.kernel_cache}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

# Only our kernels are instrumented. Without torch's allocator, every tensor is an allocation with bounds of its own.
ours="regex=^(forward(_around)?|backward_(atomic|sorted)|link_sorted|gather|solve|layer_norm|convolve|select_largest)$"
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name "$ours" --tool)
pytest=(env OMP_NUM_THREADS=2 "$python" -m pytest -q --tb=short -p no:cacheprovider --gpu)
benchmark=("$python" -m benchmarks.gpu)
limit="${LIMIT:-470}" workers=$((($(nproc) + 1) / 2))
if [ "${1:-}" = --rehearse ]; then
    shift
    sanitizer=(bash -c 'shift; exec "$@"' --) benchmark=("$python" -m tests.cuda.rehearsal)
    pytest[-1]=--exhaustive
    limit=1500
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python finds no GPU. ci/cuda.sh --rehearse runs without one." >&2
    exit 1
fi

failed=()
declare -A running
start() { # name, then the command
    timeout -s INT -k 10 $limit "${@:2}" >"$logs/$1.log" 2>&1 &
    running[$1]=$!
}
wait_for_all() {
    for name in "${!running[@]}"; do
        wait "${running[$name]}" || { failed+=("$name ($?)"); tail -n 40 "$logs/$name.log"; }
        echo "$name: $(tail -n 1 "$logs/$name.log")"
    done
    running=()
}
measure() { # name, then the benchmark's arguments
    timeout -s INT -k 10 $limit "${benchmark[@]}" "${@:2}" 2>&1 | tee "$logs/$1.log" || failed+=("$1")
}

checks() {
    start checks "${pytest[@]}" -p xdist.plugin -n "$workers" --dist worksteal --durations 10 tests/cuda --ignore=tests/cuda/test_{nvrtc,benchmark}.py
    wait_for_all
}
sanitize() {
    # Some sandboxes refuse it the device.
    if ! timeout 60 "${sanitizer[@]}" memcheck "$python" -c 'import torch; torch.cuda.is_available() and torch.ones(1).cuda()'; then
        echo "Skipped: compute-sanitizer cannot run here." | tee "$logs/sanitize.log"
        return
    fi
    for tool in memcheck racecheck synccheck; do
        limit=$((limit - 60)) start $tool "${sanitizer[@]}" $tool "${pytest[@]}" \
            tests/cuda/test_{deformable,around,layers,products,assignment}.py -k "variant or random or empty or locations or shared"
    done
    wait_for_all
}

steps=("$@")
[ $# -gt 0 ] || steps=(checks trained ours operators attention detector training sanitize exported peers-{DETR-R50,RT-DETR-R50,RF-DETR-M,D-FINE-L,Deformable-DETR})
for step in "${steps[@]}"; do
    echo "== $step"
    case $step in
        checks | sanitize) $step ;;
        exported) measure $step $step --models DETR-R50 D-FINE-N ;;
        peers-*) measure "$step" peers --models "${step#peers-}" ;;
        *) measure "$step" "$step" ;;
    esac
    tar -czf "$archive" -C "$logs" .
done
echo "Took $SECONDS s. The logs are in $archive. Failed: ${failed[*]:-nothing}."
[ ${#failed[@]} = 0 ]
