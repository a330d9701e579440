# shellcheck shell=bash
# The comparisons of Hinton et al. (2012). Each varies one setting of the small network of
# conf/study.yaml, and appends LABEL=MODEL_DIR to the array `points`.

# run_experiment LABEL [OPTIONS]: trains and scores one network. Optional variables:
#   study_features  the data root (default: data-fmllr)
#   study_train     the training set (default: train_tr in that root)
#   study_ali       its alignments
#   study_graph     the decoding graph
run_experiment() {
  local model_dir=$study_dir/${1//[ \/]/_} root=${study_features:-data-fmllr}
  local ali_dir=${study_ali:-$ali}
  senone train "${launch[@]}" --config conf/dnn.yaml --config conf/study.yaml "${@:2}" \
    "${study_train:-$root/train_tr}" "$root/train_cv" "$lang" "$ali_dir" "$ali_dir" "$model_dir"
  decode_and_score "$model_dir" "${study_graph:-$graph}" "$root" conf/decode_study.yaml
  points+=("$1=$model_dir")
}

run_pretraining_study() {
  local method activation
  for method in none rbm denoising contractive sparse growing; do
    # Generative layers are sigmoids, which conf/dnn.yaml then rectifies.
    case $method in none | growing) activation=relu ;; *) activation=sigmoid ;; esac
    senone pretrain-dbn "${launch[@]}" --config conf/dbn.yaml --config conf/study_dbn.yaml \
      --method "$method" --activation "$activation" --ali "$ali" \
      data-fmllr/train "$study_dir/${method}_layers"
    run_experiment "$method" --dbn "$study_dir/${method}_layers" --hid-layers 0
  done
}

run_depth_study() {
  for count in 1 2 4 6; do run_experiment "$count layers" --hid-layers "$count"; done
}

run_context_study() {
  for count in 0 2 5 8; do run_experiment "$((2 * count + 1)) frames" --splice "$count"; done
}

run_targets_study() {
  senone train-gmm --config conf/mono.yaml "${jobs[@]}" "$data/train" "$lang" exp/mono
  senone convert-ali "${jobs[@]}" "$ali" exp/mono "$study_dir/mono_ali"
  senone mkgraph "$graph_lang" exp/mono "$study_dir/mono_graph"
  study_ali=$study_dir/mono_ali study_graph=$study_dir/mono_graph \
    run_experiment "monophone states"
  run_experiment "tied states"
  senone align "${jobs[@]}" data-fmllr/train "$lang" \
    "$study_dir/tied_states" "$study_dir/own_ali"
  study_ali=$study_dir/own_ali run_experiment "realigned"
}

spectral_options=(--cmvn-opts=--norm-vars=false --delta-opts=--delta-order=2)
run_features_study() {
  local study_features
  study_features="$data"
  split_validation_set "$study_features"
  run_experiment MFCC "${spectral_options[@]}"
  make_filterbanks
  study_features=data-fbank
  split_validation_set "$study_features"
  run_experiment filterbanks "${spectral_options[@]}"
  study_features=data-fmllr
  split_validation_set "$study_features"
  run_experiment fMLLR
}

run_data_study() {
  for percent in 12 25 50; do
    senone hold-out --by utterance --cv-percent "$percent" data-fmllr/train_tr \
      "$study_dir/rest_$percent" "$study_dir/data_$percent"
    study_train=$study_dir/data_$percent run_experiment "$percent percent"
  done
  run_experiment "100 percent"
}

run_noise_study() {
  local snr set kind study_features
  make_filterbanks
  study_features=data-fbank
  split_validation_set "$study_features"
  run_experiment clean/DNN "${spectral_options[@]}"
  run_experiment clean/CNN --config conf/cnn.yaml --config conf/study_cnn.yaml
  for snr in 20 10; do
    for set in dev test; do
      senone make-feats --kind fbank --feature-config conf/fbank.conf --snr "$snr" "${jobs[@]}" \
        "$data/$set" "$study_dir/data_$snr/$set"
    done
    for kind in DNN CNN; do
      source_model_dir=$study_dir/clean_$kind decode_and_score "$study_dir/${snr}_dB_$kind" \
        "$graph" "$study_dir/data_$snr" conf/decode_study.yaml
      points+=("$snr dB/$kind=$study_dir/${snr}_dB_$kind")
    done
  done
}

# These are the recipe's own networks, not small ones.
run_sequence_study() {
  train_and_score_joint "$study_dir/weights" --learn weights
  train_and_score_joint "$study_dir/transitions" --learn weights,transitions
  points=("cross-entropy=exp/dnn" "+ weights=$study_dir/weights")
  points+=("+ transitions=$study_dir/transitions" "+ LM scores=exp/dnn_joint" "dnn_crf=exp/dnn_crf")
}

# A bigram from counts, beside the LM scores that joint training learns.
run_bigram_study() {
  senone write-transcripts "$data/train" "$data/local/transcripts.txt"
  senone train-lm --order 2 --lexicon "$lexicon" "$data/local/transcripts.txt" "$study_dir/lm"
  senone prepare-lang "${lang_options[@]}" "$lexicon" "$study_dir/lm/lm.arpa" "$study_dir/lang"
  senone mkgraph "$study_dir/lang" "$gmm" "$study_dir/graph"
  grammar_lang=$study_dir/lang source_model_dir=exp/dnn_mmi \
    decode_and_score "$study_dir/counted" "$study_dir/graph" data-fmllr conf/decode_dnn.yaml
  points=("dnn_mmi=exp/dnn_mmi" "dnn_joint=exp/dnn_joint")
  points+=("dnn_mmi with a counted bigram=$study_dir/counted")
}
