import copy
import shutil
from itertools import count

import numpy as np
import onnxruntime
import pytest
import torch

from steps_py.cli.main import dispatch_command
from steps_py.core.text import read_table, write_lines, write_table
from steps_py.criteria.crf.task import CrfTask
from steps_py.data.datadir import DataDir
from steps_py.frontend.stages import Cmvn
from steps_py.kaldi.objects import load_floats
from steps_py.kaldi.transitions import TransitionModel
from steps_py.lang.graph import PHONE_SCORES, write_phone_scores
from steps_py.models.checksums import update_checksums
from steps_py.models.frames import Frames
from steps_py.models.model import load_model
from steps_py.records.record import Record
from steps_py.train.trainer import Trainer
from tests.support import (
    call_senone,
    compute_best_path_costs,
    decode_scores,
    parse_archive,
    run_failing_command,
    run_kaldi,
    run_senone,
    write_feature_dir,
)

# Each letter is a few straight strokes, as directions in degrees.
STROKES = {"l": [90, 90], "n": [90, 300, 90], "v": [300, 60], "z": [0, 225, 0], "o": [0, 120, 240]}


def write_pen_strokes(path, seed, count):
    """Write synthetic pen movements. A frame is a step in x and y, and the pen's pressure."""
    rng, matrices, texts = np.random.default_rng(seed), {}, {}
    for number in range(count):
        letters = rng.choice(list(STROKES), rng.integers(3, 8))
        steps = []
        for letter in letters:
            steps += [(1, 0, -1)] * rng.integers(5, 9)
            for angle in np.radians(STROKES[letter]) + rng.normal(0, 0.1):
                steps += [(np.cos(angle), np.sin(angle), 1)] * rng.integers(3, 7)
        name = f"{path.name}{number:03}"
        matrices[name], texts[name] = steps + rng.normal(0, 0.3, (len(steps), 3)), " ".join(letters)
    write_feature_dir(path, matrices)
    write_table(path / "text", texts)
    stats = f"ark,scp:{path / 'cmvn.ark'},{path / 'cmvn.scp'}"
    run_kaldi("compute-cmvn-stats", f"scp:{path / 'feats.scp'}", stats)
    return texts


