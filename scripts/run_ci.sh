#!/usr/bin/env bash
# Runs the tasks named, else the one in OPS_TILELANG_CI_TASK, else `all`. The first failure ends the run.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

simulators=(--backend ascend-sim --backend cuda-sim)

task_lint() {
  ruff check .
  ruff format --check .
  git ls-files -z '*.h' '*.cc' | xargs -0 clang-format --dry-run --Werror
  mypy
}

check_counts() {
  python -m pytest --run-benchmark --require-baselines -m "$1" "${simulators[@]}" --numprocesses auto --dist worksteal
}

# The tests that need no device; level 1 on the CPU's fastest instruction set, and its smoke tests on the others; and
# the simulators' counts of each operator's first benchmark.
task_cpu() {
  scripts/run_test.sh --backend cpu "${simulators[@]}"
  OPS_TILELANG_TEST_LEVEL=1 scripts/run_test.sh --from-level 1 --backend cpu -K 'not avx2|portable' -K test_smoke_on
  check_counts 'benchmark and not further'
}

# Every case, every tile's edge and the other benchmarks in both simulators. Each further kernel takes seconds to build.
task_simulators() {
  OPS_TILELANG_TEST_LEVEL=1 scripts/run_test.sh --from-level 1 "${simulators[@]}"
  check_counts further
}

task_wheel() (
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  scripts/build_wheel.sh "$scratch" | tail -n 1
  twine check --strict "$scratch"/*.whl
  python -m pip install --quiet --no-deps --target "$scratch/site" "$scratch"/*.whl
  cd "$scratch"
  export PYTHONPATH=$scratch/site OPS_TILELANG_CACHE_DIR=$scratch/cache
  [[ $(python -c 'import cann_ops_tilelang as ops; print(ops.__file__)') == "$scratch"/site/* ]] || exit
  for backend in cpu ascend-sim cuda-sim; do
    site/bin/ops-tilelang check expand_to_mhc_forward --case tokens=1, --backend "$backend"
  done
)

# The products and attention decide a model's speed, so a device checks and times them first, and whole models with them.
first_operators=(
  quantized_linear{,_backward} grouped_linear{,_backward,_weight_backward}
  sparse_attention_{forward,backward} lightning_indexer
)
first_tests='_linear|sparse_attention|lightning_indexer|test_on_accelerators'

task_npu() (
  export TILELANG_DEFAULT_TARGET=auto
  scripts/run_test.sh --backend ascend -K "$first_tests"
  python -m cann_ops_tilelang bench --backend ascend "${first_operators[@]}"
  scripts/run_test.sh --backend ascend -K "not $first_tests"
  TILELANG_DEFAULT_TARGET=pto scripts/run_test.sh --backend ascend
)

# on_gpu TESTS OPERATOR...: Most of the time is nvcc's and Inductor's, so the tests and a first pass of the benchmark
# build in parallel. Only the second pass, which has the GPU to itself, counts.
on_gpu() {
  local bench=(python -m cann_ops_tilelang bench --backend cuda --tokens 8192)
  python -m pytest -m 'not sweep and not benchmark' --backend cuda -K "$1" --numprocesses auto --dist worksteal
  shift
  echo "$@" | xargs --max-args $(($# / 24 + 1)) --max-procs 8 "${bench[@]}" >/dev/null 2>&1 || true
  "${bench[@]}" "$@"
}

# In the active environment, from the source tree, with no network.
task_gpu() (
  export PYTHONPATH=$root/src${PYTHONPATH:+:$PYTHONPATH}
  on_gpu "$first_tests" "${first_operators[@]}"
  listing='import sys; from cann_ops_tilelang.evaluation.cases import operators
print(*(each.name for each in operators() if "cuda" in each.backends and each.name not in sys.argv))'
  others=$(python -c "$listing" "${first_operators[@]}")
  on_gpu "not $first_tests" $others
)

task_benchmark() {
  OPS_TILELANG_RUN_BENCHMARK=1 scripts/run_test.sh
}

# Lowering and nvcc at model widths, real weights, and the simulator beside TileKernels, of which only the Python
# files are read.
task_sweep() {
  python -m pip install --quiet --no-deps --ignore-requires-python tile-kernels==2.1.0
  scripts/run_test.sh -m sweep
}

# The tests that meet the small dependencies, with each at its lower bound. transformers needs newer ones, and
# ml_dtypes must fit the old numpy. Some of these releases have no wheels for a Python after 3.11.
task_lowest() (
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  sed -n '/^dependencies/,/^\[project.scripts/p' pyproject.toml | grep -oE '[a-z_-]+>=[0-9.]+' |
    grep -vE '^(torch|tilelang|transformers)>' | sed 's/>=/==/' >"$scratch/lowest.txt"
  python -m pip install --quiet --no-warn-conflicts --target "$scratch/site" --requirement "$scratch/lowest.txt" ml_dtypes
  # The newer packages behind these still announce their pytest plugins.
  export PYTHONPATH=$scratch/site${PYTHONPATH:+:$PYTHONPATH} PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTEST_PLUGINS=xdist.plugin
  python -m pytest -x --backend cpu --ignore tests/checkpoint/test_loaders.py \
    tests/{checkpoint,cli,evaluation,stored,testing} tests/backends/test_cache.py
)

task_all() {
  task_lint
  task_cpu
  task_wheel
  if has_npu; then task_npu; else echo "The task npu did not run: this machine has no Ascend driver."; fi
}

(($#)) || set -- "${OPS_TILELANG_CI_TASK:-all}"
for task; do
  if ! declare -F "task_$task" >/dev/null; then
    echo "There is no task '$task'. Choose from lint, cpu, simulators, wheel, npu, gpu, benchmark, sweep, lowest and all." >&2
    exit 2
  fi
done
[[ $* == gpu ]] || prepare_environment requirements-dev.txt
cd "$root"
for task; do
  echo "== $task"
  "task_$task"
done
