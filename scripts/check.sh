#!/usr/bin/env bash
# What to run before a commit: lint, then the tests that need no device. Arguments go to pytest.
set -euo pipefail
scripts=$(dirname "$0")
"$scripts/run_ci.sh" lint
exec "$scripts/run_test.sh" -m 'not npu and not benchmark and not sweep' "$@"
