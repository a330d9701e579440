import gzip
import pickle
import shutil

import numpy as np
import pytest

from steps_py.cli.main import dispatch_command
from steps_py.core.text import read_table, write_lines, write_table
from tests.support import run_failing_command, write_feature_dir


@pytest.fixture
def run_validate(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        status = dispatch_command(["validate", *map(str, arguments)])
        return status, capsys.readouterr().out

    return run_command


def copy_directory(source, tmp_path):
    ignored = shutil.ignore_patterns(".*", "log")
    return shutil.copytree(source, tmp_path / source.name, ignore=ignored)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.is_file()}


def test_recipe_directories_pass_validation(work_directory, run_validate):
    lang = ("--lang", work_directory / "data/lang")
    for arguments in (
        (*lang, work_directory / "data/train"),
        (work_directory / "data/lang",),
        (*lang, "--data", work_directory / "data-fmllr/train", work_directory / "exp/tri3_ali"),
    ):
        status, report = run_validate(*arguments)
        assert (status, report.splitlines()[-1]) == (0, f"{arguments[-1]}: no problems")


def test_fix_normalises_table_format_and_backs_up_originals(work_directory, tmp_path, run_validate):
    data = copy_directory(work_directory / "data/dev", tmp_path)
    clean = read_files(data)
    (data / "text").write_bytes(b"\xef\xbb\xbf" + clean["text"].replace(b"\n", b"\r\n\r\n"))
    (data / "utt2spk").write_bytes(b"\n".join(2 * clean["utt2spk"].splitlines()[:0:-1]))
    (data / "wav.scp").write_bytes(clean["wav.scp"] + b"zzz /nowhere.wav\n")
    (data / "spk2utt").write_bytes(clean["spk2utt"] + b"nobody zzz\n")
    malformed = read_files(data)

    status, report = run_validate(data)
    assert (status, read_files(data)) == (1, malformed)
    for expected in ("byte-order", "carriage", "blank", "unsorted", "repeated", "zzz", "spk2utt"):
        assert expected in report
    assert run_validate("--fix", data)[0] == 0
    assert read_files(data) == clean
    assert read_files(data / ".backup/1") == {
        name: malformed[name] for name in ("text", "utt2spk", "wav.scp", "spk2utt")
    }


@pytest.mark.parametrize("continuation", ["and the rest", "stop", "twenty-five", "25 bags"])
def test_fix_keeps_the_continuation_of_a_wrapped_transcript(
    work_directory, tmp_path, run_validate, continuation
):
    data = copy_directory(work_directory / "data/dev", tmp_path)
    first, *others = (data / "text").read_text().splitlines()
    (data / "text").write_text("\r\n".join([first, continuation, *others]))
    before = read_files(data)
    status, report = run_validate("--fix", data)
    assert (status, read_files(data)) == (1, before)
    assert f"line 2 ({continuation.split()[0]})" in report


def test_fix_repairs_the_target_of_a_link_but_removes_no_utterance_from_it(
    work_directory, tmp_path, run_validate
):
    data, target = copy_directory(work_directory / "data/dev", tmp_path), tmp_path / "shared_text"
    clean = (data / "text").rename(target).read_bytes()
    (data / "text").symlink_to(target)
    target.write_bytes(clean.replace(b"\n", b"\r\n"))
    target.chmod(0o640)
    assert run_validate("--fix", data)[0] == 0
    assert (data / "text").is_symlink()
    assert (target.read_bytes(), target.stat().st_mode & 0o777) == (clean, 0o640)
    assert b"\r" in (data / ".backup/1/text").read_bytes()
    write_lines(data / "wav.scp", (data / "wav.scp").read_text().splitlines()[1:])
    assert "removes no utterances from symbolic links: text" in run_validate("--fix", data)[1]
    assert target.read_bytes() == clean


def test_fix_skips_conflicting_keys_and_large_mismatches(work_directory, tmp_path, run_validate):
    data = copy_directory(work_directory / "data/dev", tmp_path)
    text = read_table(data / "text")
    write_lines(data / "text", [*(f"{k} {v}" for k, v in text.items()), f"{min(text)} other"])
    write_table(data / "wav.scp", dict(list(read_table(data / "wav.scp").items())[::2]))
    before = read_files(data)
    status, report = run_validate(data, "--fix")
    assert (status, read_files(data)) == (1, before)
    assert f"different values: {min(text)} (line {len(text) + 1})" in report
    assert "wav.scp: utterances are missing" in report


