"""Combines several TDNNs into one ensemble model, whose logits are the mean of theirs."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from steps_py.core.errors import SenoneError
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.alignments import check_same_tree
from steps_py.kaldi.objects import load_floats
from steps_py.kaldi.transitions import TransitionModel, write_with_log_probs
from steps_py.lang.graph import PHONE_SCORES, write_phone_scores
from steps_py.models.backbones.tdnn import Tdnn, TdnnEnsemble
from steps_py.models.checksums import update_checksums
from steps_py.models.layout import require_built_in_backbone
from steps_py.models.model import Model, load_acoustic_model, save_model
from steps_py.models.network import Layer
from steps_py.records.step import Step


@torch.no_grad()
def average_models(step: Step, directories: Sequence[Path]) -> None:
    """Save the ensemble of the TDNNs in `directories`, with their mean HMM and LM scores."""
    models, tdnns = [], []
    for directory in directories:
        require_built_in_backbone(directory, "averaging")
        models.append(model := load_acoustic_model(directory))
        if not isinstance(model.network.backbone, Tdnn) or len(model.network.layers) > 1:
            raise SenoneError(f"{directory} is not a TDNN with only an output layer on top")
        check_same_tree(directories[0], directory)
        if _describe_inputs(model) != _describe_inputs(models[0]):
            raise SenoneError(
                f"{directory} and {directories[0]} were not trained on the same frames"
            )
        tdnns.append(model.network.backbone)
    output_layers, network = [model.network.layers[0] for model in models], models[0].network
    ensemble = TdnnEnsemble(network.input_layout, [tdnn.to_description() for tdnn in tdnns])
    ensemble.members = torch.nn.ModuleList(tdnns)
    network.set_backbone(ensemble)
    network.stack[0] = mean_layer = Layer(ensemble.out_features, network.out_features, None)
    mean_layer.weight.copy_(torch.cat([layer.weight for layer in output_layers], 1) / len(models))
    mean_layer.bias.copy_(torch.stack([layer.bias for layer in output_layers]).mean(0))
    save_model(step, models[0], directories[0])
    inherit_front_end(step, directories[0])

    hmms = [TransitionModel.from_file(directory / "final.mdl") for directory in directories]
    log_probs, states = np.mean([hmm.log_probs[1:] for hmm in hmms], 0), hmms[0].states[1:]
    totals = np.bincount(states, np.exp(log_probs))
    write_with_log_probs(step.staging_directory / "final.mdl", log_probs - np.log(totals)[states])
    if models[0].is_lf_mmi:
        scores = [load_floats(directory / PHONE_SCORES) for directory in directories]
        write_phone_scores(step.staging_directory, np.mean(scores, 0))
    update_checksums(step.staging_directory)


def _describe_inputs(model: Model) -> tuple[object, ...]:
    network = model.network
    tables = [tensor.tolist() for tensor in (network.offsets, network.shift, network.scale)]
    return model.pipeline, model.decoding, network.input_dims, tables
