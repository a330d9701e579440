# shellcheck shell=bash
# The functions that the stages call. WORK_DIR/.senone/recipe.sh defines the variables and sources
# this file. A conf/ file is read from senone's own, then from the recipe's, then from the work
# directory's; later values override earlier ones.

senone() { "$python" -P -m steps_py "$1" ${overwrite:+"--overwrite=$overwrite"} "${@:2}"; }

# prepare_data ARGUMENTS: runs the recipe's prepare_data.py.
prepare_data() { "$python" -P "$recipe_dir/prepare_data.py" ${overwrite:+"--overwrite=$overwrite"} "$@"; }

# Relative paths inside a user's files start from the directory in which they called the recipe.
run_in_caller_directory() { (cd "$SENONE_CALLER" && "$@"); }

# should_run_stage NUMBER TITLE: in a terminal, where no stage range is set, always succeeds.
should_run_stage() {
  (($1 >= ${stage:-0} && $1 <= ${stop_stage:-$1})) || return 1
  [[ -z ${selected_stages:-} || ,$selected_stages, == *",$1,"* ]] || return 1
  current_stage=$1
  [[ ${is_listing:-} ]] || printf '\n== Stage %d: %s\n' "$1" "$2" >&2
}

should_score_system() { [[ ,$systems, == *",$1,"* ]]; }

# Runs local/stages.sh, from the first out-of-date stage. To find that stage, a first pass
# only lists the commands, and one process checks them all.
run_shared_stages() {
  local selected_stages=$shared_stages first_stage
  first_stage=$(list_shared_commands | senone find-unfinished-stage)
  # shellcheck source=local/stages.sh
  if [[ -n $first_stage ]]; then stage=$first_stage source "$local_dir/stages.sh"; fi
}

list_shared_commands() (
  is_listing=true
  # shellcheck disable=SC2329  # The stages call it.
  senone() { printf '%s\0' "$current_stage" "$#" "$@" >&3; }
  # shellcheck source=local/stages.sh
  source "$local_dir/stages.sh" 3>&1
)

# print_results TITLE: also writes RESULTS and report.html.
print_results() {
  echo >&2
  mkdir -p exp
  senone results --title "$1" --measure "$measure" --write-to . exp
}

make_filterbanks() {
  local set
  for set in train dev test; do
    senone make-feats --kind fbank --feature-config conf/fbank.conf "${jobs[@]}" \
      "$data/$set" "data-fbank/$set"
  done
}

# make_fmllr_features SET TRANSFORM_DIR
make_fmllr_features() {
  local transform_dir=$2
  # Without SAT there are no transforms, and the features are the GMM's unadapted ones.
  [[ -e $gmm/final.alimdl ]] || transform_dir=
  senone make-fmllr-feats "${jobs[@]}" --transform-dir "$transform_dir" \
    "data-fmllr/$1" "$data/$1" "$gmm" "data-fmllr/$1/log" "data-fmllr/$1/data"
}

# split_validation_set DATA_ROOT [OPTIONS]: divides train into train_tr and train_cv.
split_validation_set() {
  senone hold-out --config conf/hold_out.yaml "${@:2}" "$1/train" "$1/train_tr" "$1/train_cv"
}

# decode_and_score MODEL_DIR GRAPH_DIR DATA_ROOT CONFIG [DIR_WITH_FMLLR_DECODES]
# Decodes dev and test, chooses the weights on dev, and applies them to test. Optional variables:
#   source_model_dir  the model to decode with; MODEL_DIR then only receives the decodes
#   grammar_lang      the lang directory of GRAPH_DIR, if its grammar is not that of $lang
#   score_config      a further config file for scoring
decode_and_score() {
  local model_dir=$1 graph_dir=$2 data_root=$3 config=$4 fmllr_dir=${5:-} set decode_dir dev_dir=
  local score_options=("${scoring[@]}" --config "${score_config:-}")
  for set in dev test; do
    decode_dir=$model_dir/decode_$set
    senone decode --config "$config" "${jobs[@]}" --skip-scoring true \
      --srcdir "${source_model_dir:-}" --transform-dir "${fmllr_dir:+$fmllr_dir/decode_$set}" \
      "$graph_dir" "$data_root/$set" "$decode_dir"
    senone score "${score_options[@]}" --weights-from "$dev_dir" \
      "$data_root/$set" "$graph_dir" "$decode_dir"
    if [[ -n $rescore_lm ]]; then
      senone const-arpa "$rescore_lm" "$lang" data/lang_rescore
      senone rescore "${jobs[@]}" "${grammar_lang:-$lang}" data/lang_rescore \
        "$decode_dir" "${decode_dir}_rescored"
      senone score "${score_options[@]}" --weights-from "${dev_dir:+${dev_dir}_rescored}" \
        "$data_root/$set" "$graph_dir" "${decode_dir}_rescored"
    fi
    dev_dir=$decode_dir
  done
}

