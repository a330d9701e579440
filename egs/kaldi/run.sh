#!/usr/bin/env bash
# The neural systems on top of a GMM that Kaldi's own scripts trained. Their directories are
# only read: what the stages need is copied into the work directory.

# Called directly, the script restarts under `senone run`, which defines the variables and functions.
[[ ${recipe_dir:-} ]] || exec "$(dirname "$0")/../../run.sh" "$(dirname "$0")" "$@"

if should_run_stage 0 "Import the data directories and the GMM"; then
  run_in_caller_directory senone import-dir "$given_data" "$PWD/data/train"
  run_in_caller_directory senone import-dir "$given_dev" "$PWD/data/dev"
  run_in_caller_directory senone import-dir "$given_test" "$PWD/data/test"
  senone check-leaks data/{train,dev,test} data/leak_check
  senone import-dir "$given_gmm" "$gmm"
fi

if should_run_stage 1 "Align the training data, unless --ali is given" && [[ -z $given_ali ]]; then
  senone align "${jobs[@]}" data/train "$lang" "$gmm" "$ali"
fi

if should_run_stage 2 "Build the graph, unless --graph is given" && [[ -z $given_graph ]]; then
  senone mkgraph "$lang" "$gmm" "$graph"
fi

if should_run_stage 3 "Decode with the GMM, which also adapts to the dev and test speakers"; then
  decode_and_score "$gmm" "$graph" data conf/decode_gmm.yaml
fi

run_shared_stages
print_results "Neural systems on the Kaldi GMM ${gmm#exp/}"
