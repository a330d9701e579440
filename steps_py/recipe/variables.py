"""The shell variables that the stages read, as a file that a terminal can source too."""

import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from steps_py.core.config import CONFIG_ROOTS_VARIABLE, format_value
from steps_py.core.machine import RESOURCE_ROOT
from steps_py.kaldi.execution.jobs import CALLER_VARIABLE
from steps_py.recipe.definition import LOCAL_DIR
from steps_py.recipe.options import RecipeRun

Variables = dict[str, object]
"""A list becomes a bash array, and None the empty string."""


def format_shell_file(run: RecipeRun, caller_dir: str) -> str:
    """Return bash code that defines the variables of `run`, and the stages' functions."""
    exported = {
        CONFIG_ROOTS_VARIABLE: f"{RESOURCE_ROOT}\n{run.recipe.directory}",
        CALLER_VARIABLE: caller_dir,
    }
    variables = _collect_options(run) | _derive_language_paths(run) | _derive_gmm_paths(run)
    lines = [
        "# Written by `senone run`. Source it with bash in the work directory, then paste a stage.",
        *(f"export {line}" for line in format_assignments(exported)),
        *format_assignments(variables),
        'source "$local_dir/functions.sh"',
    ]
    return "".join(f"{line}\n" for line in lines)


def format_assignments(variables: Mapping[str, object]) -> list[str]:
    """
    >>> format_assignments({"a": None, "b": ["--cmd", "it's"], "c": True})
    ["a=''", 'b=(--cmd \\'it\\'"\\'"\\'s\\')', 'c=true']
    """
    return [
        f"{name}=({shlex.join(map(format_value, value))})"
        if isinstance(value, list)
        else f"{name}={shlex.quote(format_value(value))}"
        for name, value in variables.items()
    ]


def _make_absolute_path(path: Path | None) -> Path | None:
    return path.absolute() if path else None


def _collect_options(run: RecipeRun) -> Variables:
    config, corpus, definition = run.config, run.corpus, run.recipe.definition
    scoring = ["--config", "conf/score.yaml", "--word-map", definition.word_map]
    is_per = corpus.phones or definition.has_phone_transcripts
    return {
        "python": sys.executable,
        "recipe_dir": run.recipe.directory,
        "local_dir": LOCAL_DIR,
        "corpus": _make_absolute_path(corpus.corpus),
        **{name: sets or getattr(definition, name) for name, sets in vars(run.subsets).items()},
        "extra_audio": _make_absolute_path(corpus.extra_audio),
        "rescore_lm": _make_absolute_path(config.rescore_lm),
        "systems": config.systems,
        "study": config.study,
        "is_reduced": run.is_reduced,
        "jobs": ["--nj", run.jobs.nj, "--cmd", run.jobs.cmd],
        "launch": ["--cmd", config.train_cmd, "--ranks", config.ranks or 1],
        "measure": "PER" if is_per else "WER",
        "word_map": definition.word_map,
        "scoring": scoring + ["--config", "conf/score_phones.yaml"] * is_per,
    }


def _derive_language_paths(run: RecipeRun) -> Variables:
    """Return the lang variables. `lexicon` and `lm` are its inputs, in `units`."""
    corpus, definition = run.corpus, run.recipe.definition
    given = {
        name: _make_absolute_path(getattr(corpus, name)) for name in ("lexicon", "lm", "lm_text")
    }
    word_lexicon = given["lexicon"] or "data/local/lexicon.txt"
    units, data, lang, lexicon = "words", "data", "data/lang", word_lexicon
    lm: object = given["lm"] or (not corpus.lm_text and definition.lm) or "data/local/lm/lm.arpa"
    if corpus.phones:
        units, data, lang = "phones", "data-phones", "data-phones/lang"
        lexicon, lm = "data-phones/local/lexicon.txt", "data-phones/local/lm/lm.arpa"
    elif corpus.subwords:
        units, lang = "subwords", "data/lang_subwords"
        lexicon, lm = "data/local/subwords/lexicon.txt", "data/local/lm_subwords/lm.arpa"
    lang = os.fspath(_make_absolute_path(run.kaldi_setup.lang) or lang)
    lang_configs = ["conf/lang.yaml", *["conf/lang_phones.yaml"] * corpus.phones]
    return {
        **{f"given_{name}": path for name, path in given.items()},
        "units": units,
        "data": data,
        "word_lexicon": word_lexicon,
        "lexicon": lexicon,
        "lm_text": given["lm_text"] or definition.lm_text or "data/local/transcripts.txt",
        "lm": lm,
        "lang_options": [word for path in lang_configs for word in ("--config", path)],
        "lang": lang,
        "graph_lang": f"{data}/lang_prons" if corpus.pron_probs else lang,
    }


def _derive_gmm_paths(run: RecipeRun) -> Variables:
    """Return the variables `gmm`, `ali` and `graph`, the inputs of the neural stages."""
    setup = run.kaldi_setup
    gmm = "exp/" + (setup.gmm.resolve().name.removesuffix("_ali") if setup.gmm else "tri3")
    given = {f"given_{name}": _make_absolute_path(path) for name, path in vars(setup).items()}
    return {
        **(given if setup.gmm else {}),
        "gmm": gmm,
        "ali": given["given_ali"] or f"{gmm}_ali",
        "graph": given["given_graph"] or f"{gmm}/graph",
        "combined_dirs": [gmm if name == "tri3" else f"exp/{name}" for name in run.config.combine],
    }
