"""The overwrite rule, through every command of the registry."""

import shlex
import shutil

import pytest

from steps_py.cli.registry import PUBLIC_COMMANDS
from steps_py.core.text import read_table, write_table
from steps_py.kaldi.archive import read_indexed_matrices
from steps_py.records.outputs import OUTPUT_SPECS, matches_any
from steps_py.records.record import Record
from tests.support import call_senone, run_failing_command

READ_ONLY_COMMANDS = {"setup", "path", "transcribe", "ctm", "compare"}
# Their job is to edit in place, with a backup. tests/validate and a test below cover them.
IN_PLACE_COMMANDS = {"validate", "score"}
TINY_NETWORK = "--hid-layers 0 --max-iters 2 --optimiser adamw --step-size 0.003"
ALIGNED_SETS = "data-fmllr/train_cv data-fmllr/train_cv"
LATTICE_INPUTS = "--num-iters 1 data-fmllr/train_cv data/lang exp/dnn exp/dnn_ali"
# Valid arguments of each command, relative to the work directory. OUT is the output directory.
ARGUMENTS = {
    "import-dir": "exp/tri3_ali OUT",
    "import-audio": "data/audio OUT",
    "make-feats": "data/dev OUT",
    "paste-feats": "data-fbank/dev data-fmllr/dev OUT",
    "hold-out": "data-fmllr/dev OUT/../other_part OUT",
    "check-leaks": "data/dev data/test OUT",
    "write-transcripts": "data/dev OUT/sentences",
    "make-phone-task": "data/local/lexicon.txt data OUT",
    "make-subwords": "data/train data/local/lm_text.txt OUT",
    "train-lm": "data/local/lm_text.txt OUT",
    "prepare-lang": "data/local/lexicon.txt data/local/lm/lm.arpa OUT",
    "estimate-prons": "data/local/lexicon.txt data/train data/lang exp/tri3_ali OUT",
    "const-arpa": "data/local/lm/lm.arpa data/lang OUT",
    "mkgraph": "data/lang exp/mono OUT",
    "train-gmm": "--kind mono --iterations 2 --gaussians 150 data/dev data/lang OUT",
    "train-gmm-mmi": "--num-iters 1 data/train data/lang exp/tri3_ali exp/tri3_denlats OUT",
    "make-fmllr-feats": "OUT data/dev exp/tri2 OUT/log OUT/data",
    "pretrain-dbn": "--nn-depth 1 --hid-dim 16 data-fmllr/dev OUT",
    "train": f"{TINY_NETWORK} {ALIGNED_SETS} data/lang exp/tri3_ali exp/tri3_ali OUT",
    "train-attributes": f"{TINY_NETWORK} {ALIGNED_SETS} exp/tri3_ali exp/tri3_ali OUT",
    "average": "exp/tdnn_crf_long exp/tdnn_crf_short OUT",
    "quantise": "exp/dnn OUT",
    "forward": "exp/dnn data-fmllr/dev ark,scp:OUT/scores.ark,OUT/scores.scp",
    "export": "--format nnet3 exp/dnn OUT",
    "train-mmi": f"{LATTICE_INPUTS} exp/dnn_denlats OUT",
    "train-mpe": f"{LATTICE_INPUTS} exp/dnn_denlats OUT",
    "train-joint": f"{LATTICE_INPUTS} exp/dnn_joint_lats OUT",
    "train-crf": "--num-iters 2 --leaves 100 --hid-layers 1 --hid-dim 32 --minibatch-size 256 "
    "--chunk-frames 32 --step-size 0.01 data-fmllr/train_tr data/lang exp/tri3_ali OUT",
    "train-aebn": "data-fmllr/train_cv exp/dnn OUT",
    "make-bn-feats": "--nj 1 OUT data-fmllr/dev exp/tandem_nnet OUT/log OUT/data",
    "align": "data/dev data/lang exp/tri3 OUT",
    "convert-ali": "exp/tri3_ali exp/mono OUT",
    "make-denlats": "--beam 8 data/dev data/lang exp/tri2 OUT",
    "decode": "--beam 9 --skip-scoring true --srcdir exp/tri2 exp/tri2/graph data/dev OUT",
    "rescore": "data/lang OUT/../const_arpa exp/dnn/decode_dev OUT",
    "tune-priors": "--prior-scales 1 data-fmllr/dev exp/tri3/graph exp/dnn/decode_dev OUT",
    "combine": "data/dev exp/tri3/graph exp/tri3/decode_dev exp/dnn/decode_dev OUT",
    "results": "--write-to OUT exp/mono",
    "study": "OUT exp/mono exp/tri1",
    "new-words": "data/train/text exp/mono OUT",
    "run": "demo --stop-stage 0 --work-dir OUT",
}
OTHER_OUTPUTS = {
    "import-dir": ["final.mdl", "ali.1.gz", "num_jobs"],
    "write-transcripts": ["sentences"],
    "forward": ["scores.ark", "scores.scp"],
    "results": ["RESULTS", "report.html"],
    "run": ["RESULTS", "data/train/text", "data/local/lexicon.txt"],
}


