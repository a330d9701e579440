"""Approximate orthogonalisation of matrices, for the Muon optimiser."""

import torch
from torch import Tensor

from steps_py.kernels.cuda_graphs import replay_as_cuda_graph


@replay_as_cuda_graph
def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Map all singular values to about 1 by five Newton-Schulz iterations.

    `matrices` has shape (count, rows, columns).
    """
    is_tall = matrices.shape[1] > matrices.shape[2]
    if is_tall:
        matrices = matrices.mT.contiguous()
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices.mT if is_tall else matrices
