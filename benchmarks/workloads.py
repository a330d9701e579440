"""Each neural step as senone's command and as nnet1's, with the loss of its result."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np

from benchmarks.timing import ResourceUsage, measure_commands
from steps_py.core.text import write_lines
from steps_py.data.datadir import DataDir
from steps_py.kaldi.archive import make_ark_scp_wspecifier, read_archive
from steps_py.kaldi.execution.jobs import list_job_files
from steps_py.kaldi.execution.pipeline import (
    Pipeline,
    make_cat_command,
    make_command,
    make_senone_command,
)
from steps_py.kaldi.execution.process import capture_output, run_pipelines
from steps_py.kaldi.objects import read_floats, read_ints
from steps_py.lang.langdir import LangDir
from steps_py.models.layout import COUNTS, NNET1_NETWORK, NNET1_TRANSFORM
from steps_py.records.record import Record


class DataSample:
    """Some training utterances with their alignments and lattices, in both programs' forms."""

    def __init__(self, work_dir: Path, utterances: list[str], directory: Path) -> None:
        self.data, self.ali, self.lattices = (
            directory / "data",
            directory / "ali",
            directory / "lattices",
        )
        source, ali_dir = DataDir(work_dir / "data-fmllr/train"), work_dir / "exp/dnn_ali"
        source.write_subset(utterances, self.data)
        # nnet1's scripts shuffle the list, as `utterances` is.
        write_lines(
            directory / "feats.scp",
            (f"{name} {source.read_table('feats.scp')[name]}" for name in utterances),
        )
        self.feats, self.model = f"scp:{directory / 'feats.scp'}", ali_dir / "final.mdl"
        lengths = capture_output(make_command("feat-to-len", self.feats, "ark,t:-")).split()[1::2]
        self.frames = sum(map(int, lengths))
        for job_dir in (self.ali, self.lattices):
            write_lines(job_dir / "num_jobs", [1])
        (self.ali / "final.mdl").symlink_to(self.model.absolute())

        # Kaldi gets everything unpacked and converted; senone's time includes that work.
        self.ids, self.pdfs, self.posteriors = (
            f"ark:{directory / name}" for name in ("ids", "pdfs", "post")
        )
        self.lattice_index, utterance_list = f"scp:{directory / 'lat.scp'}", self.data / "utt2spk"
        lattices = make_cat_command(*list_job_files(work_dir / "exp/dnn_denlats", "lat.{}.gz"))
        indexed = make_ark_scp_wspecifier(directory / "lat.ark", directory / "lat.scp")
        kept = set(utterances)
        texts = capture_output(
            make_cat_command(*list_job_files(ali_dir, "ali.{}.gz"))
            | make_command("copy-int-vector", "ark:-", "ark,t:-")
        )
        lines = [line for line in texts.decode().splitlines() if line.split()[0] in kept]
        write_lines(directory / "ids.txt", lines)
        run_pipelines(
            make_command("copy-int-vector", f"ark:{directory / 'ids.txt'}", self.ids),
            make_cat_command(directory / "ids").redirect_to(self.ali / "ali.1.gz"),
            make_command("ali-to-pdf", self.model, self.ids, self.pdfs),
            make_command("ali-to-post", self.pdfs, self.posteriors),
            lattices
            | make_command(
                "lattice-copy", "ark:-", indexed, include=utterance_list, ignore_missing=True
            ),
            make_cat_command(directory / "lat.ark").redirect_to(self.lattices / "lat.1.gz"),
        )


class Workload(NamedTuple):
    commands: list[Pipeline]
    compute_loss: Callable[[ResourceUsage], float]
    """Returns the loss of the result, after the commands have run."""