def read_tree(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {
        str(path): (directory / path).read_bytes() for path in paths if ".senone" not in path.parts
    }


def write_foreign_files(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"the user's {name}")
    return read_tree(directory)


@pytest.mark.parametrize(
    "command", sorted({*PUBLIC_COMMANDS} - READ_ONLY_COMMANDS - IN_PLACE_COMMANDS)
)
def test_command_keeps_foreign_files_and_backs_them_up_with_overwrite(
    command, work_directory, tmp_path, capfd, monkeypatch
):
    monkeypatch.chdir(work_directory)
    output_directory = tmp_path / "out"
    arguments = [
        word.replace("OUT", str(output_directory)) for word in shlex.split(ARGUMENTS[command])
    ]
    if command == "rescore":
        call_senone("const-arpa", "data/local/lm/lm.arpa", "data/lang", tmp_path / "const_arpa")
    if command == "run":
        (output_directory / "conf").mkdir(parents=True)
        (output_directory / "conf/corpus.yaml").write_text(
            "train_speakers: 2\nheld_out_speakers: 1\nutterances: 1\n"
        )
    step_name = "export-nnet3" if command == "export" else command
    patterns = () if command in OTHER_OUTPUTS else OUTPUT_SPECS[step_name].patterns
    names = OTHER_OUTPUTS.get(command) or [pattern.replace("*", "1") for pattern in patterns]
    foreign = write_foreign_files(output_directory, names)

    assert "--overwrite true" in run_failing_command(capfd, command, *arguments)
    assert read_tree(output_directory) == foreign
    assert not (tmp_path / "other_part").exists()

    call_senone(command, *arguments, "--overwrite", "true")
    files = read_tree(output_directory)
    backed_up = {content for name, content in files.items() if ".backup/" in name}
    assert backed_up == {foreign[name] for name in names}
    assert not any(files.get(name) == foreign[name] for name in names)
    if patterns:
        # Otherwise a conflict would be found only after the step's work.
        outputs = Record.load_step(output_directory, step_name).outputs
        assert [name for name in outputs if not matches_any(name, (*patterns, "data/*.ark"))] == []


def test_in_place_commands_need_no_flag_and_keep_a_backup(work_directory, tmp_path):
    without_records = shutil.ignore_patterns(".senone", "data")
    data = shutil.copytree(work_directory / "data/dev", tmp_path / "dev", ignore=without_records)
    decode = shutil.copytree(
        work_directory / "exp/mono/decode_dev", tmp_path / "decode", ignore=without_records
    )
    write_foreign_files(decode, ["wer_10_0.0", "wer_99"])
    original_index = (data / "feats.scp").read_bytes()
    call_senone("make-feats", data, data)
    call_senone("score", data, work_directory / "exp/mono/graph", decode)
    assert (data / ".backup/1/feats.scp").read_bytes() == original_index
    for name in ("wer_10_0.0", "wer_99"):
        assert (decode / ".backup/1" / name).read_text() == f"the user's {name}"


def test_export_in_another_format_replaces_the_earlier_export(work_directory, tmp_path):
    for kind, name in {
        "nnet1": "final.nnet",
        "onnx": "model.onnx",
        "bundle": "bundle.json",
    }.items():
        call_senone("export", "--format", kind, work_directory / "exp/dnn", tmp_path)
        assert [path.name for path in tmp_path.glob(".senone/*.json")] == [f"export-{kind}.json"]
        assert (tmp_path / name).exists()
    assert not {".backup", "final.nnet", "model.onnx"} & {path.name for path in tmp_path.iterdir()}


def test_make_feats_in_place_keeps_the_tables_that_it_copied_earlier(work_directory, tmp_path):
    call_senone("make-feats", work_directory / "data/dev", tmp_path)
    call_senone("make-feats", "--kind=fbank", tmp_path, tmp_path)
    assert read_table(tmp_path / "text") == read_table(work_directory / "data/dev/text")
    assert not (tmp_path / "data/mfcc.1.ark").exists()


def test_sets_of_one_base_name_share_a_feature_directory_safely(work_directory, tmp_path, capsys):
    def list_arguments(name, source):
        directories = tmp_path / name / "set", source, work_directory / "exp/tri2"
        return "make-fmllr-feats", *directories, tmp_path / "log", tmp_path / "feats"

    call_senone(*list_arguments("first", work_directory / "data/dev"))
    first_archives = read_tree(tmp_path / "feats")
    call_senone(*list_arguments("second", work_directory / "data/test"))
    all_archives = read_tree(tmp_path / "feats")
    assert all_archives.items() > first_archives.items()
    features = dict(read_indexed_matrices(tmp_path / "first/set/feats.scp"))
    assert features.keys() == read_table(work_directory / "data/dev/text").keys()

    corrupt = shutil.copytree(work_directory / "data/dev", tmp_path / "corrupt")
    index = read_table(corrupt / "feats.scp")
    write_table(corrupt / "feats.scp", index | {max(index): "false |"})
    run_failing_command(capsys, *list_arguments("first", corrupt))
    assert read_tree(tmp_path / "feats") == all_archives


def test_forward_never_replaces_the_features_that_it_reads(work_directory, tmp_path, capsys):
    data = shutil.copytree(work_directory / "data-fmllr/dev", tmp_path / "dev")
    arguments = (
        "--overwrite=true",
        work_directory / "exp/dnn",
        data,
        f"ark,scp:{tmp_path}/a,{data}/feats.scp",
    )
    assert "its own input" in run_failing_command(capsys, "forward", *arguments)


def test_recipe_refuses_a_corpus_inside_its_own_output(
    work_directory, tmp_path, capfd, monkeypatch
):
    for name in ("train", "dev", "test"):
        shutil.copytree(
            work_directory / "data" / name,
            tmp_path / "data" / name,
            ignore=shutil.ignore_patterns(".*"),
        )
    before = read_tree(tmp_path)
    monkeypatch.chdir(tmp_path)
    run_failing_command(
        capfd, "run", "custom", "--corpus", "data", "--work-dir", ".", "--overwrite", "true"
    )
    assert read_tree(tmp_path) == before
