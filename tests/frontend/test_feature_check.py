"""Features of the right dimension and the wrong kind are rejected, and legitimate ones are not."""

import json
import shutil
from contextlib import nullcontext

import numpy as np
import pytest

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_table, write_lines, write_table
from steps_py.data.datadir import DataDir
from steps_py.frontend.check import check_features
from steps_py.frontend.discovery import describe_features, describe_model_input
from steps_py.frontend.serialisation import FRONT_END_FILE, decode_chain, encode_chain
from steps_py.frontend.stages import UNKNOWN, Fmllr, drop_storage
from steps_py.kaldi.archive import read_indexed_matrices
from tests.support import (
    call_senone,
    parse_archive,
    run_failing_command,
    run_kaldi,
    write_feature_dir,
)

WRONG_KIND = "wrong kind of features"
NNET1_FILES = ("final.nnet", "final.feature_transform", "ali_train_pdf.counts", "final.mdl", "tree")


def make_fmllr_features(output_directory, data_directory, gmm_directory, *options):
    paths = output_directory, data_directory, gmm_directory, output_directory, output_directory
    call_senone("make-fmllr-feats", "--nj=1", *options, *paths)
    return output_directory


def make_mfcc(output_directory, data_directory, config_lines, *options):
    write_lines(config_path := output_directory.with_suffix(".conf"), config_lines)
    options = ("--nj=1", "--feature-config", config_path, *options)
    call_senone("make-feats", *options, data_directory, output_directory)
    return output_directory


def copy_without_records(data_directory, output_directory):
    output_directory.mkdir()
    write_feature_dir(output_directory, dict(read_indexed_matrices(data_directory / "feats.scp")))
    shutil.copy(data_directory / "utt2spk", output_directory)
    assert describe_features(output_directory) == UNKNOWN
    return output_directory


def copy_files(source_directory, output_directory, names):
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in names:
        shutil.copy(source_directory / name, output_directory)
    return output_directory


