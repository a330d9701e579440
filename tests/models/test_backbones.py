"""The backbone interface: built-in backbones, and modules from a user's file."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import senone
from steps_py.core.errors import SenoneError
from steps_py.core.text import read_table
from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import read_alignments
from steps_py.kernels.device import DeviceContext
from steps_py.models.backbones.base import InputLayout
from steps_py.models.backbones.registry import BACKBONES, create_backbone
from steps_py.models.backbones.user import UserBackbone
from steps_py.models.config import ForwardConfig
from steps_py.models.frames import Frames
from steps_py.models.layout import DecodingScales
from steps_py.models.model import Model, load_model
from steps_py.models.network import Layer, Network
from steps_py.models.scores import UtteranceScorer
from steps_py.train.chunks import SequenceSampler
from steps_py.train.config import BatchConfig
from tests.support import ROOT, call_senone, run_failing_command

CPU = torch.device("cpu")
TRUST = "--trust-model-code=true"
BUILT_IN_CASES = [*((kind, {}) for kind in BACKBONES), ("tdnn", {"channels": [3, 4, 2], "bins": 9})]
DOCUMENTED_LSTM = re.search(r"```python\n(.*?)```", (ROOT / "docs/backbones.md").read_text(), re.S)[
    1
]
CONVOLUTION = """import torch
from torch import nn

class Net(nn.Module):
    out_features, subsampling, context = 8, 2, 2

    def __init__(self, in_features):
        super().__init__()
        self.convolution = nn.Conv1d(in_features, 8, 5, stride=2, padding=2)

    def forward(self, features, lengths):
        return self.convolution(features.mT).mT, (lengths + 1) // 2
"""
ATTENTION = """import torch
from torch import nn

class Net(nn.Module):
    out_features, subsampling = 16, 2

    def __init__(self, in_features):
        super().__init__()
        self.convolution = nn.Conv1d(in_features, 16, 3, stride=2, padding=1)
        self.norm = nn.BatchNorm1d(16)
        self.attention = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.frozen_scale = nn.Parameter(torch.ones(16), requires_grad=False)
        self.tied_norm = self.norm

    def forward(self, features, lengths):
        assert not self.training or torch.is_grad_enabled()
        values, lengths = self.norm(self.convolution(features.mT)).mT, (lengths + 1) // 2
        is_padding = torch.arange(values.shape[1], device=lengths.device) >= lengths[:, None]
        return self.attention(values * self.frozen_scale, src_key_padding_mask=is_padding), lengths
