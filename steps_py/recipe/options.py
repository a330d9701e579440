"""The options of `senone run`, and the defaults and conflicts among them."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from steps_py.core.config import define_option, format_flags
from steps_py.core.errors import SenoneError, require_files
from steps_py.core.progress import log_message
from steps_py.core.systems import STUDIES, SYSTEMS, add_prerequisites
from steps_py.data.corpora.preparation import CorpusConfig
from steps_py.kaldi.execution.jobs import JobConfig
from steps_py.recipe.definition import Recipe, check_name


@dataclass(frozen=True)
class RecipeConfig:
    stage: int = define_option(0, "the first stage to run")
    stop_stage: int | None = define_option(None, "the last stage to run")
    systems: tuple[str, ...] = define_option(
        (), "the systems to build and score (default: those marked *)"
    )
    combine: tuple[str, ...] = define_option(("aebn", "tri3"), "the systems of `combined`")
    study: str | None = define_option(None, f"a comparison to run: {', '.join(STUDIES)}")
    work_dir: Path | None = define_option(
        None, "the parent directory of data/ and exp/ (default: work/RECIPE)"
    )
    rescore_lm: Path | None = define_option(
        None, "a large ARPA language model to rescore with, too"
    )
    train_cmd: str | None = define_option(None, "a launcher for training networks (default: none)")
    ranks: int | None = define_option(
        None, "processes that train each network, as on several GPUs", least=1
    )


@dataclass(frozen=True)
class CorpusOptions(CorpusConfig):
    """Corpus, lexicon and LM options of the recipes that start from audio."""

    lexicon: Path | None = define_option(None, "a pronunciation lexicon, in place of the recipe's")
    lm: Path | None = define_option(None, "an ARPA language model, in place of the recipe's")
    lm_text: Path | None = define_option(None, "a text to estimate the language model from")
    pron_probs: bool = define_option(
        False, "from tri3 on, learn pronunciation and silence probabilities"
    )
    phones: bool = define_option(False, "recognise phones under a bigram, and score PER")
    subwords: bool | None = define_option(
        None, "build every system on letters and pieces of words (default: custom, with no lexicon)"
    )
    extra_audio: Path | None = define_option(
        None, "a directory of untranscribed audio, for pre-training"
    )


@dataclass(frozen=True)
class SubsetOptions:
    train_sets: tuple[str, ...] | None = define_option(None, "librispeech: the subsets to train on")
    dev_sets: tuple[str, ...] | None = define_option(None, "librispeech: the subsets to tune on")
    test_sets: tuple[str, ...] | None = define_option(None, "librispeech: the subsets to test on")


@dataclass(frozen=True)
class KaldiSetupOptions:
    data: Path | None = define_option(
        None, "kaldi: the training data, or the directory of train, dev and test"
    )
    dev: Path | None = define_option(
        None, "kaldi: the data to tune on (default: dev, beside train)"
    )
    test: Path | None = define_option(
        None, "kaldi: the data to test on (default: test, beside train)"
    )
    lang: Path | None = define_option(
        None, "kaldi: the lang directory, with the G.fst of the graph"
    )
    gmm: Path | None = define_option(None, "kaldi: the GMM's directory (default: that of --ali)")
    ali: Path | None = define_option(
        None, "kaldi: its alignments of the training data (default: made)"
    )
    graph: Path | None = define_option(None, "kaldi: its graph directory (default: built)")

    def resolve_defaults(self) -> Self:
        if not (self.data and self.lang and (self.gmm or self.ali)):
            raise SenoneError("the recipe kaldi needs --data, --lang, and --gmm or --ali")
        train = self.data if (self.data / "utt2spk").exists() else self.data / "train"
        dev, test = self.dev or train.parent / "dev", self.test or train.parent / "test"
        for flag, path in (("--data", train), ("--dev", dev), ("--test", test)):
            require_files(path, f"a data directory ({flag})", "feats.scp", "cmvn.scp", "text")
        return dataclasses.replace(self, data=train, dev=dev, test=test, gmm=self.gmm or self.ali)


@dataclass(frozen=True)
class RecipeRun:
    """A recipe with all its options."""

    recipe: Recipe
    config: RecipeConfig
    corpus: CorpusOptions
    subsets: SubsetOptions
    kaldi_setup: KaldiSetupOptions
    jobs: JobConfig
    is_reduced: bool = False
    """Whether to train one short TDNN, after a GMM search that only has to find the transforms."""

    @property
    def work_dir(self) -> Path:
        return self.config.work_dir or Path("work", self.recipe.name)


def resolve_options(run: RecipeRun) -> RecipeRun:
    """Return `run` with its interdependent defaults set, or raise SenoneError at a conflict."""
    config, corpus, definition = run.config, run.corpus, run.recipe.definition
    systems = list(config.systems or (("tri3",) if config.study else definition.systems))
    for name in (*systems, *config.combine):
        check_name("system", name, SYSTEMS)
    if config.study:
        check_name("study", config.study, STUDIES)
        systems += ["tri3", *STUDIES[config.study]]
    systems += config.combine if "combined" in systems else ()
    suffix = "_phones" * corpus.phones + "_subwords" * bool(corpus.subwords)
    work_dir = config.work_dir or Path(f"{run.work_dir}{suffix}")
    if corpus.subwords is None and not definition.has_lexicon:
        corpus = dataclasses.replace(corpus, subwords=not _requires_whole_words(config, corpus))
        if corpus.subwords:
            log_message(
                "With no lexicon, words are split into subwords; --subwords false disables that"
            )
    _check_conflicts(run.recipe, config, corpus, systems)
    if corpus.subwords:
        systems = ["tdnn_crf" if name == "subword" else name for name in systems]

    unused_flags = format_flags(corpus if definition.imports_kaldi_setup else run.kaldi_setup)
    if unused_flags := unused_flags + ([] if definition.train_sets else format_flags(run.subsets)):
        flag = unused_flags[0].partition("=")[0]
        raise SenoneError(f"the recipe {run.recipe.name} does not take {flag}")
    setup = (
        run.kaldi_setup.resolve_defaults() if definition.imports_kaldi_setup else run.kaldi_setup
    )
    for value in [config.rescore_lm, *vars(corpus).values(), *vars(setup).values()]:
        if isinstance(value, Path):
            _check_input_path(value, work_dir)
    config = dataclasses.replace(config, systems=tuple(systems), work_dir=work_dir)
    return dataclasses.replace(run, config=config, corpus=corpus, kaldi_setup=setup)


def _requires_whole_words(config: RecipeConfig, corpus: CorpusOptions) -> bool:
    return any([corpus.lexicon, corpus.lm, corpus.pron_probs, corpus.phones, config.rescore_lm])


def _check_conflicts(
    recipe: Recipe, config: RecipeConfig, corpus: CorpusOptions, systems: list[str]
) -> None:
    is_kaldi, is_phonetic = (
        recipe.definition.imports_kaldi_setup,
        recipe.definition.has_phone_transcripts,
    )
    conflicts = {
        "--lm and --lm-text both give the language model; choose one": (
            corpus.lm and corpus.lm_text and "subword" not in systems
        ),
        "--phones makes its own language model, and timit has only phones": (
            corpus.phones and (corpus.lm or corpus.lm_text or config.rescore_lm or is_phonetic)
        ),
        "--subwords makes its own lexicon and language model, of pieces of words": (
            corpus.subwords and (_requires_whole_words(config, corpus) or is_phonetic)
        ),
        "--extra-audio is for the pre-training of dnn, which these systems do not need": (
            corpus.extra_audio and "dnn" not in add_prerequisites(systems)
        ),
        "--combine specifies the system `combined`; add that to --systems": (
            config.combine != RecipeConfig.combine and "combined" not in systems
        ),
        "the recipe kaldi builds no other GMM to combine": (
            is_kaldi and {"mono", "tri1", "tri2", "tri3_bmmi"} & {*config.combine}
        ),
        "the system attributes needs phones, and so --lexicon": (
            corpus.subwords and "attributes" in systems
        ),
        "the system subword needs audio and word transcripts": (
            (is_kaldi or is_phonetic or corpus.phones) and "subword" in systems
        ),
        "--study bigram needs a plain lexicon: no --subwords, --pron-probs or recipe kaldi": (
            (is_kaldi or corpus.subwords or corpus.pron_probs) and config.study == "bigram"
        ),
        "--combine needs two or more systems with the same words and lattices": (
            len(set(config.combine)) < 2
            or {"combined", "attributes", "subword"} & {*config.combine}
        ),
    }
    for message, applies in conflicts.items():
        if applies:
            raise SenoneError(message)


def _check_input_path(path: Path, work_dir: Path) -> None:
    if not path.exists():
        raise SenoneError(f"{path} does not exist")
    for output_directory in (work_dir / "data", work_dir / "exp"):
        if path.resolve().is_relative_to(output_directory.resolve()):
            raise SenoneError(
                f"{path} is inside the output {output_directory}; choose another --work-dir"
            )
