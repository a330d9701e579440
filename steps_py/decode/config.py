"""Settings of decoding."""

from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option


@dataclass(frozen=True)
class SearchConfig:
    acwt: float | None = define_option(
        None, "acoustic scale (default: the model's, or 0.1)", positive=True
    )
    beam: float = define_option(13, "search beam", positive=True)
    lattice_beam: float = define_option(8, "lattice pruning beam", positive=True)
    min_active: int = define_option(200, "minimum number of active states")
    max_active: int = define_option(7000, "maximum number of active states", least=2)
    max_mem: int = define_option(50_000_000, "memory limit of determinisation, in bytes", least=1)
    check_scales: bool = define_option(
        True, "reject an acoustic or self-loop scale far from the model's"
    )


@dataclass(frozen=True)
class DenominatorConfig(SearchConfig):
    lattice_beam: float = define_option(7, "lattice pruning beam", positive=True)
    max_active: int = define_option(5000, "maximum number of active states", least=2)
    max_mem: int = define_option(20_000_000, "memory limit of determinisation, in bytes", least=1)


@dataclass(frozen=True)
class FirstPassConfig:
    first_beam: float = define_option(10, "beam of a SAT GMM's unadapted pass", positive=True)
    first_max_active: int = define_option(
        2000, "--max-active of a SAT GMM's unadapted pass", least=2
    )


@dataclass(frozen=True)
class DecodeConfig:
    srcdir: Path | None = define_option(
        None, "the model directory (default: the parent of DECODE_DIR)"
    )
    skip_scoring: bool = define_option(False, "write lattices only")
    model: Path | None = define_option(None, "a model file in place of final.mdl")
    num_threads: int = define_option(1, "search threads in each job", least=1)
    stage: int = define_option(0, "if 1 or more, only score the existing lattices")
    scoring_opts: str = define_option("", "options for local/score.sh, or for senone's own scoring")
    local_score: bool = define_option(True, "score with local/score.sh, if it exists")


@dataclass(frozen=True)
class AcousticModelSpec:
    """A model directory, and the command-line overrides that apply to it."""

    directory: Path
    transform_dir: Path | None = None
    """The directory of a GMM's fMLLR transforms."""
    forward_flags: tuple[str, ...] = ()
    """The flags of `senone forward`, for a network."""
    compute_flags: tuple[str, ...] = ()
    is_network: bool = False
    """Forces a network model, if the file names in `directory` do not identify one."""
    model_file: Path | None = None
    threads: int = 1
    trust_model_code: bool = False

    @property
    def model(self) -> Path:
        return self.model_file or self.directory / "final.mdl"
