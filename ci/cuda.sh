#!/usr/bin/env bash
# Everything that needs a GPU, offline and within 8 minutes: tests, compute-sanitizer, then the benchmark.
# Runs from the source tree with $PYTHON (default: .venv's, or python3), and keeps its logs in $LOGS.
# With --rehearse it goes through the same steps on the emulator.
set -uo pipefail
cd "$(dirname "$0")/.."

python="${PYTHON:-$([ -x .venv/bin/python ] && echo .venv/bin/python || echo python3)}"
logs="${LOGS:-$(mktemp -d)}"
mkdir -p "$logs"
export PYTHONPATH="$PWD/src:$PWD${PYTHONPATH:+:$PYTHONPATH}" HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 OMP_NUM_THREADS=2
export ACCEL_DETR_CACHE="${ACCEL_DETR_CACHE:-$PWD/.kernel_cache}" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1

# Only our kernels are instrumented. Without torch's allocator, every tensor is an allocation with bounds of its own.
ours="regex=^(forward|backward_(atomic|linked|sorted)|link_sorted|gather|solve)$"
sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no --kernel-name "$ours" --tool)
pytest=("$python" -m pytest -q --tb=short -p no:cacheprovider --gpu)
benchmark=("$python" -m benchmarks.gpu)
checks_end=270 benchmark_end=470
if [ "${1:-}" = --rehearse ]; then
    sanitizer=(bash -c 'shift; exec "$@"' --) benchmark=("$python" -m tests.cuda.rehearsal)
    pytest[-1]=--exhaustive
    checks_end=900 benchmark_end=1200
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "$python finds no GPU. ci/cuda.sh --rehearse runs without one." >&2
    exit 1
fi

declare -A running
start() { # name, then the command
    timeout -k 5 "$checks_end" "${@:2}" >"$logs/$1.log" 2>&1 &
    running[$1]=$!
}
start kernels "${pytest[@]}" tests/cuda/test_{driver,deformable,assignment}.py
start graphs "${pytest[@]}" tests/cuda/test_graph.py -m "not slow"
start models "${pytest[@]}" tests/cuda/test_models.py -m "not slow"
start compiled-graphs "${pytest[@]}" tests/cuda/test_graph.py -m slow
start compiled-training "${pytest[@]}" tests/cuda/test_models.py -m slow
for tool in memcheck racecheck synccheck; do
    start $tool "${sanitizer[@]}" $tool "${pytest[@]}" tests/cuda/test_{deformable,assignment}.py -k "variant or random or empty or locations or shared"
done
# The peers compile meanwhile, so that the benchmark finds them in Inductor's cache.
for peer in {detr,deformable_detr}-{fp16,fp32}; do
    start "compile-$peer" "${benchmark[@]}" --only-compile "${peer%-*}" "${peer#*-}"
done

failed=()
for name in "${!running[@]}"; do
    wait "${running[$name]}" || { failed+=("$name ($?)"); echo "== $name"; tail -n 30 "$logs/$name.log"; }
done
grep -E "passed|failed|SUMMARY" "$logs"/*.log

timeout -k 5 $((benchmark_end - SECONDS)) "${benchmark[@]}" 2>&1 | tee "$logs/benchmark.txt" || failed+=(benchmark)
echo "Took $SECONDS s. Logs are in $logs. Failed: ${failed[*]:-nothing}."
[ ${#failed[@]} = 0 ]
