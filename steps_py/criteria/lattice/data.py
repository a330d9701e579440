"""The inputs of lattice training: a model, and features with their alignments and lattices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from steps_py.core.errors import SenoneError
from steps_py.core.skipped_utterances import check_skipped_utterances
from steps_py.data.datadir import MAX_LATTICE_FRAMES, DataDir
from steps_py.kaldi.alignments import check_same_phones, check_same_tree, read_alignments
from steps_py.kaldi.lattice import Lattice, read_lattices
from steps_py.kaldi.transitions import TransitionModel
from steps_py.models.config import BackboneReference
from steps_py.models.inputs import IvectorTable
from steps_py.models.model import Model, load_acoustic_model
from steps_py.records.step import Step
from steps_py.train.array_store import DiskArrayStore, open_array_stores
from steps_py.train.dataset import Dataset, Labels


class SequenceInputs(NamedTuple):
    data: Path
    lang: Path
    model: Path
    alignments: Path
    lattices: Path
    backbone: BackboneReference | None = None
    trust_model_code: bool = False


@dataclass
class LatticeData:
    model: Model
    transitions: TransitionModel
    training: Dataset
    validation: Dataset | None
    lattices: DiskArrayStore
    open_store: Callable[[str], DiskArrayStore]

    @property
    def datasets(self) -> list[Dataset]:
        return [self.training, *filter(None, [self.validation])]

    def get_lattice(self, name: str) -> Lattice:
        states, frames, *arrays = self.lattices.get_arrays(name)
        return Lattice(int(states), int(frames), *arrays)


@contextmanager
def open_lattice_data(
    step: Step, inputs: SequenceInputs, data_cv: Path | None, ivectors: IvectorTable
) -> Iterator[LatticeData]:
    model = load_acoustic_model(
        inputs.model, trust_model_code=inputs.trust_model_code, backbone=inputs.backbone
    )
    if model.is_lf_mmi:
        raise SenoneError(
            f"{inputs.model} is a CRF (LF-MMI) model, which lattice training does not support"
        )
    for directory in (inputs.alignments, inputs.lattices):
        check_same_tree(inputs.model, directory)
        check_same_phones(inputs.lang, directory)
    transitions = TransitionModel.from_file(inputs.alignments / "final.mdl")
    if transitions.num_pdfs != model.network.out_features:
        raise SenoneError(
            f"{inputs.model} has {model.network.out_features} outputs, but "
            f"{inputs.alignments} has {transitions.num_pdfs} pdfs"
        )
    with open_array_stores(step.scratch_directory) as open_store:
        lattices, labels = (
            open_store("lattices"),
            Labels(open_store("alignments"), inputs.alignments),
        )
        for name, ids in read_alignments(inputs.alignments):
            labels.store.put_arrays(name, [ids])
        lattice_frames = {}
        for name, lattice in read_lattices(inputs.lattices):
            transitions.check_ids(lattice.ids, f"{inputs.lattices}, the lattice of {name},")
            lattices.put_arrays(name, lattice)
            lattice_frames[name] = lattice.num_frames

        def load_dataset(source: Path, name: str) -> Dataset:
            result = Dataset(open_store(name), ivectors)
            result.add_data_directory(
                DataDir(source), model.pipeline, model.network.input_dims, labels, whole_labels=True
            )
            context = f"{inputs.lattices} does not fit all of {source}"
            _drop_unusable_utterances(result, lattice_frames, context)
            return result

        training = load_dataset(inputs.data, "training")
        validation = load_dataset(data_cv, "held_out") if data_cv else None
        yield LatticeData(model, transitions, training, validation, lattices, open_store)


def _drop_unusable_utterances(data: Dataset, lattice_frames: dict[str, int], context: str) -> None:
    skip_reasons = {}
    for name, frames in data.lengths.items():
        if not lattice_frames.get(name):
            skip_reasons[name] = "has no lattice"
        elif lattice_frames[name] != frames:
            skip_reasons[name] = f"has {frames} frames but a lattice of {lattice_frames[name]}"
        elif frames > MAX_LATTICE_FRAMES:
            skip_reasons[name] = f"has {frames} frames, and the limit is {MAX_LATTICE_FRAMES}"
    check_skipped_utterances(skip_reasons, len(data.lengths), context)
    data.lengths = {
        name: frames for name, frames in data.lengths.items() if name not in skip_reasons
    }
