"""The lattice criteria on a GPU. These tests need no Kaldi."""

import numpy as np
import pytest
import torch

from steps_py.criteria.lattice.config import MmiConfig, MpeConfig
from steps_py.criteria.lattice.objectives import Mmi, Mpe
from steps_py.kaldi.lattice import Lattice
from tests.support import TRANSITIONS


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize(
    "criterion",
    [Mmi(MmiConfig(boost=0.1), TRANSITIONS, [1]), Mpe(MpeConfig(), TRANSITIONS, [1])],
    ids=["mmi", "smbr"],
)
def test_cuda_gradient_and_metrics_equal_cpu(criterion):
    """The lattice has 10 segments of 4 frames, each with 3 parallel arcs."""
    rng, sources = np.random.default_rng(0), np.arange(10, dtype=np.int32).repeat(3)
    costs, ids = rng.random(30, np.float32), rng.integers(1, 10, 120, np.int32)
    id_starts = 4 * np.arange(31, dtype=np.int32)
    lattice = Lattice(
        11, 40, sources, sources + 1, sources, costs, costs, 4 * sources, id_starts, ids
    )
    scores, alignment = rng.normal(0, 5, (40, 5)), rng.integers(1, 10, 40, np.int32)
    results = []
    for device in ("cuda", "cpu"):
        log_likelihoods = torch.tensor(scores, dtype=torch.float32, device=device)
        gradient = torch.zeros_like(log_likelihoods)
        metrics = criterion(log_likelihoods, alignment, lattice, gradient).metrics
        results.append((gradient.cpu(), metrics))
    assert results[1][0].any()
    torch.testing.assert_close(*results, check_device=False)
