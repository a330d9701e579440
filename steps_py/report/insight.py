"""Plots the first-layer filters and the phone posteriors of a network from `senone train`."""

from pathlib import Path

import numpy as np

from steps_py.data.datadir import DataDir
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.transitions import TransitionModel
from steps_py.kernels.config import ComputeConfig
from steps_py.kernels.device import DeviceContext
from steps_py.lang.langdir import read_symbols
from steps_py.lang.phones import get_base_phone
from steps_py.models.config import ForwardConfig
from steps_py.models.inputs import IvectorTable
from steps_py.models.layout import require_built_in_backbone
from steps_py.models.model import load_model
from steps_py.models.scores import score_utterances
from steps_py.records.record import Record
from steps_py.report import figures

_MAX_UNITS, _MAX_FRAMES = 24, 300


def plot_first_layer_filters(model_dir: Path) -> bytes:
    """Plot the first-layer units whose weights have the largest norms."""
    require_built_in_backbone(model_dir, "plotting")
    weights = load_model(model_dir).network.get_input_filters().detach()
    unit_indices = weights.norm(dim=(1, 2)).argsort(descending=True)[:_MAX_UNITS]
    return figures.plot_filters(weights[unit_indices].numpy())


def plot_validation_posteriorgram(model_dir: Path, record: Record) -> bytes | None:
    """Plot the start of the first validation utterance, with posteriors summed by phone."""
    _, data_dir, phones_txt, _, ali_dir, *_ = record.get_input_paths(model_dir)
    if not all(
        path.exists() for path in (data_dir / "feats.scp", phones_txt, ali_dir / "ali.1.gz")
    ):
        return None
    model, data = load_model(model_dir), DataDir(data_dir)
    if model.network.ivector_dim:
        return None
    utterance, transition_ids = next(
        entry for entry in read_alignments(ali_dir) if entry[0] in data.utterances_with_features
    )
    inputs = model.pipeline.read_inputs(data, IvectorTable(), model.network.input_dims)
    single_input = [next(entry for entry in inputs if entry[0] == utterance)]
    compute = DeviceContext.from_config(ComputeConfig("cpu"))
    ((_, posteriors),) = score_utterances(model, ForwardConfig("posterior"), compute, single_input)

    symbols = {
        phone_id: get_base_phone(symbol) for symbol, phone_id in read_symbols(phones_txt).items()
    }
    transition_model = TransitionModel.from_file(ali_dir / "final.mdl")
    phones, phone_indices = np.unique(
        [symbols[phone] for phone in transition_model.phones[1:]], return_inverse=True
    )
    membership = np.zeros((transition_model.num_pdfs, len(phones)), np.float32)
    membership[transition_model.pdfs[1:], phone_indices] = 1
    frame_count = min(_MAX_FRAMES, len(transition_ids), len(posteriors))
    phone_posteriors = posteriors[:frame_count] @ (membership / membership.sum(1, keepdims=True))
    return figures.plot_posteriorgram(
        phone_posteriors, phone_indices[transition_ids[:frame_count] - 1], phones.tolist()
    )
