# shellcheck shell=bash
# Source this to put senone and Kaldi on PATH. Kaldi is $KALDI_ROOT's, else the one on PATH,
# else the one that run.sh installed.

senone_root=$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")" && pwd)
if [[ ! -x $senone_root/.venv/bin/python ]] ||
  ! grep -q "^version = $(<"$senone_root/.python-version")\." "$senone_root/.venv/pyvenv.cfg"; then
  echo "path.sh: senone is not set up yet; run $senone_root/run.sh --setup" >&2
elif senone_path=$("$senone_root/.venv/bin/python" -P -m steps_py path); then
  export PATH=$senone_path
fi
unset senone_root senone_path