@pytest.fixture(scope="module")
def unadapted_features(work_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("unadapted") / "dev"
    return make_fmllr_features(
        output_directory, work_directory / "data/dev", work_directory / "exp/tri2"
    )


@pytest.fixture(scope="module")
def other_mfcc(work_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("mfcc") / "dev"
    return make_mfcc(output_directory, work_directory / "data/dev", ["--use-energy=true"])


@pytest.fixture(scope="module")
def kaldi_setup(work_directory, tmp_path_factory):
    """A setup with an nnet1 network and a SAT GMM, neither of which has records or conf/."""
    root = tmp_path_factory.mktemp("s5")
    copy_files(work_directory / "exp/dnn", root / "exp/dnn", NNET1_FILES)
    gmm_files = [path.name for path in (work_directory / "exp/tri3").iterdir() if path.is_file()]
    copy_files(work_directory / "exp/tri3", root / "exp/tri3", gmm_files)
    copy_files(work_directory / "data/train", root / "data/train", ("utt2spk", "feats.scp"))
    copy_files(work_directory / "data/train/conf", root / "data/train/conf", ("mfcc.conf",))
    return root


@pytest.mark.parametrize(
    "command",
    [
        "decode --srcdir DNN GRAPH DATA OUT",
        "align DATA LANG DNN OUT",
        "make-denlats DATA LANG DNN OUT",
        "forward DNN DATA ark:/dev/null",
        "make-bn-feats OUT DATA DNN OUT OUT",
        "train --nnet-init DNN DATA DATA LANG ALI ALI OUT",
        "train --dbn DBN DATA DATA LANG ALI ALI OUT",
        "train-mmi DATA LANG DNN DNN_ALI DENLATS OUT",
        "train-aebn DATA DNN OUT",
    ],
)
def test_commands_reject_filterbanks_for_an_fmllr_network(
    work_directory, tmp_path, capsys, command
):
    relative_paths = {
        "DNN": "exp/dnn",
        "DBN": "exp/dbn",
        "GRAPH": "exp/tri3/graph",
        "DATA": "data-fbank/train",
        "LANG": "data/lang",
        "ALI": "exp/tri3_ali",
        "DNN_ALI": "exp/dnn_ali",
        "DENLATS": "exp/dnn_denlats",
    }
    paths = {name: work_directory / path for name, path in relative_paths.items()} | {
        "OUT": tmp_path / "out"
    }
    message = run_failing_command(capsys, *(paths.get(word, word) for word in command.split()))
    assert WRONG_KIND in message
    assert "got fbank" in message


def test_network_rejects_unadapted_features_and_their_subsets(
    work_directory, unadapted_features, tmp_path
):
    data = DataDir(unadapted_features)
    data.write_subset(data.utterances_with_features[:1], tmp_path)
    for directory in (unadapted_features, tmp_path):
        with pytest.raises(SenoneError, match=r"expected fMLLR of .*tri3, got LDA\+MLLT of"):
            check_features(work_directory / "exp/dnn", directory)


def test_fmllr_features_are_identified_by_the_gmm_that_estimated_the_transforms(
    work_directory, tmp_path
):
    data, option = (
        work_directory / "data/dev",
        f"--transform-dir={work_directory / 'exp/tri3/decode_dev'}",
    )
    features = make_fmllr_features(
        tmp_path / "bmmi", data, work_directory / "exp/tri3_bmmi", option
    )
    check_features(work_directory / "exp/dnn", features)

    other_gmm = tmp_path / "other"
    shutil.copytree(
        work_directory / "exp/tri3", other_gmm, ignore=shutil.ignore_patterns(".senone")
    )
    shutil.copy(other_gmm / "final.mdl", other_gmm / "final.alimdl")
    option = f"--transform-dir={other_gmm / 'decode_dev'}"
    features = make_fmllr_features(tmp_path / "features", data, work_directory / "exp/tri3", option)
    with pytest.raises(SenoneError, match=r"expected fMLLR of .*tri3, got fMLLR of .*other"):
        check_features(work_directory / "exp/dnn", features)


def test_transforms_of_another_feature_space_are_rejected(work_directory, tmp_path, capsys):
    option = f"--transform-dir={work_directory / 'exp/aebn_sat/decode_dev'}"
    paths = tmp_path, work_directory / "data/dev", work_directory / "exp/tri3", tmp_path, tmp_path
    assert "do not fit" in run_failing_command(capsys, "make-fmllr-feats", option, *paths)


def test_gmm_commands_reject_another_mfcc_config(
    work_directory, other_mfcc, kaldi_setup, tmp_path, capsys
):
    output, lang = tmp_path / "out", work_directory / "data/lang"
    for arguments in (
        (
            "decode",
            "--srcdir",
            work_directory / "exp/tri1",
            work_directory / "exp/tri1/graph",
            other_mfcc,
            output,
        ),
        ("align", other_mfcc, lang, kaldi_setup / "exp/tri3", output),
        ("make-fmllr-feats", output, other_mfcc, work_directory / "exp/tri2", output, output),
    ):
        assert "expected mfcc with --use-energy=false, got true" in run_failing_command(
            capsys, *arguments
        )
    with pytest.raises(SenoneError, match="--use-energy"):
        check_features(work_directory / "exp/tri2_ali", other_mfcc)


def test_noisy_features_with_an_equivalent_config_are_accepted(
    work_directory, kaldi_setup, tmp_path
):
    config_lines = ["--use-energy=f", "--dither=0.1", "--high-freq=8000", "--num-ceps=13"]
    noisy = make_mfcc(tmp_path / "noisy", work_directory / "data/dev", config_lines, "--snr=-5")
    option = f"--transform-dir={work_directory / 'exp/tri3/decode_dev'}"
    features = make_fmllr_features(tmp_path / "fmllr", noisy, kaldi_setup / "exp/tri3", option)
    for model_directory in (work_directory / "exp/dnn", kaldi_setup / "exp/dnn"):
        check_features(model_directory, features)
    check_features(
        work_directory / "exp/dnn", copy_without_records(features, tmp_path / "unrecorded")
    )


def test_nnet1_input_is_inferred_from_its_normalisation(kaldi_setup, unadapted_features):
    chain = drop_storage(describe_model_input(kaldi_setup / "exp/dnn"))
    assert chain[-1] == Fmllr(kaldi_setup / "exp/tri3")
    with pytest.raises(SenoneError, match="expected fMLLR"):
        check_features(kaldi_setup / "exp/dnn", unadapted_features)


def test_feature_check_uses_statistics_without_records(
    work_directory, unadapted_features, tmp_path
):
    network = copy_files(work_directory / "exp/dnn", tmp_path / "dnn", NNET1_FILES)
    assert describe_model_input(network) == UNKNOWN
    with pytest.raises(SenoneError, match="standard deviations"):
        check_features(
            network, copy_without_records(work_directory / "data-fbank/dev", tmp_path / "fbank")
        )
    unadapted = copy_without_records(unadapted_features, tmp_path / "unadapted")
    with pytest.raises(SenoneError, match="mean is zero"):
        check_features(work_directory / "exp/dnn", unadapted)

    adapted = DataDir(copy_without_records(work_directory / "data-fmllr/dev", tmp_path / "adapted"))
    check_features(network, adapted.path)
    for utterance in adapted.utterances_with_features[::4]:
        adapted.write_subset([utterance], tmp_path / "single")
        check_features(network, tmp_path / "single")
        check_features(work_directory / "exp/dnn", tmp_path / "single")


def test_description_is_ignored_after_feats_scp_is_replaced(
    work_directory, unadapted_features, tmp_path
):
    shutil.copytree(unadapted_features / "conf", tmp_path / "conf")
    copy_files(work_directory / "data-fmllr/dev", tmp_path, ("utt2spk",))
    write_feature_dir(
        tmp_path, dict(read_indexed_matrices(work_directory / "data-fmllr/dev/feats.scp"))
    )
    check_features(work_directory / "exp/dnn", tmp_path)


@pytest.mark.parametrize("system", ["tri1", "dnn_mmi", "tdnn_crf", "tandem", "aebn", "cnn"])
def test_chain_serialisation_round_trip(work_directory, tmp_path, system):
    chain = describe_model_input(work_directory / "exp" / system)
    assert chain != UNKNOWN
    assert decode_chain(json.loads(json.dumps(encode_chain(chain, tmp_path))), tmp_path) == chain


def test_0_4_0_pointer_files_migrate_to_the_recorded_chain(
    work_directory, unadapted_features, tmp_path
):
    copy_files(unadapted_features, tmp_path, ("utt2spk", "feats.scp"))
    copy_files(unadapted_features / "conf", tmp_path / "conf", ("mfcc.conf",))
    write_lines(tmp_path / "conf/gmm_dir", [work_directory / "exp/tri2"])
    assert describe_model_input(tmp_path) == describe_features(unadapted_features)


def test_invalid_description_is_reported_by_name(tmp_path):
    write_lines(tmp_path / FRONT_END_FILE, ['{"format": 1, "stages": [{"stage": "plp"}]}'])
    with pytest.raises(SenoneError, match=r"front_end\.json is not a valid"):
        describe_model_input(tmp_path)


def test_make_fmllr_feats_rejects_nan(work_directory, tmp_path, capsys):
    matrices = dict(read_indexed_matrices(work_directory / "data/dev/feats.scp"))
    utterance = sorted(matrices)[3]
    matrices[utterance][7, 2] = np.nan
    data = copy_files(work_directory / "data/dev", tmp_path / "data", ("cmvn.scp",))
    write_feature_dir(data, matrices)
    write_table(data / "utt2spk", read_table(work_directory / "data/dev/utt2spk"))
    paths = tmp_path / "out", data, work_directory / "exp/tri2", tmp_path / "log", tmp_path / "out"
    assert f"{utterance} are NaN" in run_failing_command(capsys, "make-fmllr-feats", *paths)
    assert not (tmp_path / "out/feats.scp").exists()


def test_norm_vars_and_delta_order_act_as_in_nnet1(work_directory, tmp_path, capsys):
    data = work_directory / "data/dev"
    network = tmp_path / "dnn"
    write_lines(network / "norm_vars", ["true"])
    write_lines(network / "delta_order", [1])
    write_lines(network / "final.feature_transform", ["<Nnet> <Splice> 26 26 [ 0 ] </Nnet>"])
    write_lines(
        tmp_path / "proto",
        ["<AffineTransform> <InputDim> 26 <OutputDim> 5", "<Softmax> <InputDim> 5 <OutputDim> 5"],
    )
    run_kaldi("nnet-initialize", tmp_path / "proto", network / "final.nnet")
    write_lines(network / "ali_train_pdf.counts", ["[ 1 1 1 1 1 ]"])
    arguments = ("forward", "--precision=fp32", "--output=posterior", network, data)
    call_senone(*arguments, f"ark:{tmp_path / 'scores'}")

    tables = f"--utt2spk=ark:{data}/utt2spk", f"scp:{data}/cmvn.scp", f"scp:{data}/feats.scp"
    features = run_kaldi("apply-cmvn", "--norm-vars=true", *tables, "ark:-")
    features = run_kaldi("add-deltas", "--delta-order=1", "ark:-", "ark:-", stdin=features)
    expected = run_kaldi("nnet-forward", network / "final.nnet", "ark:-", "ark:-", stdin=features)
    scores = parse_archive((tmp_path / "scores").read_bytes())
    for utterance, matrix in parse_archive(expected).items():
        np.testing.assert_allclose(scores[utterance], matrix, atol=1e-4)

    write_lines(network / "online_cmvn_opts", ["--cmn-window=600"])
    assert "online_cmvn_opts" in run_failing_command(capsys, *arguments, "ark:/dev/null")


@pytest.mark.parametrize("kind", ["mfcc", "fbank"])
def test_gmm_without_records_rejects_features_of_another_scale(
    work_directory, kaldi_setup, tmp_path, kind
):
    data = copy_files(work_directory / "data/dev", tmp_path / "dev", ["utt2spk", "spk2utt"])
    options = ["--num-mel-bins=13"] if kind == "fbank" else ["--use-energy=false"]
    audio, features = work_directory / "data/dev/wav.scp", f"ark,scp:{data}/a,{data}/feats.scp"
    run_kaldi(f"compute-{kind}-feats", *options, f"scp:{audio}", features)
    speakers, statistics = f"--spk2utt=ark:{data}/spk2utt", f"ark,scp:{data}/b,{data}/cmvn.scp"
    run_kaldi("compute-cmvn-stats", speakers, f"scp:{data}/feats.scp", statistics)
    with pytest.raises(SenoneError, match=WRONG_KIND) if kind == "fbank" else nullcontext():
        check_features(kaldi_setup / "exp/tri3", data)


def test_subset_of_recomputed_features_is_rejected(work_directory, tmp_path, capsys):
    data = make_mfcc(tmp_path / "dev", work_directory / "data/dev", [])
    call_senone("hold-out", "--cv-percent=25", data, tmp_path / "a", tmp_path / "b")
    write_lines(data / "frame_shift", [0.02])
    make_mfcc(data, data, ["--cepstral-lifter=0"])
    assert (data / "frame_shift").read_text() == "0.01\n"
    message = run_failing_command(capsys, "pretrain-dbn", tmp_path / "b", tmp_path / "dbn")
    assert "run hold-out again" in message
