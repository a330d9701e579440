"""The stages that a model applies to stored features, according to its directory's files."""

import hashlib
from pathlib import Path

from steps_py.core.errors import SenoneError
from steps_py.core.text import read_options, read_text, split_options
from steps_py.frontend.moments import read_gmm_dimension
from steps_py.frontend.stages import (
    Bottleneck,
    Chain,
    Cmvn,
    Deltas,
    Fmllr,
    Splice,
    Transform,
    iterate_stages,
)
from steps_py.kaldi.objects import load_floats

_DEFINING_FILES = {
    Transform: ("final.mat",),
    # Discriminative training changes final.mdl, but keeps final.alimdl and the feature space.
    Fmllr: ("final.alimdl", "final.mdl"),
    Bottleneck: ("final.nnet", "model.safetensors"),
}


def compute_stage_digest(
    stage_type: type[Transform | Fmllr | Bottleneck], directory: Path
) -> str | None:
    """Return the SHA-256 of the file of `directory` that defines the stage, or None if absent."""
    for name in _DEFINING_FILES[stage_type]:
        if (directory / name).is_file():
            with (directory / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def check_stage_files(chain: Chain) -> None:
    """Raise SenoneError if a file that defines a stage of `chain` is missing or has changed."""
    for stage in iterate_stages(chain):
        if isinstance(stage, Transform | Fmllr | Bottleneck):
            digest = compute_stage_digest(type(stage), stage.directory)
            if digest is None:
                names = " or ".join(_DEFINING_FILES[type(stage)])
                raise SenoneError(f"the front end needs the {stage}, which has no {names}")
            if stage.sha256 not in (None, digest):
                raise SenoneError(f"the {stage} has changed since the model was trained")


def is_speaker_adapted(gmm_directory: Path) -> bool:
    return (gmm_directory / "final.alimdl").exists()


def read_splicing_stages(gmm_directory: Path) -> Chain:
    """Return the stages whose output is the input of LDA."""
    cmvn_options, splice_options = (
        tuple(read_options(gmm_directory / name)) for name in ("cmvn_opts", "splice_opts")
    )
    return Cmvn(cmvn_options), Splice(splice_options)


def read_gmm_stages(gmm_directory: Path) -> Chain:
    """Return a GMM's speaker-independent stages: CMVN, then LDA+MLLT or deltas."""
    cmvn, splice = read_splicing_stages(gmm_directory)
    if digest := compute_stage_digest(Transform, gmm_directory):
        return cmvn, splice, Transform(gmm_directory, digest)
    return cmvn, Deltas(tuple(read_options(gmm_directory / "delta_opts")))


def make_fmllr_stage(gmm_directory: Path) -> Fmllr:
    return Fmllr(gmm_directory, compute_stage_digest(Fmllr, gmm_directory))


def compute_gmm_input_dimension(gmm_directory: Path) -> int:
    """Return the dimension of the stored features that the GMM takes."""
    stages = read_gmm_stages(gmm_directory)
    options = stages[1].get_identity()
    try:
        if isinstance(stages[-1], Transform):
            frame_count = 1 + int(options["--left-context"]) + int(options["--right-context"])
            # Rounding down discards the offset column of an affine transform.
            return int(load_floats(gmm_directory / "final.mat").shape[-1]) // frame_count
        block_count = 1 + int(options["--delta-order"])
        return read_gmm_dimension(gmm_directory / "final.mdl") // block_count
    except (ValueError, ZeroDivisionError):
        raise SenoneError(f"{gmm_directory}: invalid options for {stages[1]}: {options}") from None


def read_network_options(directory: Path) -> tuple[str | None, str | None]:
    """Return the options of apply-cmvn and add-deltas, as steps/nnet/decode.sh reads them."""

    def read_optional_file(name: str) -> str | None:
        return read_text(directory / name) if (directory / name).exists() else None

    if read_optional_file("online_cmvn_opts"):
        raise SenoneError(
            f"{directory / 'online_cmvn_opts'} requires apply-cmvn-online, "
            "which senone does not support"
        )
    if read_optional_file("ivector_append_tool") not in (None, "append-vector-to-feats"):
        raise SenoneError(
            f"{directory / 'ivector_append_tool'}: senone supports only append-vector-to-feats"
        )
    cmvn_options, delta_options = map(read_optional_file, ("cmvn_opts", "delta_opts"))
    # Older directories have norm_vars and delta_order, which the newer files override.
    if cmvn_options is None and (norm_vars := read_optional_file("norm_vars")) is not None:
        cmvn_options = f"--norm-means=true --norm-vars={norm_vars}"
    if delta_options is None and (order := read_optional_file("delta_order")) is not None:
        delta_options = f"--delta-order={order}"
    return cmvn_options or None, delta_options or None


def make_network_stages(cmvn_options: str | None, delta_options: str | None) -> Chain:
    """Return a network's stages. As in nnet1, a stage without options is skipped."""
    stages: Chain = ()
    if cmvn_options:
        stages += (Cmvn(tuple(split_options(cmvn_options, "--cmvn-opts"))),)
    if delta_options:
        stages += (Deltas(tuple(split_options(delta_options, "--delta-opts"))),)
    return stages


def read_network_stages(directory: Path) -> Chain:
    return make_network_stages(*read_network_options(directory))


def read_bottleneck_stages(network_directory: Path, removed_components: int) -> Chain:
    digest = compute_stage_digest(Bottleneck, network_directory)
    bottleneck = Bottleneck(network_directory, digest, removed_components)
    return *read_network_stages(network_directory), bottleneck
