"""Steps that score lattices, tune scoring weights and combine systems."""

import dataclasses
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from steps_py.core.config import define_option
from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.data.datadir import DataDir
from steps_py.kaldi.execution.jobs import JobConfig, Jobs
from steps_py.models.config import ModelCodeConfig
from steps_py.records.record import Record
from steps_py.records.step import Step, StepSpec, StepStatus, run_step
from steps_py.scoring.config import CombineConfig, PriorConfig, ScoreConfig
from steps_py.scoring.decode_names import find_model_directory, read_step_inputs
from steps_py.scoring.layout import BEST_WER
from steps_py.scoring.weights import TUNING_FACT, Tuning, choose_weights, read_best_weights


def score_decode(
    data: Path, graph_dir: Path, decode_dir: Path, *, config: ScoreConfig = ScoreConfig()
) -> StepStatus:
    """Score lattices: write wer_LMWT_WIP, hyp.txt, and best_wer and details in scoring_kaldi/.

    hyp.txt and best_wer are at the weights of --weights-from, or else of the model's dev decode.
    A dev set, and any set of a model with no dev decode, is scored at its own best weights.
    """
    choice = choose_weights(decode_dir, config.weights_from, rescoring_data_dir=data)
    inputs = [data / "text", data / "utt2spk", graph_dir / "words.txt"]
    inputs += sorted(decode_dir.glob("lat.*.gz"))
    if config.weights_from or not _was_tuned_on_itself_by_old_release(decode_dir):
        inputs += choice.list_source_files()
    elif choice.source_dir and choice.source_weights != read_best_weights(decode_dir):
        log_message(
            f"{decode_dir}: an earlier release tuned hyp.txt and best_wer on this set; "
            f"add --weights-from {choice.source_dir} to rescore them"
        )
    settings = dataclasses.replace(config, weights_from=None)

    def write_outputs(step: Step) -> None:
        from steps_py.scoring import score

        score.score_decode(step, config, data, graph_dir, choice)

    return run_step(StepSpec("score", decode_dir, inputs, [settings]), write_outputs)


def _was_tuned_on_itself_by_old_release(decode_dir: Path) -> bool:
    """Detect an old record without a dev decode as input. Adding one would rerun the step."""
    with suppress(SenoneError):
        record = Record.load_step(decode_dir, "score")
        if record and TUNING_FACT not in record.facts and (decode_dir / BEST_WER).exists():
            return not any(name.endswith(BEST_WER) for name, _ in record.inputs)
    return False


def tune_priors(
    data: Path,
    graph_dir: Path,
    decode_dir: Path,
    new_model_dir: Path,
    *,
    config: PriorConfig = PriorConfig(),
    scoring: ScoreConfig = ScoreConfig(),
    code: ModelCodeConfig = ModelCodeConfig(),
) -> StepStatus:
    """Copy the network that made DECODE_DIR, with the prior scale that is best on its lattices."""
    record = Record.load_step(decode_dir, "decode")
    model_dir = record.get_input_paths(decode_dir)[2] if record else decode_dir.parent
    if record and any(record.settings.get(name) is not None for name in ("prior_scale", "nnet")):
        raise SenoneError(
            f"{decode_dir} was decoded with --prior-scale or --nnet; decode it without them"
        )
    inputs = [data / "text", graph_dir / "words.txt", model_dir, decode_dir]

    def write_outputs(step: Step) -> None:
        from steps_py.scoring import priors

        priors.tune_priors(
            step, config, scoring, data, graph_dir, model_dir, decode_dir, code.trust_model_code
        )

    spec = StepSpec("tune-priors", new_model_dir, inputs, [config, scoring])
    return run_step(spec, write_outputs)


def combine_decodes(
    data: Path,
    graph_dir: Path,
    decode_dirs: list[Path],
    new_decode_dir: Path,
    *,
    config: CombineConfig = CombineConfig(),
    jobs: JobConfig = JobConfig(),
) -> StepStatus:
    """Combine scored decode directories by minimum Bayes risk. Then `score` the new one.

    The system weights are those of --shares-from, or else of the same systems' combination on
    dev beside NEW_DECODE_DIR. Without either, they are tuned on DATA.
    """
    if not config.shares_from:
        model_dirs = [directory.resolve().parent for directory in decode_dirs]
        dev_dir = choose_weights(new_decode_dir, rescoring_data_dir=data).source_dir
        if dev_dir and _list_combined_models(dev_dir) == model_dirs:
            config = dataclasses.replace(config, shares_from=dev_dir)
    inputs = [data / "text", graph_dir / "words.txt", *decode_dirs]
    inputs += [directory / BEST_WER for directory in decode_dirs]
    weights = []
    for directory in decode_dirs:
        choice = choose_weights(directory)
        weights.append(choice.get_weights(directory))
        if weights[-1] != read_best_weights(directory):
            inputs += choice.list_source_files()

    def write_outputs(step: Step) -> None:
        from steps_py.scoring.combine import combine_lattices

        combine_lattices(Jobs(step, jobs), config, data, graph_dir, decode_dirs, weights)

    return run_step(StepSpec("combine", new_decode_dir, inputs, [config]), write_outputs)


def _list_combined_models(decode_dir: Path) -> list[Path]:
    inputs = read_step_inputs(decode_dir, "combine")
    return [
        path.parents[2] for path in inputs if path.match(BEST_WER) and path.parents[1] in inputs
    ]


@dataclass(frozen=True)
class CtmConfig:
    model: Path | None = define_option(None, "the .mdl file (default: that of DECODE_DIR)")
    weights_from: Path | None = define_option(
        None, "a scored decode directory (default: the dev decode)"
    )


def print_ctm(
    data: Path, graph_dir: Path, decode_dir: Path, *, config: CtmConfig = CtmConfig()
) -> None:
    """Print each recognised word with its time and confidence, in NIST's CTM format."""
    from steps_py.scoring.ctm import iterate_ctm_lines

    choice = choose_weights(decode_dir, config.weights_from)
    weights = choice.get_weights(decode_dir)
    if choice.tuning is Tuning.SAME_SET:
        log_message(f"{decode_dir}: the weights are tuned on this set, and not on a dev decode")
    model = config.model or (find_model_directory(decode_dir) or decode_dir.parent) / "final.mdl"
    for line in iterate_ctm_lines(DataDir(data), graph_dir, decode_dir, model, weights):
        print(line)
