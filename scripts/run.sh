#!/usr/bin/env bash
# Runs the command line, after setting up .venv. Without arguments: bench --quick.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare_environment requirements.txt
(($#)) || set -- bench --quick
exec python -m cann_ops_tilelang "$@"
