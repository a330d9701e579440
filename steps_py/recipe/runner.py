"""Runs a recipe's stages in its work directory."""

import os
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.core.systems import list_required_stages
from steps_py.kaldi.execution import tools
from steps_py.kaldi.execution.jobs import CALLER_VARIABLE, JobConfig
from steps_py.kaldi.execution.process import run_attached
from steps_py.recipe.definition import load_recipe
from steps_py.recipe.options import (
    CorpusOptions,
    KaldiSetupOptions,
    RecipeConfig,
    RecipeRun,
    SubsetOptions,
    resolve_options,
)
from steps_py.recipe.variables import format_assignments, format_shell_file
from steps_py.records.backup import OVERWRITE
from steps_py.records.locking import hold_lock
from steps_py.records.record import RECORD_DIR, replace_bytes
from steps_py.records.relocation import relocate_work_directory
from steps_py.records.step import DRY_RUN, StepStatus
from steps_py.steps.report import check_result_files
from steps_py.steps.settings import LaunchConfig

_SHELL_FILE = Path(RECORD_DIR, "recipe.sh")


def run_recipe(
    recipe: str,
    *,
    config: RecipeConfig = RecipeConfig(),
    corpus: CorpusOptions = CorpusOptions(),
    subsets: SubsetOptions = SubsetOptions(),
    kaldi_setup: KaldiSetupOptions = KaldiSetupOptions(),
    jobs: JobConfig = JobConfig(),
) -> int:
    """Run a recipe, from audio to a table of word error rates.

    Finished stages are skipped unless their inputs or settings changed.
    """
    run = RecipeRun(load_recipe(recipe), config, corpus, subsets, kaldi_setup, jobs)
    return _run_stages(resolve_options(run), os.getcwd())


@dataclass(frozen=True)
class SubwordRecipeConfig:
    lm_text: Path | None = define_option(None, "the recipe's --lm-text")
    nj: int | None = define_option(None, "the recipe's --nj", least=1)
    job_cmd: str | None = define_option(None, "the recipe's --cmd")


def run_subword_recipe(
    recipe: str,
    *,
    config: SubwordRecipeConfig = SubwordRecipeConfig(),
    launch: LaunchConfig = LaunchConfig(),
) -> StepStatus | int:
    """Build exp/subword, by running RECIPE on letters and subwords in the directory subword."""
    if DRY_RUN.get():
        return StepStatus.OUT_OF_DATE
    work_dir, exp_dir = Path("subword"), Path("exp")
    for name in ("data", "conf"):
        _link_directory(Path("..", name), work_dir / name)
    options = RecipeConfig(
        stage=1, systems=("tdnn_crf",), work_dir=work_dir, train_cmd=launch.cmd, ranks=launch.ranks
    )
    run = RecipeRun(
        load_recipe(recipe),
        options,
        CorpusOptions(lm_text=config.lm_text, subwords=True),
        SubsetOptions(),
        KaldiSetupOptions(),
        JobConfig(config.nj, config.job_cmd),
        is_reduced=True,
    )
    if exit_status := _run_stages(run, os.environ.get(CALLER_VARIABLE, os.getcwd())):
        return exit_status
    root = Path.cwd() if exp_dir.is_symlink() else Path("..")
    _link_directory(root / work_dir / "exp/tdnn_crf", exp_dir / "subword")
    return StepStatus.COMPLETED


def _run_stages(run: RecipeRun, caller_dir: str) -> int:
    config, work_dir = run.config, run.work_dir
    check_result_files(work_dir)
    tools.ensure_installed(tools.KALDI)
    stages = list_required_stages(config.systems, has_study=bool(config.study))
    # These apply to this run only, so that a pasted stage runs whatever they were.
    control_variables = {
        "stage": config.stage,
        "stop_stage": config.stop_stage,
        "shared_stages": tuple(n for n in stages if n >= run.recipe.first_shared_stage),
        "overwrite": OVERWRITE.get() or None,
    }
    # Without the trap, bash 5.2 prints internal errors when `set -e` exits from a sourced file.
    script = ["set -Eeuo pipefail", "trap exit ERR", f"source {_SHELL_FILE}"]
    script += format_assignments(control_variables)
    with hold_lock(work_dir / RECORD_DIR / "lock", work_dir):
        relocate_work_directory(work_dir)
        _check_units(work_dir, run.corpus.phones)
        replace_bytes(work_dir / _SHELL_FILE, os.fsencode(format_shell_file(run, caller_dir)))
        arguments = "\n".join([*script, 'source "$0"']), str(run.recipe.directory / "run.sh")
        return run_attached(["bash", "-c", *arguments], work_dir)


def _check_units(work_dir: Path, is_phone_task: bool) -> None:
    """Raise SenoneError if `work_dir` has systems of the other units, whose names would clash."""
    other_units, marker = ("words", "data/lang") if is_phone_task else ("phones", "data-phones")
    if (work_dir / marker).exists() and (work_dir / "exp").exists():
        raise SenoneError(
            f"{work_dir} contains systems that recognise {other_units}; choose another --work-dir"
        )


def _link_directory(target: Path, link: Path) -> None:
    if link.exists() and not link.is_symlink():
        raise SenoneError(f"{link} must be a symbolic link to {target}; rename or delete it")
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)
