#!/usr/bin/env bash
# Runs the tests on all cores, after setting up .venv. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare_environment requirements-dev.txt
cd "$root"
exec python -m pytest --numprocesses auto --dist worksteal "$@"
