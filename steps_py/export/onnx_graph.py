"""A network as an ONNX graph from `features` (frames, dimensions) to `loglikes` (frames, pdfs)."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from steps_py.export.lowering import lower_network
from steps_py.models.backbones.operations import FEATURES, IVECTOR, Tap
from steps_py.models.model import Model

_OPERATORS = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu", "sum": "Add"}


class _GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: object, **attributes: int) -> str:
        """Add a node, and return its output's name. `inputs` that are not strings are constants."""
        names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"n{len(self.nodes)}"]))
        self.nodes[-1].attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        return str(self.nodes[-1].output[0])

    def _add_constant(self, value: object) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name


def write_onnx(path: Path, model: Model) -> None:
    """Write `model` to `path` as a graph of ONNX opset 17."""
    network, stride, builder = model.network, model.decoding.frame_subsampling, _GraphBuilder()
    add_node, margin = builder.add_node, network.context or 0
    frame_count = add_node("Gather", add_node("Shape", "features"), 0)
    # Each operation has one row for each of these times. The margins' rows are discarded.
    end_time = add_node("Add", frame_count, margin * stride)
    times = add_node("Range", -margin * stride, end_time, stride)
    row_count = add_node("Gather", add_node("Shape", times), 0)
    output_names: list[str] = []

    def gather_rows(source: str, rows: str, offset: int, length: str) -> str:
        indices = add_node("Clip", add_node("Add", rows, offset), 0, add_node("Sub", length, 1))
        return add_node("Gather", source, indices)

    def resolve_tap(tap: Tap) -> str:
        if tap.source == FEATURES:
            return gather_rows("features", times, tap.offset, frame_count)
        if tap.source == IVECTOR:
            shape = add_node("Concat", add_node("Shape", times), [1], axis=0)
            return add_node("Expand", "ivector", shape)
        if tap.offset:
            rows = add_node("Range", 0, row_count, 1)
            return gather_rows(output_names[tap.source], rows, tap.offset // stride, row_count)
        return output_names[tap.source]

    for kind, taps, out_features, matrix in lower_network(network, stride):
        inputs = list(map(resolve_tap, taps))
        if matrix is not None:
            weight, bias = matrix[:, :-1].astype(np.float32), matrix[:, -1].astype(np.float32)
            name = add_node("Gemm", add_node("Concat", *inputs, axis=1), weight, bias, transB=1)
        elif kind == "normalise":
            name = add_node("LayerNormalization", *inputs, np.ones(out_features, np.float32))
        else:
            name = add_node(_OPERATORS[kind], *inputs)
        output_names.append(name)
    output_rows = add_node("Range", margin, add_node("Sub", row_count, margin), 1)
    logits = add_node("Gather", output_names[-1], output_rows)
    log_priors = (model.decoding.prior_scale * model.compute_log_priors()).numpy()
    add_node("Sub", add_node("LogSoftmax", logits, axis=1), log_priors)
    builder.nodes[-1].output[0] = "loglikes"

    graph_inputs = [_declare_tensor("features", "frames", network.feature_dim)]
    graph_inputs += [_declare_tensor("ivector", network.ivector_dim)] * bool(network.ivector_dim)
    time_axis = "frames" if stride == 1 else "outputs"
    graph_outputs = [_declare_tensor("loglikes", time_axis, network.out_features)]
    graph = helper.make_graph(
        builder.nodes, "senone", graph_inputs, graph_outputs, builder.constants
    )
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 17)]), path
    )


def _declare_tensor(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
