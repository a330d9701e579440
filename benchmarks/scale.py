"""Time for each frame, and peak memory, with a corpus and with many copies of it."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import describe_machine, measure_commands
from benchmarks.workloads import DataSample
from steps_py.cli.command import run_script
from steps_py.core.config import define_option
from steps_py.core.machine import count_available_cores
from steps_py.core.text import read_table, write_lines, write_table
from steps_py.kaldi.alignments import read_alignments
from steps_py.kaldi.execution.pipeline import Pipeline, make_command, make_senone_command
from steps_py.kaldi.execution.process import run_pipelines


@dataclass(frozen=True)
class ScaleConfig:
    copies: int = define_option(10, "copies of each utterance, under new ids", least=2)
    hid_dim: int = define_option(64, "units of the one hidden layer; few, so that I/O dominates")


def run_benchmark(config: ScaleConfig, work_dir: Path) -> None:
    """Time one epoch of each trainer, on a work directory that has the system dnn_mmi."""
    utterances = [name for name, _ in read_alignments(work_dir / "exp/dnn_ali")]
    print(
        f"{describe_machine()}\n"
        "step           copies      frames  microseconds a frame  of CPU  megabytes"
    )
    with tempfile.TemporaryDirectory() as directory:
        corpus = DataSample(work_dir, utterances, Path(directory, "whole"))
        single_utterance = DataSample(work_dir, utterances[:1], Path(directory, "tiny"))
        for copies in (1, config.copies):
            root = Path(directory, str(copies))
            _write_copies(corpus, copies, root)
            for step, command in _make_commands(
                config, work_dir / "data/lang", root, single_utterance
            ).items():
                usage, frames = (
                    measure_commands([command], count_available_cores()),
                    copies * corpus.frames,
                )
                print(
                    f"{step:15}{copies:6}{frames:12,}{1e6 * usage.seconds / frames:22.2f}"
                    f"{1e6 * usage.processor_seconds / frames:8.2f}{usage.megabytes:11.0f}",
                    flush=True,
                )


def _write_copies(sample: DataSample, copies: int, root: Path) -> None:
    def repeat_table(path: Path) -> dict[str, str]:
        table = read_table(path)
        return {f"{copy}-{name}": table[name] for copy in range(copies) for name in table}

    features = repeat_table(sample.data / "feats.scp")
    write_table(root / "data/feats.scp", features)
    write_table(root / "data/utt2spk", {name: name for name in features})
    write_table(root / "lattices/lat.scp", repeat_table(sample.data.with_name("lat.scp")))
    write_table(root / "ids.txt", repeat_table(sample.data.with_name("ids.txt")))
    write_lines(root / "ali/num_jobs", [1])
    (root / "ali/final.mdl").symlink_to(sample.model.absolute())
    run_pipelines(
        make_command("copy-int-vector", f"ark:{root / 'ids.txt'}", "ark:-").redirect_to(
            root / "ali/ali.1.gz"
        )
    )


def _make_commands(
    config: ScaleConfig, lang: Path, root: Path, single_utterance: DataSample
) -> dict[str, Pipeline]:
    data, ali, dbn, dnn = (root / name for name in ("data", "ali", "dbn", "dnn"))
    shape, batch = ("--nn-depth=1", f"--hid-dim={config.hid_dim}"), "--minibatch-size=1024"
    on_dbn = "--dbn", dbn, "--hid-layers=0", "--optimiser=adamw"
    return {
        "pre-training": make_senone_command("pretrain-dbn", *shape, batch, data, dbn),
        "cross-entropy": make_senone_command(
            "train",
            *on_dbn,
            batch,
            "--max-iters=1",
            data,
            single_utterance.data,
            lang,
            ali,
            single_utterance.ali,
            dnn,
        ),
        "MMI": make_senone_command(
            *("train-mmi", "--num-iters=1", "--priors=keep"),
            *(data, lang, dnn, ali, root / "lattices", root / "mmi"),
        ),
        "CRF": make_senone_command(
            *("train-crf", *on_dbn, "--num-iters=1", "--ce-weight=0", "--leaves=200"),
            *(data, lang, ali, root / "crf"),
        ),
    }


if __name__ == "__main__":
    run_script(run_benchmark)
