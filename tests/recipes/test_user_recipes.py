"""A recipe's stages outside `senone run`: pasted into a shell, copied, or called from Python."""

import re
import shutil

import pytest

from steps_py.core.errors import SenoneError
from steps_py.core.systems import STUDY, SYSTEMS, list_required_stages
from steps_py.core.text import read_table, write_lines
from steps_py.lang.config import NgramConfig
from steps_py.records.backup import enable_overwrite
from steps_py.records.step import StepStatus, enable_dry_run
from steps_py.steps.lang import train_lm
from tests.support import ROOT, run_program, run_senone

STAGE_PATTERN = re.compile(r"^if should_run_stage (\d+) .*?^fi$", re.MULTILINE | re.DOTALL)
STAGES = {int(m[1]): m[0] for m in STAGE_PATTERN.finditer((ROOT / "local/stages.sh").read_text())}


def test_systems_declare_every_stage_and_their_own_title():
    assert list_required_stages(SYSTEMS, has_study=True) == list(STAGES)
    for name, system in SYSTEMS.items():
        assert f'({name})"' in STAGES[system.stages[-1]].splitlines()[0]
    assert "--study" in STAGES[STUDY.stages[0]]


def test_pasted_stage_builds_the_same_model(work_directory, tmp_path):
    copy = shutil.copytree(work_directory, tmp_path / "it's a copy", symlinks=True)
    shutil.rmtree(copy / "exp/dnn_int8")
    run_senone("run", "demo", "--work-dir", copy, "--stop-stage=0")
    run_program("bash", "-e", cwd=copy, stdin=f"source .senone/recipe.sh\n{STAGES[20]}".encode())
    for name in ("model.safetensors", "decode_test/hyp.txt"):
        expected = (work_directory / "exp/dnn_int8" / name).read_bytes()
        assert (copy / "exp/dnn_int8" / name).read_bytes() == expected


def test_copied_recipe_uses_its_own_stages_defaults_and_configs(work_directory, tmp_path):
    recipe = shutil.copytree(ROOT / "egs/an4", tmp_path / "my recipe")
    script = (recipe / "run.sh").read_text()
    import_data = """mkdir -p data && cp -r "$corpus"/local data
      for set in train dev test; do senone import-dir "$corpus/$set" "data/$set"; done"""
    own_stage = 'if should_run_stage 28 "Copy the LM"; then cp "$lm" my.arpa; fi\n'
    (recipe / "run.sh").write_text(re.sub("prepare_data .*", import_data, script) + own_stage)
    write_lines(recipe / "recipe.yaml", ["systems: mono"])
    write_lines(recipe / "conf/lm.yaml", ["order: 2"])
    assert b"  28  Copy the LM" in run_senone("run", recipe, "--help").stdout
    for stages in ("--stop-stage=1", "--stage=28"):
        run_senone("run", recipe, "--corpus", work_directory / "data", stages, cwd=tmp_path)
    work_dir = tmp_path / "work/my recipe"
    assert re.findall(r"ngram (\d)=", (work_dir / "my.arpa").read_text()) == ["1", "2"]
    transcripts = (work_dir / "data/local/transcripts.txt").read_text().splitlines()
    assert transcripts == list(read_table(work_directory / "data/train/text").values())
    assert (work_dir / "data/lang/G.fst").exists()


def test_entry_function_returns_step_status(tmp_path):
    text, lm_dir = tmp_path / "text", tmp_path / "lm"
    write_lines(text, ["a b", "b a a"])
    with enable_dry_run():
        assert train_lm(text, lm_dir) is StepStatus.OUT_OF_DATE
    assert not lm_dir.exists()
    assert train_lm(text, lm_dir) is StepStatus.COMPLETED
    assert train_lm(text, lm_dir) is StepStatus.UP_TO_DATE
    (lm_dir / "lm.arpa").write_text("edited")
    with pytest.raises(SenoneError, match="--overwrite true"):
        train_lm(text, lm_dir, config=NgramConfig(order=2))
    with enable_overwrite():
        assert train_lm(text, lm_dir, config=NgramConfig(order=2)) is StepStatus.COMPLETED
    assert "ngram 3" not in (lm_dir / "lm.arpa").read_text()
