"""A restricted Boltzmann machine with binary hidden units, and its CD-1 gradient."""

import torch
from torch import Tensor, nn

from steps_py.kernels.linear import make_linear_kernel
from steps_py.models.backbones.dropout import RandomPool
from steps_py.models.network import Layer


class Rbm(nn.Module):
    """Visible units are binary, or Gaussian with unit variance. `labels` more are one softmax."""

    def __init__(
        self, visible: int, hidden: int, gaussian: bool, deviation: float, labels: int = 0
    ) -> None:
        super().__init__()
        self.visible_dim, self.is_gaussian, self.label_count = visible, gaussian, labels
        self.layer = Layer(visible + labels, hidden, "sigmoid")
        self.visible_bias = nn.Parameter(torch.zeros(visible + labels))
        nn.init.normal_(self.layer.weight, 0, deviation)
        self.trainable_parameters = self.visible_bias, self.layer.weight, self.layer.bias
        self._uniform = RandomPool()

    @torch.no_grad()
    def to_layers(self) -> list[Layer]:
        """Return the hidden layer and, if there are labels, a layer for p(label | hidden)."""
        if not self.label_count:
            return [self.layer]
        hidden = Layer(self.visible_dim, self.layer.out_features, "sigmoid")
        output = Layer(self.layer.out_features, self.label_count, None)
        data_weight, label_weight = self.layer.weight.split([self.visible_dim, self.label_count], 1)
        hidden.weight.copy_(data_weight)
        hidden.bias.copy_(self.layer.bias + label_weight.mean(1))
        output.weight.copy_(label_weight.T)
        output.bias.copy_(self.visible_bias[self.visible_dim :])
        return [hidden, output]

    @torch.no_grad()
    def run_contrastive_divergence(
        self, data: Tensor, int8: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the reconstruction, and CD-1's gradients of the summed negative log-likelihood.

        Hidden units are sampled once; the reconstruction and all statistics are expectations.
        Products have the dtype of `data`, unless `int8`. The gradients are ordered like
        `trainable_parameters`.
        """
        visible_bias, weight, hidden_bias = (
            tensor.to(data.dtype) for tensor in self.trainable_parameters
        )
        kernel = make_linear_kernel(weight, int8)
        hidden = kernel.compute_output(data, hidden_bias).sigmoid_()
        sample = torch.lt(self._uniform.sample_like(hidden), hidden, out=torch.empty_like(hidden))
        reconstruction = kernel.compute_input_gradient(sample, visible_bias)
        if not self.is_gaussian:
            reconstruction.narrow(1, 0, self.visible_dim).sigmoid_()
        if self.label_count:
            reconstruction[:, self.visible_dim :] = reconstruction[:, self.visible_dim :].softmax(1)
        negative_hidden = kernel.compute_output(reconstruction, hidden_bias).sigmoid_()

        # One product for both phases, so that they cancel before any rounding to bf16.
        signed = torch.cat([negative_hidden, hidden.neg_()])
        statistics = kernel.compute_weight_gradient(signed, torch.cat([reconstruction, data]))
        gradients = (reconstruction - data).sum(0), statistics, signed.sum(0)
        return reconstruction, [tensor.float() for tensor in gradients]
