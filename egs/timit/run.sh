#!/usr/bin/env bash
# TIMIT phone recognition, for those who own the corpus (LDC93S1): --corpus names its directory.

# Called directly, the script restarts under `senone run`, which defines the variables and functions.
[[ ${recipe_dir:-} ]] || exec "$(dirname "$0")/../../run.sh" "$(dirname "$0")" "$@"

if should_run_stage 0 "Write TIMIT's data directories, in 48 phones"; then
  prepare_data --corpus "$corpus" data
fi

run_shared_stages
print_results "TIMIT: the core test set, scored in 39 phones"