def test_crf_recognises_pen_strokes_from_a_feature_archive(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(tmp_path / "text", write_pen_strokes(tmp_path / "train", 0, 150).values())
    write_pen_strokes(tmp_path / "test", 1, 40)
    write_table(tmp_path / "lexicon.txt", {letter: letter for letter in STROKES})
    call_senone("train-lm", "--order=2", "text", "lm")
    call_senone("prepare-lang", "lexicon.txt", "lm/lm.arpa", "lang")
    gmm = ("--kind=mono", "--gaussians=60", "--iterations=9", "--growing-iterations=6")
    call_senone("train-gmm", *gmm, "--realign-at=1,2,3,4,5,6,7,8", "train", "lang", "mono")
    call_senone("align", "train", "lang", "mono", "ali")
    network = ("--hid-layers=2", "--hid-dim=64", "--minibatch-size=512", "--chunk-frames=32")
    call_senone(
        "train-crf",
        *network,
        "--states=phone",
        "--num-iters=30",
        "--frame-subsampling=2",
        "train",
        "lang",
        "ali",
        "crf",
    )
    call_senone("mkgraph", "lang", "crf", "graph")
    call_senone("decode", "--beam=10", "--lattice-beam=3", "graph", "test", "crf/decode")
    assert float((tmp_path / "crf/decode/scoring_kaldi/best_wer").read_text().split()[1]) < 5


def test_tree_maps_each_phone_pair_to_one_unit(work_directory, tmp_path):
    """Kaldi aligns with our tree, and each pair of phone classes always meets the same unit."""
    crf, lang = work_directory / "exp/dnn_crf", work_directory / "data/lang"
    call_senone("align", work_directory / "data-fmllr/dev", lang, crf, tmp_path)
    model = TransitionModel.from_file(crf / "final.mdl")
    sets = (lang / "phones/sets.int").read_text().splitlines()
    class_of = {int(phone): number for number, line in enumerate(sets) for phone in line.split()}
    text = run_kaldi(
        "copy-int-vector", "ark:-", "ark,t:-", stdin=run_kaldi("gzip", "-dc", tmp_path / "ali.1.gz")
    )
    units = {}
    for line in text.splitlines():
        ids = np.array(line.split()[1:], int)
        assert (model.pdfs[ids] % 2 == (model.steps[ids] == 0)).all()
        entries = ids[model.steps[ids] > 0]
        classes = [0, *(class_of[phone] for phone in model.phones[entries])]
        for before, now, pdf in zip(classes, classes[1:], model.pdfs[entries], strict=False):
            assert units.setdefault((before, now), pdf // 2) == pdf // 2
            assert pdf // 2 == now or pdf // 2 >= len(sets)
    pair_units = [unit for unit in units.values() if unit >= len(sets)]
    assert len(pair_units) == len(set(pair_units)) > 20


def test_mkgraph_adds_learned_phone_scores(work_directory, tmp_path):
    crf = shutil.copytree(
        work_directory / "exp/dnn_crf", tmp_path / "crf", ignore=shutil.ignore_patterns(".*")
    )
    learned = load_floats(crf / PHONE_SCORES)
    assert np.abs(learned).max() > 1e-3
    scores = 20 * learned
    write_phone_scores(crf, scores + learned)
    update_checksums(crf)
    call_senone("mkgraph", work_directory / "data/lang", crf, tmp_path / "graph")
    data = DataDir(work_directory / "data-fmllr/dev")
    data.write_subset(data.utterances_with_features[:12], tmp_path / "data")
    call_senone("forward", crf, tmp_path / "data", f"ark:{tmp_path / 'ark'}")
    before, after = (
        compute_best_path_costs(crf, graph, tmp_path / "ark", 1)
        for graph in (crf / "graph", tmp_path / "graph")
    )
    model, changes = TransitionModel.from_file(crf / "final.mdl"), []
    for path in before.keys() & after.keys():
        ids = np.array(path[2])
        phones = [0, *model.phones[ids[model.steps[ids] > 0]]]
        changes.append(-scores[phones[:-1], phones[1:]].sum())
        assert after[path] - before[path] == pytest.approx(changes[-1], abs=0.01)
    assert len(changes) > 5
    assert np.abs(changes).max() > 0.3


def make_train_command(work_directory, output_directory, *options):
    small = ("--num-iters=1", "--leaves=100", "--minibatch-size=512", "--chunk-frames=32")
    inputs = (
        work_directory / "data-fmllr/train",
        work_directory / "data/lang",
        work_directory / "exp/tri3_ali",
    )
    return "train-crf", *small, *options, *inputs, output_directory


def test_learn_option_freezes_other_parameter_groups(work_directory, tmp_path):
    start = load_model(work_directory / "exp/dnn").network.layers[0].weight
    log_probs = {}
    for group in ("weights", "transitions", "lm"):
        call_senone(
            *make_train_command(
                work_directory,
                tmp_path / group,
                "--dbn",
                work_directory / "exp/dnn",
                "--learn",
                group,
            )
        )
        first = load_model(tmp_path / group).network.layers[0].weight
        assert (first != start).any() == (group == "weights")
        assert load_floats(tmp_path / group / PHONE_SCORES).any() == (group == "lm")
        log_probs[group] = TransitionModel.from_file(
            tmp_path / group / "final.mdl"
        ).log_probs.tolist()
    assert log_probs["weights"] == log_probs["lm"] != log_probs["transitions"]


def test_saved_model_reproduces_training_scores(work_directory, tmp_path, monkeypatch):
    """The network's outputs plus final.mdl's log-probabilities are the CRF's own scores."""
    modules, fit = [], Trainer.fit_task

    def fit_and_keep_module(trainer, task, **options):
        fit(trainer, task, **options)
        modules.append(copy.deepcopy(trainer.module).cpu())

    monkeypatch.setattr(Trainer, "fit_task", fit_and_keep_module)
    call_senone(*make_train_command(work_directory, tmp_path, "--hid-layers=1", "--hid-dim=32"))
    frames = Frames.from_utterances(
        [np.random.default_rng(0).normal(size=(9, 40)).astype("f4")], "cpu"
    )
    hmm = TransitionModel.from_file(tmp_path / "final.mdl")
    with torch.no_grad():
        trained = modules[-1].compute_scores(modules[-1].network.compute_hidden(frames)).numpy()
        outputs = load_model(tmp_path).network(frames).numpy()
    pdfs = hmm.pdfs[1:]
    np.testing.assert_allclose(outputs[:, pdfs] + hmm.log_probs[1:], trained[:, pdfs], atol=1e-4)


def test_resuming_in_the_second_phase_gives_identical_outputs(
    work_directory, tmp_path, monkeypatch
):
    options = ("--tdnn-dilations=1", "--tdnn-dim=16", "--tdnn-bottleneck=8", "--frozen-iters=1")
    options += ("--mixing=0.2", "--time-mask=0.1", "--stretch=0.1", "--threads=1")
    threads, calls, compute_loss = torch.get_num_threads(), count(), CrfTask.compute_loss
    call_senone(*make_train_command(work_directory, tmp_path / "whole", *options))

    def interrupt_eighth_batch(task, batch, is_training):
        if task.crf.network.body.entry.weight.requires_grad and next(calls) == 7:
            raise KeyboardInterrupt
        return compute_loss(task, batch, is_training)

    monkeypatch.setattr(CrfTask, "compute_loss", interrupt_eighth_batch)
    monkeypatch.setattr("steps_py.train.trainer.CHECKPOINT_SECONDS", 0)
    assert (
        dispatch_command(
            list(map(str, make_train_command(work_directory, tmp_path / "broken", *options)))
        )
        == 130
    )
    call_senone(*make_train_command(work_directory, tmp_path / "broken", *options))
    torch.set_num_threads(threads)
    for name in ("model.safetensors", "final.mdl", PHONE_SCORES):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_nnet3_export_decodes_to_the_same_words(work_directory, tmp_path):
    model, data = work_directory / "exp/dnn_crf", work_directory / "data-fmllr/dev"
    call_senone("export", "--format=nnet3", model, tmp_path / "nnet3")
    call_senone("mkgraph", work_directory / "data/lang", tmp_path / "nnet3", tmp_path / "graph")
    call_senone("forward", "--precision=fp32", model, data, f"ark:{tmp_path / 'ark'}")
    expected = run_kaldi(
        *("nnet3-latgen-faster", "--acoustic-scale=1", "--frame-subsampling-factor=3", "--beam=14"),
        *("--lattice-beam=1", tmp_path / "nnet3/final.mdl", tmp_path / "graph/HCLG.fst"),
        *(f"scp:{data / 'feats.scp'}", "ark:-"),
    )
    actual = decode_scores(model, model / "graph", tmp_path / "ark", 1)
    words = [
        run_kaldi("lattice-best-path", "ark:-", "ark,t:-", stdin=lattices)
        for lattices in (actual, expected)
    ]
    assert words[0] == words[1]


def test_top_rbm_lowers_the_initial_loss(work_directory, tmp_path):
    first_losses = []
    for epochs in (0, 3):
        options = ("--dbn", work_directory / "exp/dbn", "--hid-dim=128", "--top-rbm-iters", epochs)
        call_senone(
            *make_train_command(
                work_directory,
                tmp_path / str(epochs),
                *options,
                "--data-cv",
                work_directory / "data-fmllr/train_cv",
            )
        )
        history = Record.load_step(tmp_path / str(epochs), "train-crf").facts["history"]
        first_losses.append(history["train"][0]["held_out"]["loss"])
    assert first_losses[1] < 0.9 * first_losses[0]


def test_labels_shorter_than_the_frame_rate_raise_an_error(work_directory, tmp_path, capsys):
    assert "lower --frame-subsampling" in run_failing_command(
        capsys, *make_train_command(work_directory, tmp_path, "--frame-subsampling=8")
    )


def test_tdnn_transcripts_and_ctm_times_match_decodes(work_directory):
    model, dev = work_directory / "exp/tdnn_crf", work_directory / "data/dev"
    names = next(iter(read_table(dev / "spk2utt").values())).split()
    files = [read_table(dev / "wav.scp")[name] for name in names]
    lines = run_senone("transcribe", model, *files).stdout.decode().splitlines()
    decoded = read_table(model / "decode_dev/hyp.txt")
    same = [
        line.partition(" ")[2] == decoded[name] for line, name in zip(lines, names, strict=True)
    ]
    assert np.mean(same) > 0.7
    ends = [
        max(
            float(row.split()[2])
            for row in run_senone("ctm", dev, model / "graph", decode).stdout.splitlines()
        )
        for decode in (model / "decode_dev", work_directory / "exp/tri3/decode_dev")
    ]
    assert ends[0] == pytest.approx(ends[1], abs=0.2)


def test_averaged_model_outputs_mean_scores_in_torch_and_onnx(work_directory, tmp_path, capsys):
    models = [work_directory / f"exp/tdnn_crf{name}" for name in ("_long", "_short", "")]
    data, scores = DataDir(work_directory / "data-tdnn/dev"), []
    data.write_subset(data.utterances_with_features[:1], tmp_path / "data")
    for model in models:
        call_senone(
            "forward", "--precision=fp32", model, tmp_path / "data", f"ark:{tmp_path / 'ark'}"
        )
        scores += parse_archive((tmp_path / "ark").read_bytes()).values()
    mean = torch.tensor(scores[0] + scores[1]).div(2).log_softmax(1)
    np.testing.assert_allclose(scores[2], mean, atol=1e-4)
    first, second, both = (load_floats(model / PHONE_SCORES) for model in models)
    np.testing.assert_allclose(both, (first + second) / 2, atol=1e-6)

    call_senone("export", "--format=onnx", models[2], tmp_path / "onnx")
    normalise = Cmvn().make_command(tmp_path / "data")
    (features,) = parse_archive(run_kaldi(*normalise.commands[0])).values()
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    np.testing.assert_allclose(session.run(None, {"features": features})[0], mean, atol=1e-3)
    assert "is not a TDNN" in run_failing_command(
        capsys, "average", models[0], work_directory / "exp/dnn", tmp_path / "x"
    )
