"""Pre-training of a stack of hidden layers, by the method of --method."""

from steps_py.core.errors import SenoneError
from steps_py.criteria.cross_entropy import CrossEntropyTask, read_frame_labels
from steps_py.data.datadir import DataDir
from steps_py.data.front_end import inherit_front_end
from steps_py.kaldi.nnet1 import write_nnet1
from steps_py.kaldi.transitions import TransitionModel
from steps_py.kernels.device import DeviceContext
from steps_py.methods.autoencoder import stack_autoencoders
from steps_py.methods.config import DbnConfig
from steps_py.methods.layerwise import PretrainingRun, iterate_seeded_layers, train_with_adam
from steps_py.methods.rbm_stack import stack_rbms
from steps_py.models.config import InputConfig
from steps_py.models.inputs import IvectorTable
from steps_py.models.model import Model, save_model
from steps_py.models.network import Layer
from steps_py.models.nnet1 import make_layer_components
from steps_py.records.step import Step
from steps_py.train import initialisation
from steps_py.train.array_store import open_array_stores
from steps_py.train.augmentation import Augmentation
from steps_py.train.config import BatchConfig
from steps_py.train.dataset import Dataset


def pretrain_dbn(
    step: Step,
    config: DbnConfig,
    inputs: InputConfig,
    batching: BatchConfig,
    compute: DeviceContext,
    ivectors: IvectorTable,
    source: DataDir,
) -> None:
    pipeline, network = initialisation.load_initial_network(inputs, None)
    ali_dir = config.ali
    with open_array_stores(step.scratch_directory) as open_store:
        data = Dataset(open_store("features"), ivectors)
        labels = read_frame_labels(ali_dir, open_store("labels")) if ali_dir else None
        data.add_data_directory(source, pipeline, network.input_dims if network else None, labels)
        if config.extra_data:
            extra = DataDir(config.extra_data)
            if shared := data.lengths.keys() & set(extra.utterances_with_features):
                raise SenoneError(f"{min(shared)} is in both {source.path} and {extra.path}")
            data.add_data_directory(extra, pipeline, data.input_dims, None)
        network = network or initialisation.make_input_network(inputs, data)
        run = PretrainingRun(step, config, batching, compute, network, data)
        if config.method == "rbm":
            stack_rbms(run)
        elif config.method in ("growing", "none"):
            pdfs = TransitionModel.from_file(ali_dir / "final.mdl").num_pdfs if ali_dir else 0
            grow_layers(run, pdfs)
        else:
            stack_autoencoders(run)
    save_model(step, Model(network, pipeline, criterion="pretraining"))
    inherit_front_end(step, source.path)
    for depth in range(1, config.nn_depth + 1):
        write_nnet1(
            step.staging_directory / f"{depth}.dbn", make_layer_components(network.layers[:depth])
        )


def grow_layers(run: PretrainingRun, pdfs: int) -> None:
    """Append random layers. If `pdfs` is not 0, train all under a softmax after adding each."""
    step, config, batching, compute, network, data = run
    for depth, _ in iterate_seeded_layers(config.nn_depth, batching):
        layer = Layer(network.out_features, config.hid_dim, config.activation)
        network.stack.append(layer.initialise_weights(first=depth == 1))
        if pdfs:
            network.stack.append(
                Layer(network.out_features, pdfs, None).initialise_weights(first=False)
            )
            network.to(compute.device)
            task = CrossEntropyTask(network, data, None, batching, Augmentation(), compute.device)
            train_with_adam(step, f"layer{depth}", config, compute, network, task)
            del network.stack[-1]
