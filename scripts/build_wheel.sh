#!/usr/bin/env bash
# Builds a wheel into dist/, or into the folder named, and lists what it holds.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
prepare_environment requirements-dev.txt
folder=${1:-$root/dist}
built=$(mktemp -d)
trap 'rm -rf "$built"' EXIT

rm -rf "$root/build" # setuptools would pack the files of an earlier build too
python -m build --wheel --no-isolation --outdir "$built" "$root" >"$built/log" 2>&1 || { cat "$built/log" >&2; exit 1; }
wheel=$(basename "$built"/*.whl)
mkdir -p "$folder"
mv "$built/$wheel" "$folder"
python -m zipfile --list "$folder/$wheel"
echo "Built $folder/$wheel"
