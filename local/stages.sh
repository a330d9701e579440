# shellcheck shell=bash
# The stages that all recipes share, in order. They run in the work directory, after the recipe's
# stage 0 has written data/{train,dev,test} and data/local. steps_py/core/systems.py lists the stages
# of each system. To run one by hand: cd WORK_DIR, source .senone/recipe.sh, and paste it.
#
# Every command here must be a senone step, because run_shared_stages first lists them.

# The lang directory and the features.

if should_run_stage 1 "Build the lang directory and the grammar"; then
  if [[ $units == phones ]]; then
    senone make-phone-task "$word_lexicon" data "$data"
    senone train-lm --config conf/lm.yaml --config conf/lm_phones.yaml \
      "$data/local/lm_text.txt" "$data/local/lm"
  elif [[ $units == subwords ]]; then
    senone write-transcripts data/train data/local/transcripts.txt
    senone make-subwords --config conf/subwords.yaml data/train "$lm_text" data/local/subwords
    senone train-lm --config conf/lm.yaml --config conf/lm_subwords.yaml \
      data/local/subwords/lm_text.txt data/local/lm_subwords
  elif [[ $lm == data/local/lm/lm.arpa ]]; then
    if [[ $lm_text == data/local/transcripts.txt ]]; then
      senone write-transcripts data/train "$lm_text"
    fi
    senone train-lm --config conf/lm.yaml --lexicon "$lexicon" "$lm_text" data/local/lm
  fi
  senone prepare-lang "${lang_options[@]}" "$lexicon" "$lm" "$lang"
fi

if should_run_stage 2 "Compute MFCCs, filterbanks and CMVN statistics"; then
  for set in train dev test; do
    senone make-feats --kind mfcc --feature-config conf/mfcc.conf "${jobs[@]}" \
      "$data/$set" "$data/$set"
  done
  senone check-leaks "$data"/{train,dev,test} "$data/leak_check"
  make_filterbanks
fi

# The GMM baselines. Each starts from the alignments of the one before.

if should_run_stage 3 "Train monophones from a flat start (mono)"; then
  senone train-gmm --config conf/mono.yaml "${jobs[@]}" "$data/train" "$lang" exp/mono
  if should_score_system mono; then score_gmm exp/mono conf/decode_mono.yaml; fi
fi

if should_run_stage 4 "Train triphones on deltas (tri1)"; then
  senone align --config conf/align_mono.yaml "${jobs[@]}" \
    "$data/train" "$lang" exp/mono exp/mono_ali
  senone train-gmm --config conf/tri1.yaml "${jobs[@]}" --ali exp/mono_ali \
    "$data/train" "$lang" exp/tri1
  if should_score_system tri1; then score_gmm exp/tri1; fi
fi

if should_run_stage 5 "Train triphones with LDA and MLLT (tri2)"; then
  senone align "${jobs[@]}" "$data/train" "$lang" exp/tri1 exp/tri1_ali
  senone train-gmm --config conf/tri2.yaml "${jobs[@]}" --ali exp/tri1_ali \
    "$data/train" "$lang" exp/tri2
  if should_score_system tri2; then score_gmm exp/tri2; fi
fi

if should_run_stage 6 "Train speaker-adaptively with fMLLR (tri3)"; then
  senone align "${jobs[@]}" "$data/train" "$lang" exp/tri2 exp/tri2_ali
  senone train-gmm --config conf/tri3.yaml "${jobs[@]}" --ali exp/tri2_ali \
    "$data/train" "$lang" exp/tri3
  senone align "${jobs[@]}" "$data/train" "$lang" exp/tri3 exp/tri3_ali
  if [[ $graph_lang != "$lang" ]]; then
    senone estimate-prons "$lexicon" "$data/train" "$lang" exp/tri3_ali "$data"/local/prons
    senone prepare-lang "$data"/local/prons/lexiconp_silprob.txt "$lm" "$graph_lang"
  fi
  # Always: every later system needs this graph and the dev and test speakers' transforms.
  senone mkgraph "$graph_lang" exp/tri3 exp/tri3/graph
  search_config=conf/decode_gmm.yaml
  if [[ $is_reduced == true ]]; then search_config=conf/decode_gmm_brief.yaml; fi
  decode_and_score exp/tri3 exp/tri3/graph "$data" "$search_config"
fi

