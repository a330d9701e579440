"""A trained network's scores for whole utterances."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from steps_py.kaldi.objects import Floats
from steps_py.kernels.device import DeviceContext
from steps_py.models.config import ForwardConfig
from steps_py.models.frames import Frames
from steps_py.models.model import Model
from steps_py.models.network import Network

_CHUNK_FRAMES = 1024


def _split_utterance(network: Network, frames: Frames, stride: int) -> list[Frames]:
    """Return every `stride`th of `frames`, in chunks if the network's context is finite."""
    frames = frames.subsample_frames(stride)
    if network.context is None:
        return [frames]
    return list(frames.split_frames(_CHUNK_FRAMES - _CHUNK_FRAMES % network.subsampling))


def _compute_chunk_logits(network: Network, chunk: Frames) -> Tensor:
    margin, subsampling = network.context or 0, network.subsampling
    if network.context is not None:
        if subsampling > 1:
            # A multiple of `subsampling` keeps the phase of the backbone's output frames.
            margin += subsampling + -margin % subsampling
        logits: Tensor = network(chunk.add_context(margin).pad_frames())
    else:
        logits = network(chunk)
    return logits[margin : margin + len(chunk)]


def iterate_outputs(network: Network, frames: Frames, stride: int = 1) -> Iterator[Tensor]:
    """Yield the logits of every `stride`th frame of one utterance, in consecutive chunks."""
    chunks = _split_utterance(network, frames, stride)
    return (_compute_chunk_logits(network, chunk) for chunk in chunks)


def prepare_for_inference(model: Model, compute: DeviceContext) -> Network:
    """Convert `model.network` in place to the device and precision of `compute`, and freeze it."""
    network = model.network.to(compute.device).requires_grad_(False).eval()
    # A GPU's int8 product supports only some shapes, and is no faster than bf16 here.
    if (model.int8 or compute.int8) and compute.device.type == "cpu":
        network.quantise_weights()
    network.stack.to(compute.dtype)
    if network.backbone:
        network.backbone.cast_weights(compute.dtype)
    return network


class UtteranceScorer:
    """Computes a model's scores. It is thread-safe, and changes no setting of the process.

    The constructor applies `prepare_for_inference` to `model`. Attribute detectors have no
    likelihoods, and return posteriors instead.
    """

    def __init__(
        self, model: Model, compute: DeviceContext, config: ForwardConfig | None = None
    ) -> None:
        config = config or ForwardConfig()
        self._network, self._compute = prepare_for_inference(model, compute), compute
        self._stride, self._is_detector = model.decoding.frame_subsampling, model.is_detector
        self._output = config.output
        self._log_priors: Tensor | float = 0
        if self._output == "loglike" and self._is_detector:
            self._output = "posterior"
        elif self._output == "loglike":
            scale = model.decoding.prior_scale if config.prior_scale is None else config.prior_scale
            self._log_priors = scale * model.compute_log_priors().to(compute.device)

    def compute_scores(self, features: Floats) -> Floats:
        """Map one utterance's float32 `features`, of shape (frames, sum of input_dims), to scores.

        Return shape (ceil(frames / frame_subsampling), out_features).
        """
        scores, pending_chunks = self.submit_utterance(features, map)
        list(pending_chunks)
        return scores

    def submit_utterance(
        self, features: Floats, map_function: Callable[..., Iterator[None]]
    ) -> tuple[Floats, Iterator[None]]:
        """Return the array of scores, and an iterator after whose end the array is complete.

        `map_function` is `map`, or an executor's, and is applied to the chunks of `features`.
        """
        network, stride = self._network, self._stride
        scores = np.empty((-(-len(features) // stride), network.out_features), np.float32)
        if not len(features):
            return scores, iter(())
        frames = Frames.from_utterances([features], self._compute.device)
        chunks = _split_utterance(network, frames, stride)
        destinations = torch.from_numpy(scores).split(list(map(len, chunks)))
        return scores, map_function(self._score_chunk, chunks, destinations)

    def _score_chunk(self, chunk: Frames, destination: Tensor) -> None:
        with torch.no_grad(), self._compute.enable_autocast():
            logits = _compute_chunk_logits(self._network, chunk)
        values = destination.copy_(logits) if logits.is_cpu else logits.float()
        if self._is_detector:
            values = torch.nn.functional.logsigmoid(values)
        else:
            torch.log_softmax(values, 1, out=values)
        is_posterior = self._output == "posterior"
        destination.copy_(values.exp_() if is_posterior else values.sub_(self._log_priors))


def score_utterances(
    model: Model,
    config: ForwardConfig,
    compute: DeviceContext,
    utterances: Iterable[tuple[str, Floats]],
) -> Iterator[tuple[str, Floats]]:
    """Yield the id and the scores of each of `utterances`, computed by a pool of threads.

    Sets torch's thread count to 1 until the last utterance is yielded.
    """
    scorer = UtteranceScorer(model, compute, config)
    pending: deque[tuple[str, Floats, Iterator[None]]] = deque()

    def wait_for_oldest() -> tuple[str, Floats]:
        utterance, scores, pending_chunks = pending.popleft()
        list(pending_chunks)
        return utterance, scores

    with _open_worker_pool(compute) as (pool, worker_count):
        for utterance, features in utterances:
            pending.append((utterance, *scorer.submit_utterance(features, pool.map)))
            while sum(len(scores) for _, scores, _ in pending) > 2 * worker_count * _CHUNK_FRAMES:
                yield wait_for_oldest()
        while pending:
            yield wait_for_oldest()


@contextmanager
def _open_worker_pool(compute: DeviceContext) -> Iterator[tuple[Executor, int]]:
    """Yield single-threaded workers and their count: a third faster than intra-op parallelism."""
    thread_count = torch.get_num_threads()
    worker_count = thread_count if compute.device.type == "cpu" else 1
    torch.set_num_threads(1)
    pool = ThreadPoolExecutor(worker_count, initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool, worker_count
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(thread_count)
