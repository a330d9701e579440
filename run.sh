#!/usr/bin/env bash
# ./run.sh [RECIPE] [options]   sets up on first use, then runs the recipe (default: demo)
# ./run.sh RECIPE --help        lists its options, systems and stages
# ./run.sh --test [ARGS]        runs the tests, after the same set-up; ARGS go to pytest
# ./run.sh --setup              only sets up

set -euo pipefail

root=$(cd "$(dirname "$0")" && pwd)
venv=$root/.venv

# shellcheck source=local/setup.sh
source "$root/local/setup.sh"
is_environment_current || create_environment >&2

case ${1:-} in
  --setup)
    exec "$venv/bin/python" -P -m steps_py setup
    ;;
  --test)
    shift
    "$venv/bin/python" -P -m steps_py setup
    cd "$root"
    exec "$venv/bin/python" -m pytest -n auto --dist loadgroup --no-loadscope-reorder "$@"
    ;;
  *)
    exec "$venv/bin/python" -P -m steps_py run "$@"
    ;;
esac
