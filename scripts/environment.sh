# Sourced by the other scripts. It creates .venv with the pinned packages and this checkout, and activates it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/.venv

# The tests start hundreds of interpreters, and each would compile the package again.
unset PYTHONDONTWRITEBYTECODE

has_npu() {
  [[ -e /dev/davinci_manager ]]
}

# prepare_environment REQUIREMENTS: install that file of scripts/, unless it and the project are as they last were.
prepare_environment() {
  # torch_npu is tied to the host's CANN and to one PyTorch, so an Ascend host keeps the environment that is active.
  if has_npu || [[ ${OPS_TILELANG_NO_VENV:-0} == 1 ]]; then
    return
  fi
  local stamp=$venv/$1.installed wanted
  wanted=$(cat "$root"/scripts/requirements*.txt "$root/pyproject.toml" <(echo "$root") | cksum)
  if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
    echo "Installing $1 into $venv" >&2
    [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
    "$venv/bin/python" -m pip install --quiet --requirement "$root/scripts/$1" --editable "$root" >&2
    echo "$wanted" >"$stamp"
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
