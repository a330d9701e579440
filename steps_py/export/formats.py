"""Writes a trained network for other runtimes."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from steps_py.core.errors import SenoneError
from steps_py.core.text import write_lines
from steps_py.export.lowering import lower_network
from steps_py.kaldi.execution.pipeline import make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.kaldi.objects import save_text_vector, write_floats
from steps_py.lang.graph import PHONE_SCORES
from steps_py.models.backbones.operations import FEATURES, IVECTOR, Tap
from steps_py.models.layout import EXPORTED_SCALES, MODEL_FORMAT, require_built_in_backbone
from steps_py.models.model import (
    NNET1_FILES,
    Model,
    is_nnet1_compatible,
    load_acoustic_model,
    write_nnet1_model,
)
from steps_py.records.step import Step

_NNET3_COMPONENTS = {
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "relu": "RectifiedLinear",
    "normalise": "Normalize",
    "sum": "NoOp",
}


def export_model(step: Step, kind: str, model_dir: Path) -> None:
    require_built_in_backbone(model_dir, f"export to {kind}")
    model = load_acoustic_model(model_dir)
    step.copy_files(model_dir, "final.mdl", "tree", "phones.txt", PHONE_SCORES)
    step.obsolete_patterns = NNET1_FILES if kind == "nnet1" else ()
    model.pipeline.write_files(step.staging_directory)
    if model.is_lf_mmi:
        scales = {
            "format": MODEL_FORMAT,
            "criterion": model.criterion,
            "decoding": dataclasses.asdict(model.decoding),
        }
        write_lines(step.staging_directory / EXPORTED_SCALES, [json.dumps(scales, indent=1)])
        write_lines(
            step.staging_directory / "frame_subsampling_factor", [model.decoding.frame_subsampling]
        )
    if kind == "onnx":
        from steps_py.export.onnx_graph import write_onnx

        write_onnx(step.staging_directory / "model.onnx", model)
    elif kind == "nnet3":
        _write_nnet3(step, model)
    elif is_nnet1_compatible(model):
        write_nnet1_model(step, model)
    else:
        raise SenoneError(f"nnet1 cannot run the network of {model_dir}; export to nnet3 or onnx")


def _write_nnet3(step: Step, model: Model) -> None:
    """Replace the staged final.mdl by an nnet3 acoustic model of `model`."""
    assert model.counts is not None
    network = model.network
    lines = [f"input-node name=input dim={network.feature_dim}"]
    lines += [f"input-node name=ivector dim={network.ivector_dim}"] * bool(network.ivector_dim)

    def format_descriptor(tap: Tap) -> str:
        if tap.source == IVECTOR:
            return "ReplaceIndex(ivector,t,0)"
        return f"Offset({'input' if tap.source == FEATURES else f'n{tap.source}'},{tap.offset})"

    def add_component(name: str, description: str, source: str) -> None:
        lines.append(f"component name={name} type={description}")
        lines.append(f"component-node name={name} component={name} input={source}")

    operations = lower_network(network, model.decoding.frame_subsampling)
    for index, (kind, taps, out_features, matrix) in enumerate(operations):
        source = f"{'Sum' if kind == 'sum' else 'Append'}({','.join(map(format_descriptor, taps))})"
        if matrix is None:
            add_component(
                f"n{index}", f"{_NNET3_COMPONENTS[kind]}Component dim={out_features}", source
            )
        else:
            with (step.scratch_directory / f"{index}.mat").open("wb") as stream:
                write_floats(stream, matrix.astype(np.float32))
            add_component(f"n{index}", f"AffineComponent matrix={index}.mat", source)
    add_component(
        "softmax", f"LogSoftmaxComponent dim={network.out_features}", f"n{len(operations) - 1}"
    )
    write_lines(
        step.scratch_directory / "config", [*lines, "output-node name=output input=softmax"]
    )
    final_path, counts_path = (
        step.staging_directory / "final.mdl",
        step.scratch_directory / "counts",
    )
    raw_path, am_path = step.scratch_directory / "raw", step.scratch_directory / "am"
    save_text_vector(counts_path, model.counts**model.decoding.prior_scale)
    run_pipelines(
        # nnet3's config lines cannot contain a path with spaces.
        make_command("nnet3-init", "config", "raw").with_working_directory(step.scratch_directory),
        make_command("nnet3-am-init", final_path, raw_path, am_path),
        make_command("nnet3-am-adjust-priors", am_path, counts_path, final_path),
        log=step.log_directory / "nnet3.log",
    )
    # nnet3's scripts always run apply-cmvn.
    write_lines(
        step.staging_directory / "cmvn_opts", [model.pipeline.cmvn_opts or "--norm-means=false"]
    )
