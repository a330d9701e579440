#!/usr/bin/env bash
# Your own corpus: --corpus names Kaldi data directories, or a CSV or TSV of audio and text.

# Called directly, the script restarts under `senone run`, which defines the variables and functions.
[[ ${recipe_dir:-} ]] || exec "$(dirname "$0")/../../run.sh" "$(dirname "$0")" "$@"

if should_run_stage 0 "Import the corpus, and divide it by speaker"; then
  run_in_caller_directory prepare_data --corpus "$corpus" --lm-text "$given_lm_text" "$PWD/data"
fi

run_shared_stages
print_results "Custom corpus"
