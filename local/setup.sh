# shellcheck shell=bash
# Creates the virtual environment $venv for the checkout $root. Sourced by run.sh.

python_version=$(<"${root:?}/.python-version")
torch_build=${SENONE_TORCH:-auto}
torch_index=${SENONE_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
supported_platforms="Linux with glibc 2.28 or later (x86-64 or ARM64), and macOS 14 or later on Apple silicon"

exit_with_error() {
  echo "run.sh: $*" >&2
  exit 1
}

# The root is included because a virtual environment holds absolute paths.
print_environment_key() {
  echo "$root $python_version $(cat "$root/setup.cfg" "$root/constraints.txt" | cksum)"
}

is_environment_current() {
  [[ -x ${venv:?}/bin/python && -f $venv/.ready ]] || return 1
  [[ $(<"$venv/.ready") == "$(print_environment_key)" ]] || return 1
  grep -q "^version = $python_version\." "$venv/pyvenv.cfg" || return 1
  [[ $torch_build == auto || $torch_build == "$(<"$venv/.torch-build")" ]]
}

# Succeeds if the interpreter $1 has $python_version, can create a virtual environment, and is
# not a free-threaded build, for which several dependencies have no wheel.
is_required_python() {
  "$1" -I -c '
import ensurepip, sys, sysconfig
version = "%d.%d" % sys.version_info[:2]
sys.exit(version != sys.argv[1] or bool(sysconfig.get_config_var("Py_GIL_DISABLED")))
' "$python_version" 2>/dev/null
}

# Installs conda-forge's Python into the prefix $1, using any Python 3 that has pip or venv.
install_python() (
  prefix=$1 bootstrap_directory=$(mktemp -d)
  trap 'rm -rf "$bootstrap_directory"' EXIT
  # pyenv's shims fail in a directory whose .python-version names a version that it lacks.
  cd "$bootstrap_directory" || exit
  python=${PYTHON:-python3}
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    "$python" -m venv venv >/dev/null 2>&1 || exit_with_error \
      "senone needs Python $python_version, or any Python 3 with pip or venv to install it;" \
      "$python has neither (on Debian and Ubuntu, install python3-venv)"
    python=$PWD/venv/bin/python
  fi
  echo "Python $python_version was not found; installing it from conda-forge into $prefix"
  "$python" -m pip install --quiet --only-binary=:all: --target packages py-rattler ||
    exit_with_error "could not install py-rattler; senone runs on $supported_platforms"
  PYTHONPATH=$PWD/packages:$root "$python" -m steps_py.core.conda \
    "$prefix" "python $python_version.* *_cp${python_version/./}" || exit
  touch "$prefix/.installed"
)

# Sets $python to an interpreter of $python_version.
find_or_install_python() {
  for python in ${PYTHON:+"$PYTHON"} "python$python_version" python3; do
    if is_required_python "$python"; then return; fi
  done
  local cache=${SENONE_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/senone}
  mkdir -p "$cache/tools"
  local prefix
  prefix=$(cd "$cache/tools" && pwd)/python-$python_version
  python=$prefix/bin/python$python_version
  [[ -f $prefix/.installed ]] || install_python "$prefix" || exit
}

has_nvidia_driver() {
  [[ -e /proc/driver/nvidia/version ]] || command -v nvidia-smi >/dev/null
}

# Runs in the checkout, because pip would split a constraints path with spaces or brackets.
run_pip_install() {
  local options=(--only-binary=:all:)
  if [[ ${SENONE_COMPILE:-false} == true ]]; then options=(--prefer-binary); fi
  (cd "$root" && "$venv/bin/python" -m pip install "${options[@]}" -c constraints.txt "$@")
}

# Installs torch's CPU build if it applies, and writes the chosen build to .torch-build.
# PyPI's Linux build depends on several GB of CUDA libraries; its macOS build does not.
install_cpu_torch() {
  local requirement build=cuda
  requirement=$(grep '^torch==' "$root/constraints.txt")+cpu
  local arguments=(--no-deps --index-url "$torch_index" "$requirement")
  if [[ $(uname) != Linux ]]; then
    build=$torch_build
  elif [[ $torch_build == cpu ]] || { [[ $torch_build == auto ]] && ! has_nvidia_driver; }; then
    if run_pip_install --dry-run --retries 0 --timeout 5 "${arguments[@]}" >/dev/null 2>&1; then
      run_pip_install "${arguments[@]}" || exit
      build=cpu
    elif [[ $torch_build == cpu ]]; then
      exit_with_error "SENONE_TORCH is cpu, but $requirement is not available from $torch_index"
    else
      echo "$requirement is not available from $torch_index; installing the larger CUDA build"
    fi
  fi
  echo "$build" >"$venv/.torch-build"
}

create_environment() {
  [[ $torch_build =~ ^(auto|cpu|cuda)$ ]] ||
    exit_with_error "SENONE_TORCH must be auto, cpu or cuda, got '$torch_build'"
  local python
  find_or_install_python
  echo "Setting up $venv with Python $python_version; this happens once"
  "$python" -m venv --clear "$venv" || exit
  install_cpu_torch
  run_pip_install -e '.[test]' || exit_with_error \
    "pip could not install the packages on $(uname -sm); its error is above. Wheels exist for" \
    "$supported_platforms. Elsewhere, SENONE_COMPILE=true lets pip compile what it can"
  # pip compiles no bytecode for an editable install, and PYTHONDONTWRITEBYTECODE may be set.
  "$venv/bin/python" -m compileall -q "$root/steps_py"
  print_environment_key >"$venv/.ready"
}