# score_gmm MODEL_DIR [CONFIG]
score_gmm() {
  senone mkgraph "$lang" "$1" "$1/graph"
  decode_and_score "$1" "$1/graph" "$data" "${2:-conf/decode_gmm.yaml}"
}

# score_dnn MODEL_DIR
score_dnn() { decode_and_score "$1" "$graph" data-fmllr conf/decode_dnn.yaml; }

# score_crf MODEL_DIR DATA_ROOT
score_crf() {
  senone mkgraph "$graph_lang" "$1" "$1/graph"
  decode_and_score "$1" "$1/graph" "$2" conf/decode_crf.yaml
}

# train_and_score_joint MODEL_DIR [OPTIONS]
train_and_score_joint() {
  senone align "${jobs[@]}" data-fmllr/train "$lang" exp/dnn exp/dnn_ali
  # Scores learned against one grammar do not transfer, so these lattices use the decoding graph.
  senone make-denlats --config conf/joint_lats.yaml --graph "$graph" "${jobs[@]}" \
    data-fmllr/train "$lang" exp/dnn exp/dnn_joint_lats
  senone train-joint --config conf/mmi.yaml --config conf/joint.yaml "${launch[@]}" "${@:2}" \
    --data-cv data-fmllr/train_cv \
    data-fmllr/train_tr "$graph_lang" exp/dnn exp/dnn_ali exp/dnn_joint_lats "$1"
  senone mkgraph "$1/lang" "$1" "$1/graph"
  grammar_lang=$1/lang decode_and_score "$1" "$1/graph" data-fmllr conf/decode_dnn.yaml
}

# train_and_score_bottleneck_gmm SYSTEM: tri2, tri3 and tri3_bmmi on the features of exp/SYSTEM_nnet.
train_and_score_bottleneck_gmm() {
  local root=data-$1 exp=exp/$1 set score_config=conf/score_bottleneck.yaml
  for set in train dev test; do
    senone make-bn-feats "${jobs[@]}" \
      "$root/$set" "data-fmllr/$set" "${exp}_nnet" "$root/$set/log" "$root/$set/data"
  done
  local inputs=("${jobs[@]}" "$root/train" "$lang")
  senone train-gmm --config conf/tri2.yaml --config conf/bottleneck_lda.yaml --size-of "$gmm" \
    --ali "$ali" "${inputs[@]}" "${exp}_lda"
  senone align "${inputs[@]}" "${exp}_lda" "${exp}_lda_ali"
  senone train-gmm --config conf/tri3.yaml --size-of "$gmm" \
    --ali "${exp}_lda_ali" "${inputs[@]}" "${exp}_sat"
  senone mkgraph "$graph_lang" "${exp}_sat" "${exp}_sat/graph"
  decode_and_score "${exp}_sat" "${exp}_sat/graph" "$root" conf/decode_bottleneck.yaml
  senone align "${inputs[@]}" "${exp}_sat" "${exp}_ali"
  senone make-denlats --config conf/denlats_bottleneck.yaml --transform-dir "${exp}_ali" \
    "${inputs[@]}" "${exp}_sat" "${exp}_denlats"
  senone train-gmm-mmi --config conf/tri3_bmmi.yaml --config conf/bottleneck_bmmi.yaml \
    "${inputs[@]}" "${exp}_ali" "${exp}_denlats" "$exp"
  decode_and_score "$exp" "${exp}_sat/graph" "$root" conf/decode_bottleneck.yaml "${exp}_sat"
}

# shellcheck source=local/studies.sh
source "$local_dir/studies.sh"
