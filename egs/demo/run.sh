#!/usr/bin/env bash
# A small synthetic corpus, generated locally. It runs the stages in a few minutes;
# its WERs are not representative of real speech.

# Called directly, the script restarts under `senone run`, which defines the variables and functions.
[[ ${recipe_dir:-} ]] || exec "$(dirname "$0")/../../run.sh" "$(dirname "$0")" "$@"

if should_run_stage 0 "Synthesise the corpus"; then
  prepare_data --config conf/corpus.yaml --corpus "$corpus" data
fi

run_shared_stages
print_results "Demo: synthetic speech, with held-out synthetic speakers"
