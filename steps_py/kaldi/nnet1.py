"""Kaldi's nnet1 model files, as lists of components."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from io import BufferedReader, BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steps_py.core.errors import SenoneError
from steps_py.kaldi.execution.process import capture_output, make_bounded_command
from steps_py.kaldi.objects import read_binary_floats, write_floats
from steps_py.kaldi.stream import (
    BINARY_MARK,
    FormatError,
    add_error_context,
    read_exactly,
    read_int,
    read_struct,
    read_token,
)

# The shape of each array of a component, in terms of its output and input dimensions.
_SHAPES = {
    "AffineTransform": ["oi", "o"],
    "LinearTransform": ["oi"],
    "AddShift": ["i"],
    "Rescale": ["i"],
    "ParametricRelu": ["i", "i"],
    "Sigmoid": [],
    "Tanh": [],
    "Softmax": [],
    "Dropout": [],
    "Splice": [],
    "Copy": [],
}
_MAX_DIMENSION = 2**20
_INDEX_COMPONENTS = ("Splice", "Copy")
PARALLEL = "ParallelComponent"
_END_TAG = "<!EndOfComponent>"


@dataclass
class Component:
    kind: str
    outputs: int
    inputs: int
    arrays: list[NDArray[Any]] = field(default_factory=list)
    """Weights and bias, a shift or scale vector, the two PReLU slopes, or the indices to select."""
    settings: dict[str, float] = field(default_factory=dict)
    """Scalar attributes by tag, such as LearnRateCoef."""
    branches: list[list["Component"]] = field(default_factory=list)


def read_nnet1(path: Path) -> list[Component]:
    content = path.read_bytes()
    if not content.startswith(BINARY_MARK):
        try:
            content = capture_output(make_bounded_command("nnet-copy", path, "--binary=true"))
        except SenoneError as error:
            cause = str(error).removeprefix("bash failed: ")
            raise SenoneError(f"{path} is not an nnet1 network: {cause}") from None
    stream: BufferedReader = BufferedReader(BytesIO(content[len(BINARY_MARK) :]))
    with add_error_context(path):
        return _read_network(stream)


def _read_network(stream: BufferedReader, is_nested: bool = False) -> list[Component]:
    if read_token(stream) != "<Nnet>":
        raise FormatError("not an nnet1 network: the <Nnet> tag is missing")
    components = []
    while (tag := read_token(stream)) != "</Nnet>":
        if not tag:
            raise FormatError("the </Nnet> tag is missing; the file is truncated")
        if tag == f"<{PARALLEL}>" and not is_nested:
            components.append(_read_parallel_component(stream))
        elif tag != _END_TAG:
            components.append(_read_component(stream, tag.strip("<>")))
    return components


def _read_parallel_component(stream: BufferedReader) -> Component:
    component = Component(PARALLEL, read_int(stream), read_int(stream))
    while (tag := read_token(stream)) != f"</{PARALLEL}>":
        read_int(stream)  # The branch count, or a branch's index.
        if tag == "<NestedNnet>":
            component.branches.append(_read_network(stream, is_nested=True))
    return component


def _read_component(stream: BufferedReader, kind: str) -> Component:
    if kind not in _SHAPES:
        raise FormatError(f"senone does not support the component <{kind[:40]}>")
    component = Component(kind, read_int(stream), read_int(stream))
    if not all(0 < size <= _MAX_DIMENSION for size in (component.inputs, component.outputs)):
        raise FormatError(f"a <{kind}> must have from 1 to {_MAX_DIMENSION} inputs and outputs")
    # A setting is a tag, then a float's size; a component's tag is followed by an integer's.
    while (kind == "Dropout" or _SHAPES[kind]) and stream.peek(1)[:1] == b"<":
        if (name := read_token(stream)) == _END_TAG:
            break
        component.settings[name.strip("<>")] = read_struct(stream, "xf")[0]
    if kind in _INDEX_COMPONENTS:
        component.arrays = [np.frombuffer(read_exactly(stream, 4 * read_int(stream)), np.int32)]
    sizes = {"o": component.outputs, "i": component.inputs}
    for shape in _SHAPES[kind]:
        component.arrays.append(read_binary_floats(stream))
        if component.arrays[-1].shape != tuple(sizes[letter] for letter in shape):
            raise FormatError(f"the parameter shapes of a <{kind}> do not match its dimensions")
        if not np.isfinite(component.arrays[-1]).all():
            raise FormatError(f"a <{kind}> has parameters that are NaN or infinite")
    if kind == "Splice" and len(component.arrays[0]) * component.inputs != component.outputs:
        raise FormatError("the offset count of a <Splice> does not match its dimensions")
    return component


def write_nnet1(path: Path, components: list[Component]) -> None:
    path.write_bytes(BINARY_MARK + b"".join(_serialise_network(components)))


def _serialise_network(components: list[Component]) -> Iterator[bytes]:
    yield b"<Nnet> "
    for component in components:
        yield (
            f"<{component.kind}> ".encode()
            + _pack_int(component.outputs)
            + _pack_int(component.inputs)
        )
        for name, value in component.settings.items():
            yield f"<{name}> ".encode() + struct.pack("<bf", 4, value)
        for array in component.arrays:
            if component.kind in _INDEX_COMPONENTS:
                yield _pack_int(len(array)) + array.astype("<i4").tobytes()
            else:
                entry = BytesIO()
                write_floats(entry, array.astype(np.float32))
                yield entry.getvalue()[len(BINARY_MARK) :]
        if component.branches:
            yield b"<NestedNnetCount> " + _pack_int(len(component.branches))
            for branch_number, branch in enumerate(component.branches, 1):
                yield b"<NestedNnet> " + _pack_int(branch_number)
                yield from _serialise_network(branch)
            yield f"</{PARALLEL}> ".encode()
        yield f"{_END_TAG} ".encode()
    yield b"</Nnet> "


def _pack_int(value: int) -> bytes:
    return struct.pack("<bi", 4, value)
