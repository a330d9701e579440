from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from steps_py.criteria.crf.loss import compute_crf_loss, compute_crf_loss_with_torch
from steps_py.criteria.crf.task import Crf
from steps_py.criteria.crf.units import Units
from steps_py.kernels.crf_denominator import PhoneGraph
from steps_py.kernels.crf_numerator import Numerator
from steps_py.kernels.forward_backward import compute_arc_posteriors
from steps_py.models.frames import Frames
from steps_py.models.network import Layer, Network


def make_random_problem(seed, phones, chunks, frames):
    rng = np.random.default_rng(seed)
    graph = PhoneGraph(
        rng.dirichlet(np.ones(phones), (phones, phones)).astype(np.float32),
        rng.dirichlet(np.ones(phones**2)).reshape(phones, phones).astype(np.float32),
        rng.integers(0, phones + 2, (phones, phones)).astype(np.int32),
    )
    scores = torch.tensor(rng.normal(0, 2, (chunks, frames, 2 * phones + 4)))
    bigram = torch.tensor(rng.normal(0, 1, (phones, phones)))
    labels = rng.integers(0, phones, frames + 5).astype(np.int32)
    lowest = 3 + rng.integers(0, 2, (chunks, frames)).cumsum(1)
    highest = np.maximum.accumulate(lowest + rng.integers(0, 2, lowest.shape), axis=1)
    return graph, scores, bigram, (labels, lowest, highest)


def compute_loss(graph, scores, bigram, windows):
    with ThreadPoolExecutor(2) as threads:
        return compute_crf_loss(
            graph, Numerator.from_phones(graph, *windows), scores, bigram.float(), threads
        )


def compute_path_score(graph, scores, bigram, state, moves):
    """Return the score of a path. A move is the phone that a frame enters, or None for a loop."""
    total = np.log(graph.initial[state]).item()
    for frame, phone in zip(scores, moves, strict=True):
        if phone is not None:
            total = total + np.log(graph.trigram[(*state, phone)]).item() + bigram[state[1], phone]
            state = state[1], phone
        total = total + frame[2 * graph.units[state] + (phone is None)]
    return total


def enumerate_loss(graph, scores, bigram, windows):
    (labels, lowest, highest), phones, loss = windows, range(len(graph.units)), 0
    for chunk, low, high in zip(scores, lowest, highest, strict=True):
        all_scores = [
            compute_path_score(graph, chunk, bigram, state, moves)
            for state in product(phones, phones)
            for moves in product([None, *phones], repeat=len(chunk))
        ]
        aligned = []
        for first, steps in product(range(low[0] - 1, high[0] + 1), product((0, 1), repeat=3)):
            indices = first + np.cumsum(steps)
            if (low <= indices).all() and (indices <= high).all():
                moves = [
                    labels[index] if step else None
                    for index, step in zip(indices, steps, strict=True)
                ]
                state = labels[first - 1], labels[first]
                aligned.append(compute_path_score(graph, chunk, bigram, state, moves))
        loss += torch.stack(all_scores).logsumexp(0) - torch.stack(aligned).logsumexp(0)
    return loss


@settings(max_examples=8)
@given(st.integers(0, 10**6), st.integers(2, 3))
def test_loss_and_its_gradients_equal_enumeration(seed, phones):
    graph, scores, bigram, windows = make_random_problem(seed, phones, chunks=2, frames=3)
    actual = compute_loss(graph, scores, bigram, windows)
    expected = enumerate_loss(graph, scores.requires_grad_(), bigram.requires_grad_(), windows)
    expected.backward()
    assert actual.loss.item() == pytest.approx(expected.item(), abs=1e-4)
    np.testing.assert_allclose(actual.score_gradients, scores.grad, atol=1e-5)
    np.testing.assert_allclose(actual.bigram_gradients, bigram.grad, atol=1e-5)


def test_gradient_of_each_parameter_equals_finite_differences_in_float64():
    """Through the module: the network's weights, the shared ones, transitions and LM scores."""
    graph, _, _, windows = make_random_problem(0, phones=2, chunks=1, frames=3)
    units = Units(None, graph, np.array([0, 1, 0, 1]), np.full(4, 3.0), np.arange(5.0, 9))
    network = Network(4, [0], [Layer(4, 5, "tanh"), Layer(5, 8, None)])
    crf, features = Crf(network, units, 1).double(), np.random.default_rng(0).normal(size=(3, 4))
    groups = [*network.parameters(), crf.shared, crf.transitions, crf.bigram]
    for parameter in groups:
        torch.nn.init.normal_(parameter)

    def compute_scores():
        return crf.compute_scores(
            network.compute_hidden(Frames.from_utterances([features], "cpu"))
        )[None]

    actual = compute_loss(graph, compute_scores(), crf.bigram, windows)
    compute_scores().backward(actual.score_gradients)
    crf.bigram.grad = actual.bigram_gradients.double()
    for parameter in groups:
        direction, losses = torch.randn_like(parameter), []
        for step in (1e-6, -2e-6, 1e-6):
            parameter.data += step * direction
            losses.append(enumerate_loss(graph, compute_scores(), crf.bigram, windows).item())
        derivative = (parameter.grad * direction).sum().item()
        assert derivative == pytest.approx((losses[0] - losses[1]) / 2e-6, abs=1e-4)


