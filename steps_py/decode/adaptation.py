"""Decoding with a SAT GMM, which first estimates each new speaker's fMLLR transform."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.text import read_table, write_lines
from steps_py.decode.acoustic import GmmAcousticModel, make_gmm_search_command, make_search_flags
from steps_py.decode.config import FirstPassConfig, SearchConfig
from steps_py.gmm import commands
from steps_py.gmm.features import GmmFeatures
from steps_py.kaldi.execution.jobs import Jobs, LogProgressMarker
from steps_py.kaldi.execution.pipeline import (
    Pipeline,
    ProcessSubstitution,
    make_cat_command,
    make_command,
)

_SILENCE_WEIGHT = 0.01
_POSTERIOR_BEAM = 4.0


@dataclass(frozen=True)
class AdaptationCommands:
    """The Kaldi commands of each pass. Each `features` parameter is an rspecifier."""

    model: Path
    alignment_model: Path
    """The speaker-independent model, final.alimdl."""
    graph: Path
    silence_phones: str
    search: SearchConfig
    first_pass: FirstPassConfig
    thread_count: int = 1

    def make_first_search(self) -> Pipeline:
        """Return a filter from unadapted features to lattices."""
        beam, max_active = self.first_pass.first_beam, self.first_pass.first_max_active
        flags = make_search_flags(self.search, allow_partial=True, beam=beam, max_active=max_active)
        return make_gmm_search_command(self.alignment_model, self.graph, flags, self.thread_count)

    def make_first_estimator(self, job_dir: Path, features: str | ProcessSubstitution) -> Pipeline:
        """Return a filter from the first lattices to the initial transforms of `job_dir`."""
        estimate = commands.estimate_fmllr(job_dir, self.model, features, self.alignment_model)
        return self._make_posterior_filter() | estimate

    def make_second_search(self) -> Pipeline:
        """Return a filter from adapted features to state-level lattices."""
        # Not determinised, so that rescoring can still choose among alignments.
        flags = make_search_flags(self.search, allow_partial=True, determinize_lattice=False)
        return make_gmm_search_command(self.model, self.graph, flags, self.thread_count)

    def make_second_estimator(
        self, job_dir: Path, features: str | ProcessSubstitution, initial_transforms: Path
    ) -> Pipeline:
        """Return a filter from the state-level lattices to the final transforms of `job_dir`."""
        return (
            self._make_determiniser(_POSTERIOR_BEAM)
            | self._make_posterior_filter()
            | commands.estimate_fmllr(job_dir, self.model, features, None)
            | commands.compose_with_transforms(initial_transforms)
        )

    def make_rescorer(self, lattices: Path, features: str | ProcessSubstitution) -> Pipeline:
        """Return a pipeline that writes the final lattices, given the state-level `lattices`."""
        rescore = make_command(
            "gmm-rescore-lattice", self.model, f"ark:{lattices}", features, "ark:-"
        )
        return rescore | self._make_determiniser(self.search.lattice_beam)

    def _make_posterior_filter(self) -> Pipeline:
        convert = make_command("lattice-to-post", "ark:-", "ark:-", acoustic_scale=self.search.acwt)
        return convert | commands.weight_silence(_SILENCE_WEIGHT, self.silence_phones, self.model)

    def _make_determiniser(self, beam: float) -> Pipeline:
        options = {"acoustic_scale": self.search.acwt, "beam": beam}
        return make_command("lattice-determinize-pruned", "ark:-", "ark:-", **options)


def decode_with_adaptation(
    jobs: Jobs,
    gmm: GmmAcousticModel,
    job_dirs: list[Path],
    graph: Path,
    silence: str,
    search: SearchConfig,
    first_pass: FirstPassConfig,
) -> Callable[[Path], Pipeline]:
    """Run two decoding passes over `job_dirs`, and write the fMLLR transforms to trans.JOB.

    Return a function from a job directory to the pipeline that outputs its final lattices.
    """
    step, model_dir = jobs.step, gmm.features.model_dir
    marker = LogProgressMarker.create_for_decoding(
        sum(len(read_table(job_dir / "utt2spk")) for job_dir in job_dirs)
    )
    passes = AdaptationCommands(
        gmm.model, model_dir / "final.alimdl", graph, silence, search, first_pass, gmm.threads
    )
    initial_features = GmmFeatures(model_dir, step.scratch_directory)
    final_features = GmmFeatures(model_dir, step.staging_directory)
    first_jobs, second_jobs, fmllr_jobs = [], [], []
    for directory in (step.scratch_directory, step.staging_directory):
        write_lines(directory / "num_jobs", [len(job_dirs)])

    for job, job_dir in enumerate(job_dirs, 1):
        features = gmm.features(job_dir)
        estimate = passes.make_first_estimator(job_dir, features.as_rspecifier())
        pipeline = features | passes.make_first_search() | estimate
        first_jobs.append(pipeline.redirect_to(step.scratch_directory / f"trans.{job}"))
    jobs.run_jobs("first_pass", first_jobs, marker)

    for job, job_dir in enumerate(job_dirs, 1):
        features, lattices = initial_features(job_dir), job_dir / "lat"
        second_jobs.append((features | passes.make_second_search()).redirect_to(lattices))
        pipeline = make_cat_command(lattices) | passes.make_second_estimator(
            job_dir, features.as_rspecifier(), step.scratch_directory / f"trans.{job}"
        )
        fmllr_jobs.append(pipeline.redirect_to(step.staging_directory / f"trans.{job}"))
    jobs.run_jobs("second_pass", second_jobs, marker)
    jobs.run_jobs("fmllr", fmllr_jobs)
    return lambda job_dir: passes.make_rescorer(
        job_dir / "lat", final_features(job_dir).as_rspecifier()
    )
