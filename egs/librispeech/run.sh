#!/usr/bin/env bash
# LibriSpeech: read English audiobooks (openslr.org/12). By default, five hours of training data.

# Called directly, the script restarts under `senone run`, which defines the variables and functions.
[[ ${recipe_dir:-} ]] || exec "$(dirname "$0")/../../run.sh" "$(dirname "$0")" "$@"

if should_run_stage 0 "Fetch LibriSpeech and write its data directories"; then
  fetch_lexicon=true fetch_lm=true
  if [[ -n $given_lexicon ]]; then fetch_lexicon=false; fi
  if [[ -n $given_lm$given_lm_text ]]; then fetch_lm=false; fi
  prepare_data --corpus "$corpus" --fetch-lexicon "$fetch_lexicon" --fetch-lm "$fetch_lm" \
    --train-sets "$train_sets" --dev-sets "$dev_sets" --test-sets "$test_sets" data
fi

run_shared_stages
print_results "LibriSpeech: trained on $train_sets; dev is $dev_sets, test is $test_sets"
