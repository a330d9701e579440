"""The overwrite rule, on steps that only write text files."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from steps_py.core.errors import SenoneError
from steps_py.records.backup import enable_overwrite
from steps_py.records.outputs import OutputSpec
from steps_py.records.owned_file import open_owned_file, write_owned_text
from steps_py.records.record import Record
from steps_py.records.staleness import find_stale_reason
from steps_py.records.step import StepSpec, StepStatus, run_step

SPEC = OutputSpec(("final.mdl", "lat.*.gz", "text"), editable=("text",))


@dataclass
class Settings:
    files: str = ""


def publish_files(directory, files, inputs=(), spec=SPEC, name="write"):
    """Return whether the step ran."""

    def write_outputs(step):
        for file_name, text in files.items():
            (step.staging_directory / file_name).write_text(text)

    step_spec = StepSpec(name, directory, inputs, [Settings(json.dumps(files))], spec)
    return run_step(step_spec, write_outputs) is StepStatus.COMPLETED


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.is_file()}


def test_foreign_files_stop_the_step_before_it_writes_anything(tmp_path):
    foreign = {"final.mdl": "theirs", "lat.7.gz": "theirs too", "notes": "unrelated"}
    for name, text in foreign.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(SenoneError, match=r"final\.mdl, lat\.7\.gz\. Choose"):
        publish_files(tmp_path, {"final.mdl": "ours"})
    assert {path.name for path in tmp_path.iterdir()} == foreign.keys()
    with enable_overwrite():
        publish_files(tmp_path, {"final.mdl": "ours"})
    assert read_files(tmp_path) == {"final.mdl": "ours", "notes": "unrelated"}
    assert read_files(tmp_path / ".backup/1") == {"final.mdl": "theirs", "lat.7.gz": "theirs too"}


def test_modified_undeclared_and_other_steps_files_are_conflicts(tmp_path):
    publish_files(tmp_path, {"final.mdl": "first"})
    with pytest.raises(SenoneError, match=r"final\.mdl"):
        publish_files(tmp_path, {"final.mdl": "second"}, name="other")
    (tmp_path / "extra").write_text("theirs")
    with pytest.raises(SenoneError, match="extra"):
        publish_files(tmp_path, {"final.mdl": "second", "extra": "ours"})
    assert read_files(tmp_path) == {"final.mdl": "first", "extra": "theirs"}
    (tmp_path / "final.mdl").write_text("edited")
    with pytest.raises(SenoneError, match=r"final\.mdl"):
        publish_files(tmp_path, {"final.mdl": "first"})


def test_edit_is_kept_until_the_steps_own_version_changes(tmp_path):
    publish_files(tmp_path, {"text": "typo", "final.mdl": "first"})
    (tmp_path / "text").write_text("corrected")
    assert not publish_files(tmp_path, {"text": "typo", "final.mdl": "first"})
    assert publish_files(tmp_path, {"text": "typo", "final.mdl": "second"})
    with pytest.raises(SenoneError, match="text"):
        publish_files(tmp_path, {"text": "another", "final.mdl": "third"})
    assert read_files(tmp_path) == {"text": "corrected", "final.mdl": "second"}
    assert publish_files(tmp_path, {"text": "corrected", "final.mdl": "third"})
    assert not (tmp_path / ".backup").exists()


def test_own_input_is_never_replaced(tmp_path):
    publish_files(tmp_path / "model", {"final.mdl": "first"})
    (link := tmp_path / "link").symlink_to("model/final.mdl")
    with enable_overwrite(), pytest.raises(SenoneError, match="its own input"):
        publish_files(tmp_path / "model", {"final.mdl": "second"}, [link])


def test_backup_of_symlink_resolves_to_its_target(tmp_path):
    (tmp_path / "35.mdl").write_text("theirs")
    (tmp_path / "final.mdl").symlink_to("35.mdl")
    with enable_overwrite():
        publish_files(tmp_path, {"final.mdl": "ours"})
    assert (tmp_path / ".backup/1/final.mdl").read_text() == "theirs"
    assert read_files(tmp_path) == {"35.mdl": "theirs", "final.mdl": "ours"}


@pytest.mark.parametrize("has_earlier_run", [False, True])
@pytest.mark.parametrize("rename_count", range(6))
def test_kill_at_any_rename_needs_no_overwrite(
    tmp_path, monkeypatch, rename_count, has_earlier_run
):
    def describe_files(version):
        return dict.fromkeys(["final.mdl", "text", f"lat.{version}.gz"], version)

    def replace_or_interrupt(source, target):
        if next(remaining_renames, None) is None:
            raise KeyboardInterrupt
        os.replace(source, target)

    if has_earlier_run:
        publish_files(tmp_path, describe_files("1"))
    remaining_renames = iter(range(rename_count))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Path, "replace", replace_or_interrupt)
        publish_files(tmp_path, describe_files("2"))
    assert publish_files(tmp_path, describe_files("3"))
    assert read_files(tmp_path) == describe_files("3")
    assert not (tmp_path / ".backup").exists()


def test_run_interrupted_under_record_format_1_is_backed_up_without_overwrite(tmp_path):
    (tmp_path / ".senone/write").mkdir(parents=True)
    (tmp_path / ".senone/write/job").write_text(json.dumps([{}, []]))
    (tmp_path / "final.mdl").write_text("unrecorded")
    assert publish_files(tmp_path, {"final.mdl": "ours"})
    assert read_files(tmp_path / ".backup/1") == {"final.mdl": "unrecorded"}
    assert Record.load_step(tmp_path, "write").outputs.keys() == {"final.mdl"}


def test_unrecorded_decode_is_stale_from_the_models_replacement_until_it_is_repeated(tmp_path):
    (decode := tmp_path / "decode_dev").mkdir()
    (decode / "lat.1.gz").write_text("by the first model")
    publish_files(tmp_path, {"final.mdl": "first"})
    assert find_stale_reason(decode, {}) is None
    publish_files(tmp_path, {"final.mdl": "second"})
    assert "was replaced after this decode" in find_stale_reason(decode, {})
    (decode / "lat.1.gz").write_text("by the second model")
    assert find_stale_reason(decode, {}) is None


def test_single_file_is_replaced_only_if_senone_wrote_it(tmp_path):
    path = tmp_path / "scores.ark"
    for text in ("first", "second"):
        write_owned_text(path, text, "test")
    path.write_text("theirs")
    with pytest.raises(SenoneError, match=r"scores\.ark"):
        write_owned_text(path, "third", "test")
    with enable_overwrite():
        write_owned_text(path, "third", "test")
    assert (path.read_text(), read_files(tmp_path / ".backup/1")) == (
        "third",
        {path.name: "theirs"},
    )


def test_file_lock_rejects_concurrent_writer(tmp_path, monkeypatch):
    monkeypatch.setattr("steps_py.records.locking._LOCK_TIMEOUT_SECONDS", 0)
    with open_owned_file(tmp_path / "scores.ark", "test") as stream:
        stream.write(b"first")
        with pytest.raises(SenoneError, match="another senone process"):
            write_owned_text(tmp_path / "scores.ark", "second", "test")
    assert read_files(tmp_path) == {"scores.ark": "first"}
