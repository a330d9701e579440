import dataclasses
import os
from dataclasses import dataclass

import pytest

from steps_py.core.errors import SenoneError
from steps_py.records.staleness import find_stale_reason
from steps_py.records.step import StepSpec, StepStatus, open_step, run_step


@dataclass
class Settings:
    outputs: int = 1


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/feats.ark").write_text("one")
    (tmp_path / "in/feats.scp").write_text(f"key {tmp_path / 'elsewhere.ark'}:4\n")
    (tmp_path / "elsewhere.ark").write_text("key data")
    return tmp_path / "in"


def run_copy_step(source, output_directory, outputs=1):
    """Run a step that writes `outputs` files to `output_directory`. Return whether it ran."""

    def write_outputs(step):
        for number in range(outputs):
            (step.staging_directory / f"trans.{number}").write_text("result")

    spec = StepSpec("copy", output_directory, [source], [Settings(outputs)])
    return run_step(spec, write_outputs) is StepStatus.COMPLETED


def test_only_changed_content_or_settings_rerun_a_step(source, tmp_path):
    output_directory = tmp_path / "out"
    assert run_copy_step(source, output_directory)
    os.utime(source / "feats.ark", (1, 1))
    assert not run_copy_step(source, output_directory)
    (source / "feats.ark").write_text("two")
    assert run_copy_step(source, output_directory)
    (tmp_path / "elsewhere.ark").write_text("key else")
    assert run_copy_step(source, output_directory)
    assert run_copy_step(source, output_directory, outputs=2)
    assert not run_copy_step(source, output_directory, outputs=2)


def test_deleted_output_is_rebuilt_and_stale_output_is_removed(source, tmp_path):
    output_directory = tmp_path / "out"
    run_copy_step(source, output_directory, outputs=2)
    (output_directory / "trans.0").unlink()
    assert run_copy_step(source, output_directory, outputs=2)
    run_copy_step(source, output_directory, outputs=1)
    assert [path.name for path in output_directory.glob("trans.*")] == ["trans.0"]


def interrupt_step(source, output_directory):
    with open_step(StepSpec("copy", output_directory, [source])) as step:
        (step.staging_directory / "trans.0").write_text("half")
        (step.checkpoint_directory / "state").touch()
        raise KeyboardInterrupt


@pytest.mark.parametrize("input_changes", [False, True])
def test_interruption_preserves_outputs_and_matching_checkpoints(source, tmp_path, input_changes):
    output_directory = tmp_path / "out"
    run_copy_step(source, output_directory)
    with pytest.raises(KeyboardInterrupt):
        interrupt_step(source, output_directory)
    assert (output_directory / "trans.0").read_text() == "result"
    if input_changes:
        (source / "feats.ark").write_text("other")
    with open_step(StepSpec("copy", output_directory, [source])) as step:
        assert (step.checkpoint_directory / "state").exists() != input_changes
        assert not any(step.staging_directory.iterdir())


def test_directory_lock_rejects_concurrent_step(source, step):
    with pytest.raises(SenoneError, match="another senone process is using"):
        run_copy_step(source, step.directory)


def test_transitive_input_change_is_detected(source, tmp_path):
    run_copy_step(source, tmp_path / "a")
    run_copy_step(tmp_path / "a", tmp_path / "b")
    assert find_stale_reason(tmp_path / "b", {}) is None
    (source / "feats.ark").write_text("other")
    assert find_stale_reason(tmp_path / "b", {}) == f"{source / 'feats.ark'} has changed"


def test_staleness_of_relative_scp_paths_is_independent_of_cwd(source, tmp_path, monkeypatch):
    (source / "feats.scp").write_text("key elsewhere.ark:4\n")
    monkeypatch.chdir(tmp_path)
    run_copy_step(source, tmp_path / "a")
    monkeypatch.chdir(source)
    assert find_stale_reason(tmp_path / "a", {}) is None


def test_new_setting_with_default_value_preserves_records_and_checkpoints(tmp_path):
    old = dataclasses.make_dataclass("Old", [("size", int, 1)])
    new = dataclasses.make_dataclass("New", [("added", tuple, ()), ("size", int, 1)])

    def run_interrupted_step():
        with open_step(StepSpec("work", tmp_path, [], [old()])) as step:
            (step.checkpoint_directory / "half").touch()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_interrupted_step()
    with open_step(StepSpec("work", tmp_path, [], [new()])) as step:
        assert (step.checkpoint_directory / "half").exists()
    with open_step(StepSpec("other", tmp_path, [], [old()])):
        pass
    with open_step(StepSpec("other", tmp_path, [], [new()])) as status:
        assert status is StepStatus.UP_TO_DATE
    with open_step(StepSpec("other", tmp_path, [], [new(added=(1,))])) as step:
        assert step.staging_directory.is_dir()
