"""Steps for language models, lang directories and graphs."""

from functools import cache
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.data.datadir import AUDIO_TABLES, DataDir
from steps_py.lang.config import GraphConfig, LangConfig, NgramConfig, SubwordConfig
from steps_py.lang.langdir import LangDir
from steps_py.lang.lexicon import SILENCE_LEXICON, SILENCE_TABLE, read_lexicon
from steps_py.lang.spelling import WordNormaliser
from steps_py.lang.subwords import PIECES_MODEL
from steps_py.models.layout import read_decoding_scales
from steps_py.records.step import Step, StepSpec, StepStatus, run_step


def train_lm(text: Path, lm_dir: Path, *, config: NgramConfig = NgramConfig()) -> StepStatus:
    """Estimate LM_DIR/lm.arpa from a text with one sentence on each line."""

    def write_outputs(step: Step) -> None:
        from steps_py.lang.ngram import estimate_arpa, read_sentences

        if not any(read_sentences(text)):
            raise SenoneError(f"{text} has no sentences")
        lexicon = read_lexicon(config.lexicon) if config.lexicon else []
        normaliser = cache(WordNormaliser({entry.word for entry in lexicon})) if lexicon else str
        sentences = (list(map(normaliser, words)) for words in read_sentences(text))
        write_lines(step.staging_directory / "lm.arpa", estimate_arpa(sentences, config.order))

    return run_step(StepSpec("train-lm", lm_dir, [text], [config]), write_outputs)


def prepare_lang(
    lexicon: Path, arpa: Path, lang: Path, *, config: LangConfig = LangConfig()
) -> StepStatus:
    """Build a lang directory, G.fst included, from a lexicon and an ARPA language model."""
    silence_table = lexicon.with_name(SILENCE_TABLE) if lexicon.name == SILENCE_LEXICON else None
    pieces = filter(Path.exists, [lexicon.parent / PIECES_MODEL])

    def write_outputs(step: Step) -> None:
        from steps_py.lang import prepare

        prepare.prepare_lang(step, config, lexicon, arpa)

    spec = StepSpec("prepare-lang", lang, [lexicon, arpa, silence_table, *pieces], [config])
    return run_step(spec, write_outputs)


def make_phone_task(lexicon: Path, data_root: Path, new_root: Path) -> StepStatus:
    """Copy DATA_ROOT/{train,dev,test} with phones in place of words, to be scored as PER.

    NEW_ROOT/local gets their lexicon.txt, and lm_text.txt for the language model.
    """
    sets = {name: DataDir(data_root / name, "text") for name in ("train", "dev", "test")}
    tables = [data.path / name for data in sets.values() for name in (*AUDIO_TABLES, "text")]

    def write_outputs(step: Step) -> None:
        from steps_py.lang import phone_task

        phone_task.make_phone_task(step, lexicon, sets)

    spec = StepSpec("make-phone-task", new_root, [lexicon, *filter(Path.exists, tables)])
    return run_step(spec, write_outputs)


def make_subwords(
    data: Path, lm_text: Path, subword_dir: Path, *, config: SubwordConfig = SubwordConfig()
) -> StepStatus:
    """Tokenise words into graphemic subwords, for recognition without a lexicon.

    Give SUBWORD_DIR/lm_text.txt to train-lm, and SUBWORD_DIR/lexicon.txt to prepare-lang. Other
    steps then tokenise transcripts and detokenise hypotheses automatically.
    """

    def write_outputs(step: Step) -> None:
        from steps_py.lang import subwords

        subwords.make_subwords(step, config, data / "text", lm_text)

    spec = StepSpec("make-subwords", subword_dir, [data / "text", lm_text], [config])
    return run_step(spec, write_outputs)


def estimate_pronunciations(
    lexicon: Path, data: Path, lang: Path, ali_dir: Path, dict_dir: Path
) -> StepStatus:
    """Add pronunciation and silence probabilities to a lexicon, from alignments.

    Give DICT_DIR/lexiconp_silprob.txt to prepare-lang.
    """

    def write_outputs(step: Step) -> None:
        from steps_py.lang.pronunciations import estimate_probabilities

        estimate_probabilities(step, lexicon, DataDir(data, "text"), LangDir(lang), ali_dir)

    spec = StepSpec("estimate-prons", dict_dir, [lexicon, data, lang, ali_dir])
    return run_step(spec, write_outputs)


def make_const_arpa(arpa: Path, lang: Path, const_arpa_dir: Path) -> StepStatus:
    """Convert a large ARPA language model for rescore."""

    def write_outputs(step: Step) -> None:
        from steps_py.lang.arpa import compile_const_arpa

        compile_const_arpa(step, arpa, LangDir(lang))

    spec = StepSpec("const-arpa", const_arpa_dir, [arpa, lang / "words.txt"])
    return run_step(spec, write_outputs)


def make_graph(
    lang: Path, model_dir: Path, graph_dir: Path, *, config: GraphConfig = GraphConfig()
) -> StepStatus:
    """Compose the decoding graph HCLG.fst."""
    if config.self_loop_scale is None:
        config = GraphConfig(
            config.transition_scale, read_decoding_scales(model_dir).self_loop_scale
        )

    def write_outputs(step: Step) -> None:
        from steps_py.lang import graph

        graph.make_graph(step, config, LangDir(lang), model_dir)

    return run_step(StepSpec("mkgraph", graph_dir, [lang, model_dir], [config]), write_outputs)