"""


def make_network(create):
    """Return a random network over 40 features, whose backbone is `create(input_layout)`."""
    torch.manual_seed(0)
    network = Network(40, [-1, 0, 1])
    network.set_backbone(create(network.input_layout))
    network.stack.append(Layer(network.out_features, 5, None).initialise_weights(first=False))
    for parameter in network.parameters():
        if parameter.dim() == 1:  # Zero biases would hide unmasked padding.
            torch.nn.init.normal_(parameter, 0, 0.3)
    return network.eval().requires_grad_(False)


def make_utterances(*lengths):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(length, 40)).astype(np.float32) for length in lengths]


def write_module(directory, source_code):
    (directory / "net.py").write_text(source_code)
    return directory / "net.py"


@pytest.mark.parametrize(("kind", "options"), BUILT_IN_CASES)
def test_scores_do_not_depend_on_the_rest_of_the_batch(kind, options):
    network = make_network(lambda layout: create_backbone(layout, kind, **options))
    utterances = make_utterances(20, 1, 70, 3)
    expected = [network(Frames.from_utterances([matrix], CPU)) for matrix in utterances]
    batched = network(Frames.from_utterances(utterances, CPU).pad_frames())
    torch.testing.assert_close(batched[:94], torch.cat(expected), atol=1e-4, rtol=0)

    features, lengths = torch.randn(3, 30, 120), torch.tensor([12, 30, 1])
    outputs, output_lengths = network.backbone(features, lengths)
    for index, length in enumerate(lengths):
        single, (output_length,) = network.backbone(features[None, index, :length], length[None])
        assert output_lengths[index] == output_length
        torch.testing.assert_close(outputs[index, :output_length], single[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("keeps_whole_utterances", [False, True])
def test_training_sequences_stay_within_one_utterance_and_chunk(keeps_whole_utterances):
    lengths, rng = [50, 7, 130, 31, 64], np.random.default_rng(0)
    buffer = Frames.from_utterances(make_utterances(*lengths), CPU)
    config = BatchConfig(minibatch_size=32, chunk_frames=16)
    sampler = SequenceSampler(config, 3, 0.1, rng, keeps_whole_utterances)
    sequences = [
        spans
        for _, frames in sampler.iterate_batches(buffer)
        for spans in frames.spans.split(frames.get_sequence_lengths().tolist())
    ]
    for spans in sequences:
        assert len(spans[:, 1].unique()) == 1
        assert (spans[:, 0].diff() <= 4).all()
    assert sum(map(len, sequences)) >= 64
    if keeps_whole_utterances:
        assert len(sequences) == len(lengths)
    else:
        assert max(map(len, sequences)) == 16


@pytest.mark.parametrize("stride", [1, 2, 4])
def test_scoring_in_chunks_and_threads_equals_one_pass(tmp_path, stride):
    path = write_module(tmp_path, CONVOLUTION)
    network = make_network(lambda layout: UserBackbone(layout, path, "Net"))
    (features,) = make_utterances(1100 * stride + 1)
    frames = Frames.from_utterances([features], CPU).subsample_frames(stride)
    expected = network(frames).log_softmax(1).numpy()
    model = Model(network, None, decoding=DecodingScales(frame_subsampling=stride))
    scorer = UtteranceScorer(
        model, DeviceContext(CPU, torch.float32), ForwardConfig("log-posterior")
    )
    with ThreadPoolExecutor(2) as pool:
        for scores in pool.map(scorer.compute_scores, [features] * 4):
            assert scores.shape == expected.shape
            # Decoding repeats an utterance's edge frames, where one pass pads with zeros.
            np.testing.assert_allclose(scores[4:-4], expected[4:-4], atol=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class Net", "class Other", "defines no torch.nn.Module subclass Net"),
        ("import torch", "import torch(", "importing the file raised SyntaxError"),
        ("out_features,", "width,", "out_features must be an integer of at least 1, got None"),
        ("features.mT", "features", r"net\.py, line 12: forward on features of shape"),
        (").mT,", "),", r"outputs of shape \(batch=2, time, out_features=8\)"),
        (", (lengths + 1) // 2", "", r"two tensors \(outputs, lengths\), got \(Tensor\)"),
        ("8, 2, 2", "8, 1, 2", "since subsampling is 1"),
        ("8, 2, 2", "8, 2, 1", "context is 1, but an output depends on an input 2 frames away"),
    ],
)
def test_invalid_module_is_refused_with_the_cause(tmp_path, old, new, message):
    path = write_module(tmp_path, CONVOLUTION.replace(old, new))
    with pytest.raises(SenoneError, match=message):
        UserBackbone(InputLayout(1, 4), path, "Net").validate_module()


def test_module_that_ignores_lengths_gets_a_warning(tmp_path, capsys):
    unmasked = ATTENTION.replace(", src_key_padding_mask=is_padding", "")
    for source_code in (ATTENTION, unmasked):
        path = write_module(tmp_path, source_code)
        UserBackbone(InputLayout(1, 4), path, "Net").validate_module()
        assert ("depend on its padding" in capsys.readouterr().err) == (source_code is unmasked)


@pytest.fixture(scope="module")
def subset_dir(work_directory, tmp_path_factory):
    """Return a data directory of a few training utterances."""
    source, directory = (
        DataDir(work_directory / "data-fmllr/train"),
        tmp_path_factory.mktemp("subset"),
    )
    source.write_subset(source.utterances_with_features[:6], directory)
    return directory


def test_documented_lstm_trains_by_lf_mmi_and_decodes(work_directory, subset_dir, tmp_path, capsys):
    path, model_dir, lang = (
        write_module(tmp_path, DOCUMENTED_LSTM),
        tmp_path / "m",
        work_directory / "data/lang",
    )
    options = "--states=phone", "--splice=1", "--num-iters=8", "--minibatch-size=256"
    paths = subset_dir, lang, work_directory / "exp/tri3_ali", model_dir
    call_senone("train-crf", f"--backbone={path}:Blstm", *options, *paths)
    path.unlink()
    call_senone("mkgraph", lang, model_dir, model_dir / "graph")
    decode = "decode", "--nj=1", "--beam=10", model_dir / "graph", subset_dir, model_dir / "decode"
    assert "--trust-model-code true" in run_failing_command(capsys, *decode)
    call_senone(*decode, TRUST)
    assert float((model_dir / "decode/scoring_kaldi/best_wer").read_text().split()[1]) < 30
    capsys.readouterr()
    call_senone(*decode)
    assert "decode is up to date" in capsys.readouterr().err


@pytest.fixture(scope="module")
def train_attention(work_directory, subset_dir):
    """Return a function that trains the module in `path` by cross-entropy."""

    def run_training(path, model_dir):
        options = "--hid-layers=0", "--optimiser=adamw", "--step-size=0.01", "--max-iters=2"
        data = (
            subset_dir,
            subset_dir,
            work_directory / "data/lang",
            work_directory / "exp/tri3_ali",
            work_directory / "exp/tri3_ali",
        )
        call_senone(
            "train", f"--backbone={path}:Net", "--time-mask=0.05", *options, *data, model_dir
        )

    return run_training


@pytest.fixture(scope="module")
def attention_model(train_attention, tmp_path_factory):
    """Return a model whose code, when run, appends to `imports` beside the model directory."""
    directory = tmp_path_factory.mktemp("attention")
    marker = f"with open({str(directory / 'imports')!r}, 'a') as file:\n    file.write('x')\n"
    train_attention(write_module(directory, ATTENTION + marker), directory / "model")
    return directory / "model"


def test_training_updates_batch_norm_but_not_frozen_parameters(attention_model):
    network = load_model(attention_model, trust_model_code=True).network
    assert not any(module.training for module in network.modules())
    assert network.backbone.module.norm.num_batches_tracked > 1
    assert (network.backbone.module.frozen_scale == 1).all()


def test_user_backbone_aligns_and_trains_by_mmi(
    work_directory, subset_dir, attention_model, tmp_path
):
    lang, ali_dir, model_dir = (
        work_directory / "data/lang",
        work_directory / "exp/dnn_ali",
        tmp_path / "mmi",
    )
    backbone = f"--backbone={attention_model.with_name('net.py')}:Net"
    sources = attention_model, ali_dir, work_directory / "exp/dnn_denlats"
    call_senone("train-mmi", backbone, "--num-iters=1", subset_dir, lang, *sources, model_dir)
    before, after = (
        load_model(directory, trust_model_code=True).network.backbone.module.convolution.weight
        for directory in (attention_model, model_dir)
    )
    assert not torch.equal(before, after)
    options = TRUST, "--nj=1", "--beam=1000", "--retry-beam=2000"
    call_senone("align", *options, subset_dir, lang, model_dir, tmp_path / "ali")
    assert dict(read_alignments(tmp_path / "ali")).keys() == read_table(subset_dir / "text").keys()


def test_untrusted_model_code_never_runs(
    work_directory, subset_dir, attention_model, tmp_path, capsys
):
    model, lang, ali_dir = (
        attention_model,
        work_directory / "data/lang",
        work_directory / "exp/dnn_ali",
    )
    imports = model.with_name("imports").read_text()
    output = tmp_path / "output"
    for command in (
        ("forward", model, subset_dir, "ark:/dev/null"),
        ("align", subset_dir, lang, model, output),
        ("make-denlats", subset_dir, lang, model, output),
        ("make-bn-feats", output, subset_dir, model, output / "log", output / "data"),
        ("train", f"--nnet-init={model}", subset_dir, subset_dir, lang, ali_dir, ali_dir, output),
        ("train-crf", f"--dbn={model}", subset_dir, lang, ali_dir, output),
        ("train-mpe", subset_dir, lang, model, ali_dir, work_directory / "exp/dnn_denlats", output),
        ("train-aebn", subset_dir, model, output),
    ):
        assert "--trust-model-code true" in run_failing_command(capsys, *command), command
    for command in ("export", "quantise", "average"):
        message = run_failing_command(capsys, command, model, tmp_path / command)
        assert "does not support a user's backbone" in message
    assert model.with_name("imports").read_text() == imports


def test_modified_model_code_is_refused(attention_model, tmp_path):
    shutil.copytree(attention_model, tmp_path / "model")
    (tmp_path / "model/backbone.py").write_text(ATTENTION)
    with pytest.raises(SenoneError, match=r"backbone\.py is corrupt or was replaced"):
        load_model(tmp_path / "model", trust_model_code=True)


def test_editing_the_file_reruns_the_step_but_moving_it_does_not(train_attention, tmp_path, capsys):
    path, model_dir = write_module(tmp_path, CONVOLUTION), tmp_path / "model"
    train_attention(path, model_dir)
    path = path.rename(tmp_path / "moved.py")
    train_attention(path, model_dir)
    assert "train is up to date" in capsys.readouterr().err
    path.write_text(CONVOLUTION.replace("8", "6"))
    train_attention(path, model_dir)
    assert load_model(model_dir, trust_model_code=True).network.backbone.out_features == 6


def test_bundle_runs_its_backbone_only_when_trusted(
    work_directory, attention_model, tmp_path, capsys
):
    imports_path = attention_model.with_name("imports")
    imports = imports_path.read_text()
    audio_path = next(iter(read_table(work_directory / "data/train/wav.scp").values()))
    call_senone("export", "--format=bundle", attention_model, tmp_path)
    message = run_failing_command(capsys, "transcribe", tmp_path, audio_path)
    assert "--trust-model-code true" in message
    with pytest.raises(senone.ModelError, match="trust_model_code=True"):
        senone.load_model(tmp_path)
    assert imports_path.read_text() == imports

    call_senone("transcribe", TRUST, attention_model, audio_path)
    with senone.load_model(tmp_path, trust_model_code=True) as recognizer:
        words = recognizer.transcribe_file(audio_path).text.split()
    assert words == capsys.readouterr().out.split()[1:]
    assert imports_path.read_text() == imports + "xx"


def test_unpadded_strided_convolution_accepts_sequences_of_one_frame(tmp_path):
    (tmp_path / "net.py").write_text("""
from torch import nn
class Net(nn.Conv1d):
    subsampling, context, out_features = 2, 2, 4
    def __init__(self, in_features):
        super().__init__(in_features, 4, 2, stride=2)
    def forward(self, features, lengths):
        return super().forward(features.mT).mT, lengths // 2
""")
    backbone = UserBackbone(InputLayout(1, 3), tmp_path / "net.py", "Net")
    features = torch.randn(2, 8, 3)
    outputs, lengths = backbone(features, torch.tensor([1, 8]))
    assert lengths.tolist() == [1, 4]
    expected, _ = backbone.module(features[:1, [0, 0]], lengths)
    torch.testing.assert_close(outputs[:1, :1], expected)
    torch.testing.assert_close(backbone(features[:1, :1], lengths[:1])[0][:, :1], expected)
