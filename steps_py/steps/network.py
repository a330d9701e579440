"""Steps that convert or run a trained network."""

from pathlib import Path

from steps_py.core.config import format_flags
from steps_py.core.errors import SenoneError
from steps_py.core.progress import track_progress
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.execution.jobs import Jobs
from steps_py.kaldi.execution.pipeline import make_senone_command
from steps_py.models.layout import check_code_is_trusted, require_built_in_backbone
from steps_py.records.fingerprint import list_input_files
from steps_py.records.step import Step, StepSpec, StepStatus, run_step
from steps_py.steps.settings import BottleneckFeatureSettings, ForwardSettings


def make_bottleneck_features(
    new_data: Path,
    data: Path,
    model_dir: Path,
    log_dir: Path,
    feat_dir: Path,
    settings: BottleneckFeatureSettings = BottleneckFeatureSettings(),
) -> StepStatus:
    """Store a hidden layer's outputs, with CMVN statistics, as a new data directory."""
    inputs = [data, model_dir, *settings.ivectors.files]

    def write_outputs(step: Step) -> None:
        from steps_py.data.feature_store import derive_features
        from steps_py.data.front_end import extend_front_end
        from steps_py.frontend.check import check_features
        from steps_py.frontend.model_stages import read_bottleneck_stages

        step.log_directory, flags = (
            log_dir,
            format_flags(settings.config, settings.ivectors, settings.code, settings.compute),
        )
        source = DataDir(data, "feats.scp")
        check_code_is_trusted(model_dir, settings.code.trust_model_code)
        check_features(model_dir, data)
        derive_features(
            Jobs(step, settings.jobs),
            source,
            lambda part: make_senone_command("hidden-archive", *flags, "--", model_dir, part),
            feat_dir,
            "bnfea",
        )
        stages = read_bottleneck_stages(model_dir, settings.config.remove_last_components)
        extend_front_end(step, data, stages)

    return run_step(
        StepSpec("make-bn-feats", new_data, inputs, [settings.config, settings.ivectors]),
        write_outputs,
    )


def average_networks(model_dirs: list[Path], new_model_dir: Path) -> StepStatus:
    """Combine TDNNs trained on the same data into one model, which averages their scores."""

    def write_outputs(step: Step) -> None:
        from steps_py.methods.average import average_models

        average_models(step, model_dirs)

    return run_step(StepSpec("average", new_model_dir, model_dirs), write_outputs)


def quantise_network(model_dir: Path, new_model_dir: Path) -> StepStatus:
    """Copy a network with 8-bit weights, which are also multiplied in 8 bits."""

    def write_outputs(step: Step) -> None:
        from steps_py.models.model import load_acoustic_model, save_model

        require_built_in_backbone(model_dir, "quantisation")
        model = load_acoustic_model(model_dir)
        if model.network.backbone:
            raise SenoneError(f"{model_dir} is a TDNN or a CNN; only plain layers can be quantised")
        model.int8 = True
        save_model(step, model, model_dir)
        inherit_front_end(step, model_dir)

    return run_step(StepSpec("quantise", new_model_dir, [model_dir]), write_outputs)


def write_network_scores(
    model_dir: Path, data: Path, wspecifier: str, settings: ForwardSettings = ForwardSettings()
) -> None:
    """Write a network's scores to any Kaldi wspecifier, such as ark:- or ark,scp:a.ark,a.scp."""
    from steps_py.kaldi.archive import open_matrix_writer

    source = DataDir(data, "feats.scp")
    input_files = list_input_files(
        [model_dir, data, *vars(settings.files).values(), *settings.ivectors.files]
    )
    with open_matrix_writer(wspecifier, input_files) as write:
        from steps_py.kernels.device import configure_process
        from steps_py.models.inputs import IvectorTable
        from steps_py.models.model import load_acoustic_model
        from steps_py.models.scores import score_utterances

        model = load_acoustic_model(
            model_dir,
            settings.files,
            detector=True,
            trust_model_code=settings.code.trust_model_code,
        )
        features = model.pipeline.read_inputs(
            source, IvectorTable(settings.ivectors.ivector), model.network.input_dims
        )
        scores = score_utterances(
            model, settings.config, configure_process(settings.compute), features
        )
        for utterance, matrix in track_progress(
            scores, "forward", len(source.utterances_with_features), "utterances"
        ):
            write(utterance, matrix)
