"""Composes the decoding graph HCLG."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from steps_py.core.errors import require_files
from steps_py.core.progress import track_progress
from steps_py.core.text import write_lines
from steps_py.kaldi.alignments import check_same_phones
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import capture_output, run_pipelines
from steps_py.kaldi.objects import Floats, load_floats, write_floats
from steps_py.lang.config import GraphConfig
from steps_py.lang.langdir import LangDir, compile_fst
from steps_py.lang.subwords import PIECES_MODEL
from steps_py.records.step import Step

PHONE_SCORES = "phone_scores.mat"
"""An LF-MMI model's phone bigram scores, indexed by [previous phone id, phone id]."""


def make_graph(step: Step, config: GraphConfig, lang: LangDir, model_dir: Path) -> None:
    require_files(lang.path, "a lang directory for decoding", "G.fst")
    compose_graph(
        step, config, lang, lang.path / "G.fst", model_dir, step.staging_directory / "HCLG.fst"
    )
    write_lines(step.staging_directory / "num_pdfs", [read_tree_info(model_dir)["num-pdfs"]])
    step.copy_files(model_dir, "tree")
    phone_files = ("silence.csl", "optional_silence.csl", "word_boundary.int", "align_lexicon.int")
    step.copy_files(lang.path, "words.txt", "phones.txt", "oov.txt", PIECES_MODEL)
    step.copy_files(lang.path, *(f"phones/{name}" for name in phone_files))


def read_tree_info(model_dir: Path) -> dict[str, int]:
    """Return the output of tree-info, such as num-pdfs and context-width."""
    report = capture_output(make_command("tree-info", model_dir / "tree")).decode()
    return {name: int(value) for name, value in re.findall(r"(\S+) (\d+)", report)}


def compose_graph(
    step: Step,
    config: GraphConfig,
    lang: LangDir,
    grammar: Path,
    model_dir: Path,
    output_path: Path,
) -> None:
    """Write HCLG to `output_path`, including the model's phone scores if it has any."""
    require_files(model_dir, "a model directory", "final.mdl", "tree")
    check_same_phones(lang.path, model_dir)
    model, tree, context = model_dir / "final.mdl", model_dir / "tree", read_tree_info(model_dir)
    clg, h, contexts, disambiguation_ids = (
        step.scratch_directory / name
        for name in ("CLG.fst", "H.fst", "ilabels", "disambig_tid.int")
    )
    determinise = make_command("fstdeterminizestar", use_log=True)
    minimise = make_command("fstminimizeencoded")
    make_clg = (
        make_command("fsttablecompose", lang.path / "L_disambig.fst", grammar)
        | determinise
        | minimise
        | make_command("fstpushspecial")
        | make_command(
            "fstcomposecontext",
            contexts,
            binary=False,
            context_size=context["context-width"],
            central_position=context["central-position"],
            read_disambig_syms=lang.path / "phones" / "disambig.int",
            write_disambig_syms=step.scratch_directory / "disambig_ilabels.int",
        )
    )
    make_h = make_command(
        "make-h-transducer",
        *(contexts, tree, model),
        disambig_syms_out=disambiguation_ids,
        transition_scale=config.transition_scale,
    )
    has_phone_scores = (model_dir / PHONE_SCORES).exists()
    costs = step.scratch_directory / "phone_costs.fst"
    make_hclg = (
        (
            make_command("fsttablecompose", costs, clg)
            if has_phone_scores
            else make_command("cat", clg)
        )
        | make_command("fstarcsort", "--sort_type=ilabel")
        | make_command("fsttablecompose", h, "-")
        | determinise
        | make_command("fstrmsymbols", disambiguation_ids)
        | make_command("fstrmepslocal")
        | minimise
        | make_command(
            "add-self-loops", model, self_loop_scale=config.self_loop_scale, reorder=True
        )
        | make_command("fstconvert", "--fst_type=const")
    )
    stages = {
        "CLG": make_clg.redirect_to(clg),
        "H": make_h.redirect_to(h),
        "HCLG": make_hclg.redirect_to(output_path),
    }
    for name, pipeline in track_progress(
        stages.items(), f"{step.directory} graph", len(stages), "parts"
    ):
        run_pipelines(pipeline, log=step.log_directory / f"make_{name}.log")
        if has_phone_scores and name == "CLG":
            _compile_phone_costs(step, load_floats(model_dir / PHONE_SCORES), contexts, costs)


def write_phone_scores(model_dir: Path, scores: Floats) -> None:
    with (model_dir / PHONE_SCORES).open("wb") as stream:
        write_floats(stream, scores)


def _compile_phone_costs(step: Step, scores: Floats, contexts: Path, output_path: Path) -> None:
    """Compile an acceptor over CLG's input labels, with cost -scores[pair] for each biphone."""
    lines = []
    for label, phones in enumerate(re.findall(r"\[(.*?)\]", contexts.read_text(encoding="utf-8"))):
        pair = tuple(map(int, phones.split()))
        lines.append(f"0 0 {label} {label} {-scores[pair] if len(pair) == 2 else 0}")
    compile_fst(step, [*lines[1:], "0"], output_path, "olabel")


def compile_unigram(step: Step, transcripts: Iterable[list[int]], output_path: Path) -> None:
    """Compile a unigram grammar of `transcripts`, for denominator lattices with many hypotheses."""
    end_symbol = -1
    counts = Counter(word for words in transcripts for word in [*words, end_symbol])
    total = counts.total()
    costs = {word: math.log(total / count) for word, count in sorted(counts.items())}
    lines = [f"0 0 {word} {word} {cost}" for word, cost in costs.items() if word != end_symbol]
    compile_fst(step, [*lines, f"0 {costs[end_symbol]}"], output_path, "ilabel")
