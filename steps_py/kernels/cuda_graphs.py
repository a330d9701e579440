"""CUDA graphs for functions whose many small kernels take longer to launch than to run."""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import cast

import torch
from torch import Tensor

_MAX_GRAPH_COUNT = 16
"""For each function. A graph keeps its intermediate tensors allocated."""


class _CapturedCall[Result: Tensor | tuple[Tensor, ...]]:
    def __init__(self, function: Callable[..., Result], inputs: tuple[Tensor, ...]) -> None:
        self._inputs = [tensor.clone() for tensor in inputs]
        self._graph = torch.cuda.CUDAGraph()
        # In the global mode, CUDA calls of other threads, such as NCCL's, would abort the capture.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)

    def replay_graph(self, inputs: tuple[Tensor, ...]) -> Result:
        for destination, source in zip(self._inputs, inputs, strict=True):
            destination.copy_(source)
        self._graph.replay()
        if isinstance(self._outputs, Tensor):
            return cast(Result, self._outputs.clone())
        return cast(Result, tuple(tensor.clone() for tensor in self._outputs))


def replay_as_cuda_graph[Result: Tensor | tuple[Tensor, ...]](
    function: Callable[..., Result],
) -> Callable[..., Result]:
    """Decorate `function`, so that repeated calls with CUDA tensors of equal shapes replay a graph.

    `function` takes only tensors, has no side effects and never synchronises with the device.
    It runs without gradients and without autocast. The first call with given shapes runs eagerly,
    which initialises cuBLAS, and the second is captured.
    """
    seen_keys: set[Hashable] = set()
    captured_calls: dict[Hashable, _CapturedCall[Result]] = {}

    @wraps(function)
    def call_function(*inputs: Tensor) -> Result:
        device = inputs[0].device
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            if device.type != "cuda":
                return function(*inputs)
            key = (device, *((tensor.shape, tensor.dtype) for tensor in inputs))
            if key not in captured_calls:
                if key not in seen_keys or len(captured_calls) == _MAX_GRAPH_COUNT:
                    seen_keys.add(key)
                    return function(*inputs)
                captured_calls[key] = _CapturedCall(function, inputs)
            return captured_calls[key].replay_graph(inputs)

    return call_function
