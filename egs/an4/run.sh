#!/usr/bin/env bash
# AN4: 50 minutes of spelled names, numbers and dates, from Carnegie Mellon University.

# Called directly, the script restarts under `senone run`, which defines the variables and functions.
[[ ${recipe_dir:-} ]] || exec "$(dirname "$0")/../../run.sh" "$(dirname "$0")" "$@"

if should_run_stage 0 "Fetch AN4 and write its data directories"; then
  prepare_data --corpus "$corpus" data
fi

run_shared_stages
print_results "AN4: dev is every seventh training speaker"