def test_fix_preserves_features_when_utt2spk_is_truncated(tmp_path, run_validate):
    data = write_feature_dir(tmp_path, {f"u{number}": np.eye(3) for number in range(20)})
    write_table(data / "utt2spk", {"u1": "u1"})
    assert run_validate("--fix", data)[0] == 1
    assert len(read_table(data / "feats.scp")) == 20


def test_all_feature_and_audio_errors_are_reported_in_one_run(tmp_path, run_validate, capsys):
    rng = np.random.default_rng(0)
    matrices = {f"fine{number}": rng.normal(size=(9, 3)) * [1, 0, 1] for number in range(5)}
    matrices |= {"nan": np.full((9, 3), [1, 0, np.inf]), "wide": np.ones((9, 4))}
    matrices |= {"brief": np.ones((1, 3)), "hour": np.ones((360_000, 3))}
    data = write_feature_dir(tmp_path, matrices)
    (data / "odd.ark").write_bytes(b"PKL" + pickle.dumps([]) + b"\0BFM \4\2\0\0\0\4\3\0\0\0")
    truncated_offset = (data / "odd.ark").read_bytes().index(b"\0BFM")
    invalid_entries = {
        "pickled": f"{data}/odd.ark:0",
        "cut": f"{data}/odd.ark:{truncated_offset}",
        "pipe": "false |",
    }
    write_table(data / "feats.scp", read_table(data / "feats.scp") | invalid_entries)
    write_table(data / "utt2spk", {name: name for name in [*matrices, *invalid_entries]})
    write_table(data / "wav.scp", dict.fromkeys([*matrices, *invalid_entries], data / "odd.ark"))
    status, report = run_validate(data)
    assert status == 1
    for expected in (
        *("NaN or infinite: nan", "4 dimensions, not 3: wide", "cannot be aligned: brief"),
        *("skips them: hour", "within an utterance: 1", "recordings cannot be read"),
        *("pickled (", "truncated", "pipe ("),
    ):
        assert expected in report
    assert "NaN or infinite: nan" in run_failing_command(
        capsys, "import-dir", data, tmp_path / "imported"
    )


def test_lang_directory_errors_are_reported(work_directory, tmp_path, run_validate):
    lang = copy_directory(work_directory / "data/lang", tmp_path)
    write_lines(lang / "oov.int", [0])
    assert run_validate("--fix", lang)[0] == 0
    assert (lang / "oov.int").read_bytes() == (work_directory / "data/lang/oov.int").read_bytes()
    word_lines = (lang / "words.txt").read_text().splitlines()
    write_lines(lang / "words.txt", [*word_lines[:5], *word_lines[6:], "twin 3"])
    write_lines(lang / "phones/sets.int", ["1 2 9999"])
    (lang / "L_disambig.fst").write_bytes(b"not an FST")
    report = run_validate(lang)[1]
    for expected in (
        *("several symbols: 3", "L.fst: output labels are not in the symbol table: 5"),
        *("not in phones.txt: 9999", "phones are missing", "L_disambig.fst is not an FST"),
    ):
        assert expected in report


def test_alignment_directory_errors_are_reported(work_directory, tmp_path, run_validate):
    ali = copy_directory(work_directory / "exp/tri3_ali", tmp_path)
    (ali / "num_jobs").unlink()
    assert run_validate("--fix", ali)[0] == 0
    assert "no utterance in common" in run_validate("--data", work_directory / "data/dev", ali)[1]
    shutil.copyfile(work_directory / "exp/mono/final.mdl", ali / "final.mdl")
    (ali / "ali.2.gz").write_bytes(
        gzip.compress(gzip.decompress((ali / "ali.2.gz").read_bytes())[:-7])
    )
    report = run_validate(ali)[1]
    for expected in ("pdfs, and final.mdl", "that final.mdl lacks", "truncated"):
        assert expected in report
