"""The frame-level criterion."""

import torch
from torch import Tensor


def compute_cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss summed over frames, and its gradient at `logits` of shape (frames, pdfs).

    The gradient is explicit, because autograd's version makes twice as many passes over the logits.
    """
    gradient = logits.detach().softmax(1, dtype=torch.float32)
    label_posteriors = gradient.gather(1, labels[:, None])
    gradient.scatter_(1, labels[:, None], label_posteriors - 1)
    return -label_posteriors.clamp_(min=1e-30).log_().sum(), gradient
