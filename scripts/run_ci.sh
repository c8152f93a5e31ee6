#!/usr/bin/env bash
# Runs the tasks named, else the one in OPS_TILELANG_CI_TASK, else `all`. The first failure ends the run.
set -euo pipefail
source "$(dirname "$0")/environment.sh"

task_lint() {
  ruff check .
  ruff format --check .
  git ls-files -z '*.h' '*.cc' | xargs -0 clang-format --dry-run --Werror
  mypy
}

# The tests that need no device, and the simulator's counts against their baselines.
task_cpu() {
  scripts/run_test.sh --backend cpu --backend ascend-sim
  python -m pytest --run-benchmark -m benchmark --backend ascend-sim --numprocesses auto --dist worksteal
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
  for backend in cpu ascend-sim; do
    site/bin/ops-tilelang check expand_to_mhc_forward --case tokens=1, --backend "$backend"
  done
)

task_npu() {
  for target in auto pto; do
    TILELANG_DEFAULT_TARGET=$target scripts/run_test.sh --backend ascend
  done
}

task_benchmark() {
  OPS_TILELANG_RUN_BENCHMARK=1 scripts/run_test.sh
}

# Lowering at model widths, real weights, and the simulator beside TileKernels, of which only the Python files are read.
task_sweep() {
  python -m pip install --quiet --no-deps --ignore-requires-python tile-kernels==2.1.0
  scripts/run_test.sh -m sweep
}

task_all() {
  task_lint
  task_cpu
  task_wheel
  if has_npu; then task_npu; else echo "The task npu did not run: this machine has no Ascend driver."; fi
}

(($#)) || set -- "${OPS_TILELANG_CI_TASK:-all}"
for task; do
  if ! declare -F "task_$task" >/dev/null; then
    echo "There is no task '$task'. Choose from lint, cpu, wheel, npu, benchmark, sweep and all." >&2
    exit 2
  fi
done
prepare_environment requirements-dev.txt
cd "$root"
for task; do
  echo "== $task"
  "task_$task"
done