def run_generic_kernel(graph, scores, bigram):
    """Return the log total and the occupancies of a graph with an arc for each transition."""
    phones, (frames, pdfs) = len(graph.units), scores.shape
    a, b, c = (indices.ravel() for indices in np.indices(graph.trigram.shape))
    states = np.arange(phones**2)
    from_states, to_states = np.r_[a * phones + b, states], np.r_[b * phones + c, states]
    emitted = np.r_[2 * graph.units[b, c], 2 * graph.units.ravel() + 1]
    fixed = np.r_[np.log(graph.trigram.ravel()) + bigram[b, c], 0 * states]
    order, offsets = np.argsort(from_states, kind="stable"), 1 + len(states) * np.arange(frames + 1)
    sources = np.r_[
        0 * states, (offsets[:-1, None] + from_states[order]).ravel(), offsets[-1] + states
    ]
    last = offsets[-1] + len(states)
    targets = np.r_[1 + states, (offsets[1:, None] + to_states[order]).ravel(), 0 * states + last]
    arcs = (scores[:, emitted] + fixed)[:, order].ravel()
    weights = np.r_[np.log(graph.initial.ravel()), arcs, 0 * states]
    total, posteriors = compute_arc_posteriors(
        last + 1, sources.astype("i4"), targets.astype("i4"), weights
    )
    by_frame = posteriors[len(states) : -len(states)].reshape(frames, -1)
    return total, np.array([np.bincount(emitted[order], row, pdfs) for row in by_frame])


@pytest.mark.parametrize(("phones", "frames", "spread"), [(5, 300, 2), (41, 12, 1), (7, 60, 1.9)])
def test_simd_denominator_equals_generic_forward_backward(phones, frames, spread):
    graph, scores, bigram, _ = make_random_problem(phones, phones, chunks=16, frames=frames)
    scores = (spread * scores).clamp(-12, 12).numpy()
    likelihoods = np.exp(scores).astype(np.float32).transpose(1, 2, 0).copy()
    totals, posteriors, _ = graph.run_forward_backward(likelihoods, bigram.exp().float().numpy())
    for lane in (0, 15):
        total, occupancies = run_generic_kernel(graph, scores[lane], bigram.numpy())
        assert np.log(totals[:, lane], dtype=float).sum() == pytest.approx(total, rel=1e-6)
        np.testing.assert_allclose(posteriors[:, :, lane], occupancies, atol=2e-5)


def test_extreme_scores_and_phones_shorter_than_frames_give_finite_gradients():
    graph, scores, bigram, _ = make_random_problem(1, phones=6, chunks=19, frames=50)
    crowded = np.tile(3 + 2 * np.arange(50), (19, 1))
    labels = np.random.default_rng(0).integers(0, 6, 110).astype(np.int32)
    result = compute_loss(graph, 100 * scores, bigram, (labels, crowded, crowded))
    assert 0 < result.loss < np.inf
    np.testing.assert_allclose(result.score_gradients.sum(2), 0, atol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize(
    ("phone_count", "chunk_count", "frame_count", "score_scale", "is_crowded"),
    [(41, 3, 20, 1, False), (5, 17, 128, 3, False), (2, 1, 1, 1, False), (6, 4, 50, 100, True)],
)
def test_torch_kernels_equal_numba_kernels(
    device, phone_count, chunk_count, frame_count, score_scale, is_crowded
):
    """On a GPU, the three batches run eagerly, are captured, and replay the CUDA graph."""
    for seed in range(3):
        graph, scores, bigram, windows = make_random_problem(
            seed, phone_count, chunk_count, frame_count
        )
        if is_crowded:
            indices = np.tile(3 + 2 * np.arange(frame_count), (chunk_count, 1))
            windows = np.tile(windows[0], 2), indices, indices
        scores, bigram = score_scale * scores.float(), bigram.float()
        expected = compute_loss(graph, scores, bigram, windows)
        numerator = Numerator.from_phones(graph, *windows)
        with torch.autocast(device, torch.bfloat16):
            actual = compute_crf_loss_with_torch(
                graph, numerator, scores.to(device), bigram.to(device)
            )
        assert {tensor.device.type for tensor in actual} == {device}
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4, check_device=False)