if should_run_stage 7 "Train the GMM by boosted MMI (tri3_bmmi)"; then
  senone make-denlats "${jobs[@]}" --transform-dir exp/tri3_ali \
    "$data/train" "$lang" exp/tri3 exp/tri3_denlats
  senone train-gmm-mmi --config conf/tri3_bmmi.yaml "${jobs[@]}" \
    "$data/train" "$lang" exp/tri3_ali exp/tri3_denlats exp/tri3_bmmi
  decode_and_score exp/tri3_bmmi exp/tri3/graph "$data" conf/decode_gmm.yaml exp/tri3
fi

# The DBN and its fine-tuning by cross-entropy.

if should_run_stage 8 "Store the fMLLR features, and split off a validation set"; then
  make_fmllr_features train "$ali"
  for set in dev test; do make_fmllr_features "$set" "$gmm/decode_$set"; done
  split_validation_set data-fmllr
fi

if should_run_stage 9 "Pre-train a stack of layers"; then
  if [[ -n $extra_audio ]]; then
    senone import-audio "$extra_audio" "$data/extra"
    senone check-leaks "$data"/{extra,dev,test} "$data/leak_check_extra"
    senone make-feats --feature-config conf/mfcc.conf "${jobs[@]}" "$data/extra" "$data/extra"
    # With no transcripts, a speaker's transform comes from recognising the audio.
    senone decode --config conf/decode_gmm.yaml "${jobs[@]}" --srcdir "$gmm" \
      "$graph" "$data/extra" "${gmm}_extra"
    make_fmllr_features extra "${gmm}_extra"
  fi
  senone pretrain-dbn "${launch[@]}" --config conf/dbn.yaml \
    --extra-data "${extra_audio:+data-fmllr/extra}" --ali "$ali" data-fmllr/train exp/dbn
fi

if should_run_stage 10 "Fine-tune the DBN on the GMM's alignments (dnn)"; then
  senone train "${launch[@]}" --config conf/dnn.yaml --dbn exp/dbn \
    data-fmllr/train_tr data-fmllr/train_cv "$lang" "$ali" "$ali" exp/dnn
  if should_score_system dnn; then score_dnn exp/dnn; fi
fi

if should_run_stage 11 "Fine-tune the DBN on the network's own alignments (dnn_realign)"; then
  senone align "${jobs[@]}" data-fmllr/train "$lang" exp/dnn exp/dnn_ali
  senone train "${launch[@]}" --config conf/dnn.yaml --dbn exp/dbn \
    data-fmllr/train_tr data-fmllr/train_cv "$lang" exp/dnn_ali exp/dnn_ali exp/dnn_realign
  score_dnn exp/dnn_realign
fi

# Sequence training on lattices.

if should_run_stage 12 "Make the network's alignments and denominator lattices"; then
  senone align "${jobs[@]}" data-fmllr/train "$lang" exp/dnn exp/dnn_ali
  senone make-denlats --config conf/denlats.yaml "${jobs[@]}" \
    data-fmllr/train "$lang" exp/dnn exp/dnn_denlats
fi

if should_run_stage 13 "Train the network by lattice MMI (dnn_mmi)"; then
  senone train-mmi "${launch[@]}" --config conf/mmi.yaml --data-cv data-fmllr/train_cv \
    data-fmllr/train_tr "$lang" exp/dnn exp/dnn_ali exp/dnn_denlats exp/dnn_mmi
  score_dnn exp/dnn_mmi
fi

if should_run_stage 14 "Train the network by lattice sMBR (dnn_smbr)"; then
  senone train-mpe "${launch[@]}" --config conf/smbr.yaml --data-cv data-fmllr/train_cv \
    data-fmllr/train_tr "$lang" exp/dnn exp/dnn_ali exp/dnn_denlats exp/dnn_smbr
  score_dnn exp/dnn_smbr
fi

if should_run_stage 15 "Train the network, transitions and LM scores together (dnn_joint)"; then
  train_and_score_joint exp/dnn_joint
fi

# The exact CRF (LF-MMI).

if should_run_stage 16 "Train the DBN under the CRF, or LF-MMI (dnn_crf)"; then
  senone train-crf "${launch[@]}" --config conf/dnn_crf.yaml --data-cv data-fmllr/train_cv \
    data-fmllr/train_tr "$lang" "$ali" exp/dnn_crf
  score_crf exp/dnn_crf data-fmllr
fi

