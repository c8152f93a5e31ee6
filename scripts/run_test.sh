#!/usr/bin/env bash
# Runs the tests, after setting up .venv: first the ordinary ones, then with fewer workers those that need much memory.
# Arguments go to pytest. With OPS_TILELANG_RUN_BENCHMARK=1 it runs only the benchmarks.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare_environment requirements-dev.txt
cd "$root"

if has_npu; then
  npus=$(python -c 'from cann_ops_tilelang.testing.devices import npus; print(len(npus()))')
  workers=$((npus * ${TILELANG_TEST_WORKERS_PER_NPU:-${OPS_TILELANG_TEST_WORKERS_PER_NPU:-2}}))
  large_workers=$((npus * ${TILELANG_TEST_WORKERS_PER_NPU_LARGE:-${OPS_TILELANG_TEST_LARGE_WORKERS_PER_NPU:-1}}))
  benchmarks=(--backend ascend --numprocesses "$npus")
else
  workers=auto
  large_workers=0
  benchmarks=(--numprocesses 0)
fi

if [[ ${OPS_TILELANG_RUN_BENCHMARK:-0} == 1 ]]; then
  exec python -m pytest --run-benchmark -m benchmark "${benchmarks[@]}" \
    --benchmark-regression-threshold 0.10 --benchmark-min-delta-us 1.0 "$@"
fi

large_tests=$(mktemp)
trap 'rm -f "$large_tests"' EXIT

# One stage may be empty, which pytest reports as 5. Both may not.
outcome=5
for stage in "ordinary $workers" "large $large_workers"; do
  status=0
  python -m pytest -x -m 'not sweep and not benchmark' --dist worksteal --count-large="$large_tests" \
    --stage "${stage% *}" --numprocesses "${stage#* }" "$@" || status=$?
  case $status in
    0) outcome=0 ;;
    5) ;;
    *) exit "$status" ;;
  esac
  [[ $(<"$large_tests") != 0 ]] || break # collecting takes seconds, and would find nothing
done
exit "$outcome"
