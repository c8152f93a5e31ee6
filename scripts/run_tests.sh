#!/usr/bin/env bash
# Another name for run_test.sh.
exec "$(dirname "$0")/run_test.sh" "$@"
