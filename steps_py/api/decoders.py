"""Decoders that keep an acoustic model and its graph in memory, in resident Kaldi programs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from steps_py.api.description import SearchSpec
from steps_py.core.errors import SenoneError
from steps_py.decode.acoustic import (
    append_lattice_scaling,
    make_gmm_search_command,
    make_mapped_search_command,
    make_search_flags,
)
from steps_py.decode.adaptation import AdaptationCommands
from steps_py.frontend.moments import read_gmm_dimension
from steps_py.frontend.runner import SpeakerFeatures
from steps_py.frontend.stages import Fmllr
from steps_py.kaldi.archive import read_entries
from steps_py.kaldi.execution.pipeline import Pipeline, make_command
from steps_py.kaldi.execution.process import run_pipelines
from steps_py.kaldi.execution.resident import ResidentFilter
from steps_py.kaldi.objects import Floats, read_floats
from steps_py.lang.langdir import read_phone_list

_STATE_LATTICES = "second_pass.ark"
_FMLLR_MIN_COUNT = 500
"""Kaldi's --fmllr-min-count. With fewer frames, a speaker's transform is the identity."""


class Decoder(ABC):
    """Maps the features of one speaker to an archive of lattices."""

    def __init__(self, search_command: Pipeline, input_dim: int) -> None:
        """`search_command` reads matrices of `input_dim` columns, and writes lattices."""
        self._search, self._input_dim = ResidentFilter(search_command), input_dim

    @abstractmethod
    def write_lattices(self, features: SpeakerFeatures, directory: Path) -> Path:
        """Return the path of the archive, which is in the empty `directory`."""

    def start_processes(self) -> None:
        """Start the search process, to load the model and the graph before the first request."""
        self._search.process_matrix(np.zeros((1, self._input_dim), np.float32))

    def stop_processes(self) -> None:
        self._search.stop_processes()

    def _run_search(
        self, search: ResidentFilter, inputs: Iterable[tuple[str, Floats]], archive: Path
    ) -> Path:
        with archive.open("wb") as stream:
            for utterance, matrix in inputs:
                check_matrix(matrix, self._input_dim)
                if lattice := search.process_matrix(matrix):
                    stream.writelines([f"{utterance} ".encode(), lattice])
        return archive


class NetworkDecoder(Decoder):
    def __init__(
        self,
        directory: Path,
        spec: SearchSpec,
        compute_scores: Callable[[Floats], Floats],
        pdf_count: int,
    ) -> None:
        """`compute_scores` maps features to log-likelihoods of shape (frame_count, pdf_count)."""
        command = make_mapped_search_command(*_get_search_arguments(directory, spec))
        super().__init__(append_lattice_scaling(command, directory), pdf_count)
        self._compute_scores = compute_scores

    def write_lattices(self, features: SpeakerFeatures, directory: Path) -> Path:
        matrices = features.iterate_matrices()
        scores = ((utterance, self._compute_scores(matrix)) for utterance, matrix in matrices)
        return self._run_search(self._search, scores, directory / "lattices.ark")


class GmmDecoder(Decoder):
    def __init__(self, directory: Path, spec: SearchSpec) -> None:
        command = make_gmm_search_command(*_get_search_arguments(directory, spec))
        super().__init__(command, read_gmm_dimension(directory / "final.mdl"))

    def write_lattices(self, features: SpeakerFeatures, directory: Path) -> Path:
        matrices = features.iterate_matrices()
        return self._run_search(self._search, matrices, directory / "lattices.ark")


class SatGmmDecoder(Decoder):
    """A speaker-adapted GMM, as the final model or as the Fmllr stage of a front end."""

    def __init__(self, directory: Path, spec: SearchSpec) -> None:
        model, graph, _ = _get_search_arguments(directory, spec)
        silence_phones = read_phone_list(spec.graph_directory, "silence")
        alignment_model = model.with_name("final.alimdl")
        self._commands = AdaptationCommands(
            model, alignment_model, graph, silence_phones, spec.search, spec.first_pass
        )
        super().__init__(self._commands.make_second_search(), read_gmm_dimension(model))
        self._first_search = ResidentFilter(self._commands.make_first_search())

    def write_lattices(self, features: SpeakerFeatures, directory: Path) -> Path:
        state_lattices, archive = directory / _STATE_LATTICES, directory / "lattices.ark"
        adapted = self.adapt_features(features, directory)
        if not state_lattices.exists():
            self._run_search(self._search, features.iterate_matrices(), state_lattices)
        rescore = self._commands.make_rescorer(state_lattices, adapted.as_rspecifier())
        run_pipelines(rescore.redirect_to(archive))
        return archive

    def adapt_features(self, features: SpeakerFeatures, directory: Path) -> Pipeline:
        """Estimate the speaker's transform, and return the pipeline of the adapted features."""
        if sum(features.frame_counts.values()) < _FMLLR_MIN_COUNT:
            return features.pipeline
        part, unadapted = features.directory, directory / "unadapted.ark"
        first_transforms, transforms = directory / "first.trans", directory / "final.trans"
        adapted, source = directory / "adapted.ark", f"ark,s,cs:{unadapted}"

        run_pipelines(features.pipeline.redirect_to(unadapted))
        read = self._search_archive(self._first_search, unadapted, directory / "first_pass.ark")
        estimate = self._commands.make_first_estimator(part, source)
        adapt = Fmllr.make_command(part, f"ark:{first_transforms}", source)
        run_pipelines((read | estimate).redirect_to(first_transforms), adapt.redirect_to(adapted))

        read = self._search_archive(self._search, adapted, directory / _STATE_LATTICES)
        estimate = self._commands.make_second_estimator(
            part, f"ark,s,cs:{adapted}", first_transforms
        )
        run_pipelines((read | estimate).redirect_to(transforms))
        return Fmllr.make_command(part, f"ark:{transforms}", source)

    def _search_archive(self, search: ResidentFilter, features: Path, lattices: Path) -> Pipeline:
        """Decode the archive `features` into `lattices`, and return a command that reads them."""
        with features.open("rb") as stream:
            self._run_search(search, read_entries(stream, features, read_floats), lattices)
        return make_command("cat", lattices)

    def stop_processes(self) -> None:
        super().stop_processes()
        self._first_search.stop_processes()


def check_matrix(matrix: Floats, expected_dim: int) -> None:
    """Raise SenoneError unless `matrix` is finite and has `expected_dim` columns."""
    if matrix.shape[1] != expected_dim:
        raise SenoneError(
            f"the front end gives {matrix.shape[1]} dimensions, but the model takes "
            f"{expected_dim}; check --feature-config and --gmm"
        )
    if not np.isfinite(matrix).all():
        raise SenoneError("the front end or the network computed values that are NaN or infinite")


def _get_search_arguments(directory: Path, spec: SearchSpec) -> tuple[Path, Path, list[str]]:
    flags = make_search_flags(spec.search, allow_partial=True)
    return directory / "final.mdl", spec.graph_directory / "HCLG.fst", flags
