"""The files that each step may write, so that conflicts are found before it does any work."""

from dataclasses import dataclass
from fnmatch import fnmatch

Patterns = tuple[str, ...]
"""Glob patterns, relative to a step's output directory."""


@dataclass(frozen=True)
class OutputSpec:
    patterns: Patterns = ()
    """Files that the step writes, or that would be misread as part of its result."""
    editable: Patterns = ()
    """Outputs that users correct by hand. An edit is kept while the step's version is unchanged."""
    in_place: Patterns = ()
    """Files that it is the step's job to replace. It backs them up, and needs no --overwrite."""


def matches_any(name: str, patterns: Patterns) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)


def _prefix_patterns(directories: Patterns, patterns: Patterns) -> Patterns:
    return tuple(f"{directory}/{pattern}" for directory in directories for pattern in patterns)


_AUDIO_TABLES = ("utt2spk", "spk2utt", "wav.scp")
_TABLES = (
    *(*_AUDIO_TABLES, "text", "segments", "spk2gender", "reco2file_and_channel"),
    *("utt2dur", "utt2num_frames", "speakers_unknown"),
)
_INDEXES = ("feats.scp", "cmvn.scp")
_FEATURE_CONFIGS = ("conf/mfcc.conf", "conf/fbank.conf")
_FRONT_END = (
    "conf/front_end.json",
    *(*_FEATURE_CONFIGS, "conf/gmm_dir", "conf/nnet_dir", "conf/remove_last_components"),
    "conf/prepended/conf/*.conf",
)
_ARCHIVES = ("data/mfcc.*.ark", "data/fbank.*.ark", "data/cmvn_mfcc.ark", "data/cmvn_fbank.ark")
_DATA_FILES = (*_TABLES, *_INDEXES, "stm", "glm", "frame_shift")
_DATA = OutputSpec((*_DATA_FILES, *_FRONT_END), editable=_DATA_FILES)
_SET_FILES = (
    *_prefix_patterns(("train", "dev", "test"), _TABLES),
    *_prefix_patterns(("local",), ("lexicon.txt", "lm.arpa", "lm_text.txt", "48_to_39.txt")),
    "audio/*.wav",
)
_SETS = OutputSpec(_SET_FILES, editable=_SET_FILES)

_SYMBOLS = ("words.txt", "phones.txt", "oov.txt", "pieces.model", "phones/*")
_LANG = (*_SYMBOLS, "oov.int", "topo", "L.fst", "L_disambig.fst", "G.fst")
_GRAPH = (*_SYMBOLS, "HCLG.fst", "num_pdfs", "tree")
_HMM = ("final.mdl", "tree", "phones.txt")
_GMM = (
    *(*_HMM, "final.alimdl", "final.occs", "final.mat", "cmvn_opts", "delta_opts", "splice_opts"),
    *("num_jobs", "trans.*"),
)
_NETWORK = (
    *(*_HMM, *_FRONT_END, "model.json", "model.safetensors", "backbone.py", "phone_scores.mat"),
    *("*.nnet", "*.dbn", "final.feature_transform", "ali_train_pdf.counts", "prior_counts"),
    *("cmvn_opts", "delta_opts", "ivector_dim"),
)
_EXPORT = (*_NETWORK, "decoding.json", "frame_subsampling_factor", "model.onnx")
_BUNDLE = (
    "bundle.json",
    *_prefix_patterns(
        ("model", "front_end/*"), (*_GMM, *_EXPORT, "backbone.py", "norm_vars", "delta_order")
    ),
    *_prefix_patterns(("graph", "front_end/*/graph"), _GRAPH),
    *_prefix_patterns(("lang",), _LANG),
)
_SCORES = ("wer_*", "hyp.txt", "scoring_kaldi/best_wer")
_SCORE_FILES = (
    *(*_SCORES, "scoring_kaldi/test_filt.txt"),
    *("scoring_kaldi/penalty_*/*.txt", "scoring_kaldi/wer_details/*"),
)
_LATTICES = ("lat.*.gz", "lat.scp", "num_jobs", "trans.*", *_SCORES)

IN_PLACE_FEATURES = OutputSpec(
    (*_INDEXES, *_FEATURE_CONFIGS, *_ARCHIVES),
    in_place=(*_INDEXES, *_FEATURE_CONFIGS, "frame_shift"),
)

OUTPUT_SPECS: dict[str, OutputSpec] = {
    "prepare-data": _SETS,
    "make-phone-task": _SETS,
    "import-audio": OutputSpec(_AUDIO_TABLES, editable=_AUDIO_TABLES),
    "import-dir": OutputSpec(_FRONT_END, editable=_DATA_FILES),
    "make-feats": OutputSpec((*_DATA.patterns, *_ARCHIVES), editable=_DATA_FILES),
    **dict.fromkeys(("paste-feats", "hold-out", "make-fmllr-feats", "make-bn-feats"), _DATA),
    "train-lm": OutputSpec(("lm.arpa",)),
    "prepare-lang": OutputSpec(_LANG),
    "make-subwords": OutputSpec(("pieces.model", "lexicon.txt", "lm_text.txt")),
    "estimate-prons": OutputSpec(("lexiconp_silprob.txt", "silprob.txt")),
    "const-arpa": OutputSpec(("G.carpa", "words.txt")),
    "mkgraph": OutputSpec(_GRAPH),
    **dict.fromkeys(("train-gmm", "train-gmm-mmi"), OutputSpec((*_GMM, *_FRONT_END))),
    **dict.fromkeys(("align", "convert-ali"), OutputSpec((*_GMM, "ali.*.gz"))),
    **dict.fromkeys(
        (
            *("pretrain-dbn", "train", "train-mmi", "train-mpe", "train-crf", "train-aebn"),
            *("average", "quantise", "tune-priors"),
        ),
        OutputSpec(_NETWORK),
    ),
    "train-joint": OutputSpec((*_NETWORK, *_prefix_patterns(("lang",), _LANG))),
    "train-attributes": OutputSpec((*_NETWORK, "attributes.txt", "summary.txt")),
    **dict.fromkeys(("export-nnet1", "export-nnet3", "export-onnx"), OutputSpec(_EXPORT)),
    "export-bundle": OutputSpec(_BUNDLE),
    "make-denlats": OutputSpec((*_HMM, *_LATTICES)),
    **dict.fromkeys(("decode", "rescore"), OutputSpec(_LATTICES)),
    "combine": OutputSpec((*_LATTICES, "shares")),
    "score": OutputSpec(_SCORE_FILES, in_place=_SCORE_FILES),
    "study": OutputSpec(("summary.txt", "figure.svg")),
    "check-leaks": OutputSpec(("leak_check.txt",)),
    "new-words": OutputSpec(("summary.txt",)),
}
"""By step name. Files that a step writes without declaring them are checked when it publishes."""