if should_run_stage 17 "Train two TDNNs under the CRF, or LF-MMI, and average them (tdnn_crf)"; then
  make_filterbanks
  for set in train dev test; do
    senone paste-feats "${jobs[@]}" "data-fbank/$set" "data-fmllr/$set" "data-tdnn/$set"
  done
  split_validation_set data-tdnn --config conf/hold_out_tdnn.yaml
  inputs=(--data-cv data-tdnn/train_cv data-tdnn/train_tr "$lang" "$ali")
  if [[ $is_reduced == true ]]; then
    senone train-crf "${launch[@]}" --config conf/tdnn_crf.yaml --config conf/tdnn_crf_short.yaml \
      "${inputs[@]}" exp/tdnn_crf
  else
    for member in long short; do
      senone train-crf "${launch[@]}" --config conf/tdnn_crf.yaml \
        --config "conf/tdnn_crf_$member.yaml" "${inputs[@]}" "exp/tdnn_crf_$member"
    done
    senone average exp/tdnn_crf_long exp/tdnn_crf_short exp/tdnn_crf
  fi
  score_crf exp/tdnn_crf data-tdnn
fi

# The other networks of Hinton et al. (2012), and its methods for faster or more accurate recognition.

if should_run_stage 18 "Train a CNN on filterbanks (cnn)"; then
  make_filterbanks
  split_validation_set data-fbank
  senone train "${launch[@]}" --config conf/dnn.yaml --config conf/cnn.yaml \
    data-fbank/train_tr data-fbank/train_cv "$lang" "$ali" "$ali" exp/cnn
  decode_and_score exp/cnn "$graph" data-fbank conf/decode_dnn.yaml
fi

if should_run_stage 19 "Prune the network, and fine-tune it (dnn_sparse)"; then
  senone train "${launch[@]}" --config conf/dnn.yaml --config conf/sparse.yaml --nnet-init exp/dnn \
    data-fmllr/train_tr data-fmllr/train_cv "$lang" "$ali" "$ali" exp/dnn_sparse
  score_dnn exp/dnn_sparse
fi

if should_run_stage 20 "Quantise the network to 8 bits (dnn_int8)"; then
  senone quantise exp/dnn exp/dnn_int8
  score_dnn exp/dnn_int8
fi

if should_run_stage 21 "Tune the scale of the priors on dev (dnn_priors)"; then
  score_dnn exp/dnn
  senone tune-priors "${scoring[@]}" data-fmllr/dev "$graph" exp/dnn/decode_dev exp/dnn_priors
  score_dnn exp/dnn_priors
fi

if should_run_stage 22 "Train detectors of articulatory attributes (attributes)"; then
  senone align "${jobs[@]}" "$data/dev" "$lang" "$gmm" "${gmm}_ali_dev"
  # A fixed schedule, so that dev only measures them.
  senone train-attributes "${launch[@]}" --config conf/attributes.yaml \
    data-fmllr/train data-fmllr/dev "$ali" "${gmm}_ali_dev" exp/attributes
fi

# Networks as feature extractors for GMMs, and the combination of systems.

if should_run_stage 23 "Train a GMM on an autoencoder of the network's logits (aebn)"; then
  senone train-aebn "${launch[@]}" --config conf/aebn.yaml data-fmllr/train exp/dnn exp/aebn_nnet
  train_and_score_bottleneck_gmm aebn
fi

if should_run_stage 24 "Train a GMM on a narrow hidden layer (tandem)"; then
  senone train "${launch[@]}" --config conf/dnn.yaml --config conf/tandem.yaml --dbn exp/dnn \
    data-fmllr/train_tr data-fmllr/train_cv "$lang" "$ali" "$ali" exp/tandem_nnet
  train_and_score_bottleneck_gmm tandem
fi

if should_run_stage 25 "Combine the lattices of the systems of --combine (combined)"; then
  dev_dir=
  for set in dev test; do
    senone combine "${jobs[@]}" --word-map "$word_map" --shares-from "$dev_dir" \
      "$data/$set" "$graph" "${combined_dirs[@]/%//decode_$set}" "exp/combined/decode_$set"
    senone score "${scoring[@]}" --weights-from "$dev_dir" \
      "$data/$set" "$graph" "exp/combined/decode_$set"
    dev_dir=exp/combined/decode_dev
  done
fi

if should_run_stage 26 "Train a TDNN under the CRF, on letters and subwords (subword)"; then
  # Letters need GMMs and alignments of their own, so these stages run again in subword/.
  senone run-subword-recipe "${launch[@]}" "${jobs[@]/#--cmd/--job-cmd}" \
    --lm-text "$given_lm_text" "$recipe_dir" >&2
  senone new-words data/train/text "$lm_text" "$lexicon" exp/subword exp/subword_recall
fi

if should_run_stage 27 "Run the comparison of --study"; then
  study_dir=exp/study_$study points=()
  "run_${study}_study"
  senone study --title "Study: $study" --measure "$measure" "$study_dir" "${points[@]}"
fi
