"""Rescoring of lattices with a larger language model."""

from pathlib import Path

from steps_py.core.errors import SenoneError, require_files
from steps_py.core.text import write_lines
from steps_py.decode.grammar_check import check_lattice_grammar, make_grammar_error
from steps_py.decode.lattices import LATTICE_FILES, list_decoded_utterances
from steps_py.kaldi.execution.jobs import Jobs, list_job_files
from steps_py.kaldi.execution.pipeline import make_cat_command, make_command
from steps_py.kaldi.lattice import read_lattices
from steps_py.lang.arpa import CONST_ARPA
from steps_py.lang.langdir import LangDir, read_symbols


def rescore_lattices(jobs: Jobs, lang_dir: Path, const_arpa_dir: Path, decode_dir: Path) -> None:
    """Replace the G.fst scores of the lattices in `decode_dir` by those of `const_arpa_dir`.

    Raise SenoneError if any lattice becomes empty.
    """
    step = jobs.step
    step.obsolete_patterns = LATTICE_FILES
    require_files(lang_dir, "the lang directory of the graph", "G.fst", "words.txt")
    require_files(const_arpa_dir, "the output of const-arpa", CONST_ARPA, "words.txt")
    lang = LangDir(lang_dir)
    if lang.words != read_symbols(const_arpa_dir / "words.txt"):
        raise SenoneError(f"{lang_dir} and {const_arpa_dir} have different word ids (words.txt)")
    utterances = _check_lattice_words(lang, decode_dir)
    check_lattice_grammar(step, lang, decode_dir, utterances)

    grammar = step.scratch_directory / "G.fst"
    # Inverting, then projecting on the input, needs no flag that OpenFst's versions disagree on.
    acceptor = make_command("fstinvert", lang_dir / "G.fst") | make_command("fstproject")
    jobs.run_locally(
        "project",
        (acceptor | make_command("fstarcsort", "--sort_type=ilabel")).redirect_to(grammar),
    )
    subtract = make_command("lattice-lmrescore", "ark:-", grammar, "ark:-", lm_scale=-1)
    add = make_command(
        "lattice-lmrescore-const-arpa", "ark:-", const_arpa_dir / CONST_ARPA, "ark:-"
    )
    sources = list_job_files(decode_dir, "lat.{}.gz")
    jobs.run_jobs(
        "rescore",
        [
            (make_cat_command(path) | subtract | add).redirect_to(
                step.staging_directory / path.name
            )
            for path in sources
        ],
    )
    write_lines(step.staging_directory / "num_jobs", [len(sources)])
    if missing := utterances - list_decoded_utterances(step.staging_directory):
        raise SenoneError(
            f"{len(missing)} of {len(utterances)} lattices of {decode_dir}, such as "
            f"{min(missing)}, have no path that both {lang_dir / 'G.fst'} and "
            f"{const_arpa_dir / CONST_ARPA} accept. If the latter lacks words of the lexicon, "
            "delete it and rerun `senone const-arpa`, which adds them"
        )


def _check_lattice_words(lang: LangDir, decode_dir: Path) -> set[str]:
    """Raise SenoneError for word ids not in `lang`. Return the ids of the non-empty lattices."""
    utterances, known_ids = set(), {0, *lang.vocabulary}
    for utterance, lattice in read_lattices(decode_dir):
        if unknown_ids := set(lattice.words.tolist()) - known_ids:
            cause = f"{utterance} has the word id {min(unknown_ids)}, which is not in words.txt"
            raise make_grammar_error(lang, decode_dir, cause)
        if lattice.num_frames:
            utterances.add(utterance)
    if not utterances:
        raise SenoneError(f"{decode_dir} has no lattices")
    return utterances
