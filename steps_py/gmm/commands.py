"""Kaldi commands that GMM training, alignment and decoding share."""

import re
import shlex
from pathlib import Path

from steps_py.gmm.config import AlignConfig
from steps_py.kaldi.execution.pipeline import (
    Pipeline,
    ProcessSubstitution,
    format_kaldi_flags,
    make_command,
)
from steps_py.kaldi.execution.process import capture_output, run_pipelines
from steps_py.lang.langdir import LangDir, read_phone_list


def read_gmm_info(model: Path) -> dict[str, int]:
    report = capture_output(make_command("gmm-info", model)).decode()
    return {name: int(value) for name, value in re.findall(r"(\S+) (\d+)$", report, re.MULTILINE)}


def count_parameters(model: Path) -> int:
    """Count a weight, a mean and a diagonal variance for each Gaussian of `model`."""
    info = read_gmm_info(model)
    return info["gaussians"] * (2 * info["dimension"] + 1)


def make_aligner_flags(config: AlignConfig) -> list[str]:
    return [
        *shlex.split(config.scale_opts),
        *format_kaldi_flags(beam=config.beam, retry_beam=config.retry_beam),
    ]


def boost_silence(config: AlignConfig, lang: LangDir, model: Path, scratch_dir: Path) -> Path:
    """Return the path of `model` with its silence likelihoods scaled by `config.boost_silence`."""
    if config.boost_silence == 1:
        return model
    boosted_model = scratch_dir / f"boosted_{model.name}"
    silence = read_phone_list(lang.path, "optional_silence")
    run_pipelines(
        make_command("gmm-boost-silence", silence, model, boosted_model, boost=config.boost_silence)
    )
    return boosted_model


def align_utterances(
    config: AlignConfig,
    model: Path,
    graphs: str | ProcessSubstitution,
    features: str | ProcessSubstitution,
) -> Pipeline:
    return make_command(
        "gmm-align-compiled", *make_aligner_flags(config), model, graphs, features, "ark:-"
    )


def make_alignment_posteriors(alignments: Path) -> Pipeline:
    return make_command("ali-to-post", f"ark:{alignments}", "ark:-")


def weight_silence(weight: float, silence: str, model: Path) -> Pipeline:
    """Return a filter that scales the posteriors of the `silence` phones by `weight`."""
    return make_command("weight-silence-post", weight, silence, model, "ark:-", "ark:-")


def estimate_fmllr(
    job_dir: Path, model: Path, features: str | ProcessSubstitution, alignment_model: Path | None
) -> Pipeline:
    """Return a filter from posteriors to one fMLLR transform per speaker.

    `alignment_model` is the speaker-independent model (final.alimdl) if `features` are unadapted,
    and None otherwise.
    """
    speakers = f"ark:{job_dir / 'spk2utt'}"
    if alignment_model is None:
        return make_command(
            "gmm-est-fmllr", model, features, "ark,s,cs:-", "ark:-", spk2utt=speakers
        )
    gaussian_posteriors = make_command(
        "gmm-post-to-gpost", alignment_model, features, "ark,s,cs:-", "ark:-"
    )
    return gaussian_posteriors | make_command(
        "gmm-est-fmllr-gpost", model, features, "ark,s,cs:-", "ark:-", spk2utt=speakers
    )


def compose_with_transforms(previous_transforms: Path) -> Pipeline:
    """Return a filter that composes its input transforms with `previous_transforms`."""
    return make_command(
        "compose-transforms", "ark:-", f"ark:{previous_transforms}", "ark:-", b_is_affine=True
    )