@dataclass
class Workloads:
    """Each method returns senone's workload and nnet1's, which write to `output_dir`."""

    lang: Path
    layers: int
    units: int
    initial_model: Path
    """The network from which both start."""
    single_utterance: DataSample
    validation: DataSample
    compute: tuple[str, ...] = ()

    @property
    def _transform_option(self) -> dict[str, Path]:
        return {"feature_transform": self.initial_model / NNET1_TRANSFORM}

    def make_rbm_workloads(self, sample: DataSample, output_dir: Path) -> tuple[Workload, Workload]:
        """Train a whole stack. The loss is the first RBM's squared error for each visible unit."""
        shape = f"--nn-depth={self.layers}", f"--hid-dim={self.units}"
        senone = make_senone_command("pretrain-dbn", *self.compute, *shape, sample.data, output_dir)
        lower_layers, nnet1 = self.initial_model / NNET1_TRANSFORM, []
        visible = inputs = 11 * int(capture_output(make_command("feat-to-dim", sample.feats, "-")))
        for depth in range(1, self.layers + 1):
            proto, first, rbm, layer, stack = (output_dir / f"{depth}.{name}" for name in "pirls")
            gaussian = depth == 1
            write_lines(
                proto,
                [
                    f"<Rbm> <InputDim> {visible} <OutputDim> {self.units} <VisibleType> "
                    f"{'gauss' if gaussian else 'bern'} <HiddenType> bern <ParamStddev> 0.1"
                ],
            )
            options = {"learn_rate": 0.01 if gaussian else 0.4, "num_iters": 1 + gaussian}
            nnet1 += [
                make_command("nnet-initialize", proto, first),
                make_command(
                    "rbm-train-cd1-frmshuff",
                    *(first, sample.feats, rbm),
                    **options,
                    l2_penalty=0.0002,
                    feature_transform=lower_layers,
                ),
                make_command("rbm-convert-to-nnet", rbm, layer),
                make_command("nnet-concat", lower_layers, layer, stack),
            ]
            lower_layers, visible = stack, self.units

        def read_senone_error(_: ResourceUsage) -> float:
            (record,) = Record.load_all(output_dir)
            return fmean(epoch["training"]["loss"] for epoch in record.facts["history"]["rbm1"])

        def read_nnet1_error(usage: ResourceUsage) -> float:
            return 2 * _parse_last_number(r"AvgLoss: (\S+)", usage.messages[1]) / inputs

        return Workload([senone], read_senone_error), Workload(nnet1, read_nnet1_error)

    def make_cross_entropy_workloads(
        self, sample: DataSample, output_dir: Path
    ) -> tuple[Workload, Workload]:
        # nnet1's default is tuned for 512 units. Wider layers would diverge, on either side.
        rate = 0.008 * min(512 / self.units, 1)
        senone = self.make_train_command(
            sample, output_dir, "--nnet-init", self.initial_model, f"--learn-rate={rate}"
        )

        def make_nnet1_command(data: DataSample, *networks: Path, **options: object) -> Pipeline:
            arguments = data.feats, data.posteriors, *networks
            return make_command(
                "nnet-train-frmshuff", *arguments, **self._transform_option, **options
            )

        def compute_loss(_: ResourceUsage) -> float:
            validation_command = make_nnet1_command(
                self.validation, output_dir / NNET1_NETWORK, cross_validate=True
            )
            return _parse_last_number(
                r"AvgLoss: (\S+)", *measure_commands([validation_command], 1).messages
            )

        nnet1_command = make_nnet1_command(
            sample,
            self.initial_model / NNET1_NETWORK,
            output_dir / NNET1_NETWORK,
            learn_rate=rate,
        )
        return Workload([senone], compute_loss), Workload([nnet1_command], compute_loss)

    def make_train_command(
        self, sample: DataSample, output_dir: Path, *options: object
    ) -> Pipeline:
        paths = (
            sample.data,
            self.single_utterance.data,
            self.lang,
            sample.ali,
            self.single_utterance.ali,
            output_dir,
        )
        return make_senone_command(
            "train", *self.compute, "--max-iters=1", "--min-iters=1", *options, *paths
        )

    def make_mmi_workloads(self, sample: DataSample, output_dir: Path) -> tuple[Workload, Workload]:
        return self._make_sequence_workloads(
            "mmi", {}, r"Overall MMI-objective/frame is (\S+)", sample, output_dir
        )

    def make_smbr_workloads(
        self, sample: DataSample, output_dir: Path
    ) -> tuple[Workload, Workload]:
        silence = LangDir(self.lang).silence
        options = {"do_smbr": True, "one_silence_class": True, "silence_phones": silence}
        return self._make_sequence_workloads(
            "mpe", options, r"Overall average frame-accuracy is (\S+)", sample, output_dir
        )

    def _make_sequence_workloads(
        self,
        kind: str,
        options: dict[str, object],
        pattern: str,
        sample: DataSample,
        output_dir: Path,
    ) -> tuple[Workload, Workload]:
        """The loss is minus Kaldi's objective on held-out utterances."""
        paths = (
            sample.data,
            self.lang,
            self.initial_model,
            sample.ali,
            sample.lattices,
            output_dir,
        )
        senone = make_senone_command(
            f"train-{kind}", *self.compute, "--num-iters=1", "--priors=keep", *paths
        )

        def make_nnet1_command(
            data: DataSample, network: Path, destination: Path, rate: float
        ) -> Pipeline:
            return make_command(
                f"nnet-train-{kind}-sequential",
                *(network, data.model, data.feats, data.lattice_index, data.ids, destination),
                **options | self._transform_option,
                class_frame_counts=self.initial_model / COUNTS,
                acoustic_scale=0.1,
                learn_rate=rate,
            )

        def compute_loss(_: ResourceUsage) -> float:
            validation_command = make_nnet1_command(
                self.validation,
                output_dir / NNET1_NETWORK,
                output_dir / "unchanged.nnet",
                0,
            )
            return -_parse_last_number(pattern, *measure_commands([validation_command], 1).messages)

        nnet1_command = make_nnet1_command(
            sample, self.initial_model / NNET1_NETWORK, output_dir / NNET1_NETWORK, 1e-5
        )
        return Workload([senone], compute_loss), Workload([nnet1_command], compute_loss)

    def make_forward_workloads(
        self, sample: DataSample, output_dir: Path
    ) -> tuple[Workload, Workload]:
        """The loss is the cross-entropy of the held-out scores, each frame's normalised."""

        def make_forward_command(data: DataSample, destination: str) -> Pipeline:
            return make_senone_command(
                "forward", *self.compute, self.initial_model, data.data, destination
            )

        def make_nnet1_command(data: DataSample, destination: str) -> Pipeline:
            arguments = self.initial_model / NNET1_NETWORK, data.feats, destination
            priors = {"class_frame_counts": self.initial_model / COUNTS, "no_softmax": True}
            return make_command("nnet-forward", *arguments, **self._transform_option, **priors)

        def make_workload(command: Callable[[DataSample, str], Pipeline]) -> Workload:
            def compute_loss(_: ResourceUsage) -> float:
                labels = make_command("copy-int-vector", self.validation.pdfs, "ark:-")
                pdfs, total = dict(read_archive(labels, "pdfs", read_ints)), 0.0
                for name, scores in read_archive(
                    command(self.validation, "ark:-"), output_dir, read_floats
                ):
                    relative = scores - scores[np.arange(len(scores)), pdfs[name], None]
                    total += np.log(np.exp(relative, dtype=np.float64).sum(1)).sum()
                return total / self.validation.frames

            return Workload([command(sample, "ark:/dev/null")], compute_loss)

        return make_workload(make_forward_command), make_workload(make_nnet1_command)


def _parse_last_number(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])
