"""Update rules, on torch's fused kernels. Its own optimiser classes take a second to import."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from steps_py.kernels.device import DeviceContext
from steps_py.kernels.newton_schulz import orthogonalise_matrices
from steps_py.models.network import Network
from steps_py.train.config import OptimiserConfig


class ParameterGroup(NamedTuple):
    parameters: list[Tensor]
    learning_rate: float
    """The peak value, which the schedule scales."""
    weight_decay: float = 0


class Optimiser:
    """The base class of update rules."""

    def __init__(self, *groups: ParameterGroup) -> None:
        self.groups = groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.state: dict[Tensor, dict[str, Tensor]] = defaultdict(dict)
        self.lr_scale = 1.0
        """The current factor on each group's learning rate."""
        self.default_lr_scale = 1.0
        """The factor that turns the configured learning rate into the default one."""
        self.max_grad_norm: float | None = None
        """See `clip_gradients`."""

    def with_default_rate(self, config: object, field_name: str) -> Self:
        """Set `default_lr_scale` from the field of `config` that holds the learning rate."""
        if learning_rate := getattr(config, field_name):
            self.default_lr_scale = getattr(type(config), field_name) / learning_rate
        return self

    def step(self) -> None:
        """Update the parameters that have a gradient, and clear their gradients."""
        for group in self.groups:
            self._apply_gradients(group, *group.parameters)

    def register_step_hooks(self, hooks: ExitStack) -> None:
        """Update each parameter during the backward pass, while it is in the CPU's cache.

        Clipping needs all gradients before the first update, so it registers no hooks.
        """
        if self.max_grad_norm:
            return
        for group in self.groups:
            hook = partial(self._apply_gradients, group)
            for parameter in group.parameters:
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))

    def get_parameter_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the state tensors of `parameter`, initialised to zero on first use."""
        if not (state := self.state[parameter]):
            state.update(self._create_state(parameter))
        return state

    def _get_state_tensors(self, name: str, parameters: list[Tensor]) -> list[Tensor]:
        return [self.get_parameter_state(parameter)[name] for parameter in parameters]

    def _apply_gradients(self, group: ParameterGroup, *candidates: Tensor) -> None:
        parameters = [parameter for parameter in candidates if parameter.grad is not None]
        if parameters:
            with torch.no_grad():
                learning_rate = self.lr_scale * group.learning_rate
                gradients = _get_dense_gradients(parameters)
                self._update_parameters(parameters, gradients, learning_rate, group.weight_decay)
            for parameter in parameters:
                parameter.grad = None

    def _create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        """Return the initial state tensors of `parameter`. Their names are checkpoint keys."""
        return {}

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: float, decay: float
    ) -> None:
        raise NotImplementedError


def _get_dense_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Return the existing gradients of `parameters`, after converting sparse ones in place."""
    gradients = []
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                gradient = parameter.grad = gradient.to_dense()
            gradients.append(gradient)
    return gradients


def clip_gradients(optimisers: Iterable[Optimiser], frame_count: int) -> None:
    """Limit the joint L2 norm of the gradients of the `optimisers` that have a `max_grad_norm`.

    The gradients are sums over `frame_count` frames, and the limit applies to their mean.
    """
    parameters, max_norm = [], math.inf
    for optimiser in optimisers:
        if optimiser.max_grad_norm:
            parameters += optimiser.parameters
            max_norm = min(max_norm, optimiser.max_grad_norm * frame_count)
    if gradients := _get_dense_gradients(parameters):
        nn.utils.clip_grads_with_norm_(parameters, max_norm, nn.utils.get_total_norm(gradients))


class Sgd(Optimiser):
    def __init__(self, *groups: ParameterGroup, momentum: float) -> None:
        super().__init__(*groups)
        self._momentum = momentum

    def _create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"momentum_buffer": torch.zeros_like(parameter)} if self._momentum else {}

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: float, decay: float
    ) -> None:
        torch._fused_sgd_(
            parameters,
            gradients,
            self._get_state_tensors("momentum_buffer", parameters) if self._momentum else [],
            weight_decay=decay,
            momentum=self._momentum,
            lr=learning_rate,
            dampening=0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )


class AdamW(Optimiser):
    def __init__(self, *groups: ParameterGroup, beta2: float = 0.98, epsilon: float = 1e-8) -> None:
        super().__init__(*groups)
        self._beta2, self._epsilon = beta2, epsilon

    def _create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {
            "step": torch.zeros((), device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: float, decay: float
    ) -> None:
        step_counts = self._get_state_tensors("step", parameters)
        torch._foreach_add_(step_counts, 1)
        torch._fused_adamw_(
            parameters,
            gradients,
            self._get_state_tensors("exp_avg", parameters),
            self._get_state_tensors("exp_avg_sq", parameters),
            [],
            step_counts,
            lr=learning_rate,
            beta1=0.9,
            beta2=self._beta2,
            weight_decay=decay,
            eps=self._epsilon,
            amsgrad=False,
            maximize=False,
        )


class MatrixLayout(NamedTuple):
    """How a weight tensor holds the matrices that Muon orthogonalises separately."""

    matrix_count: int = 1
    is_interleaved: bool = False
    """If true, the shape is (outputs, matrix_count, inputs), and else (matrix_count * outputs,
    ...), where all later axes are inputs."""

    def split_weight(self, weight: Tensor) -> Tensor:
        """Return shape (matrix_count, outputs, inputs)."""
        if self.is_interleaved:
            return weight.transpose(0, 1)
        return weight.reshape(self.matrix_count, len(weight) // self.matrix_count, -1)

    def merge_matrices(self, matrices: Tensor, shape: torch.Size) -> Tensor:
        """Invert `split_weight` for a weight of `shape`."""
        return matrices.transpose(0, 1) if self.is_interleaved else matrices.reshape(shape)


def find_matrix_layouts(root: nn.Module) -> dict[Tensor, MatrixLayout]:
    """Return the layout of each parameter of `root` that is a linear map, and so suits Muon."""
    layouts: dict[Tensor, MatrixLayout | None] = {}
    for module in root.modules():
        for name, parameter in module.named_parameters(recurse=False):
            # A tied weight suits Muon only if it does so in each of its modules.
            if layouts.get(parameter, True):
                layouts[parameter] = _choose_matrix_layout(module, name, parameter)
    return {parameter: layout for parameter, layout in layouts.items() if layout}


def _choose_matrix_layout(module: nn.Module, name: str, weight: Tensor) -> MatrixLayout | None:
    if weight.dim() < 2:
        return None
    match module:
        case nn.Embedding() | nn.EmbeddingBag() | nn.LayerNorm() | nn.RMSNorm():
            return None
        case nn.Conv1d() | nn.Conv2d() | nn.Conv3d():
            # A depthwise filter maps one channel to one channel, so it is not a matrix.
            return MatrixLayout(module.groups) if len(weight) > module.groups else None
        case nn.RNNBase() | nn.RNNCellBase() if name.startswith(("weight_ih", "weight_hh")):
            return MatrixLayout(len(weight) // module.hidden_size)  # One matrix for each gate.
        case nn.MultiheadAttention() if name == "in_proj_weight":
            return MatrixLayout(3)
        case _ if name in getattr(module, "stacked_parameters", ()):
            return MatrixLayout(weight.shape[1], is_interleaved=True)  # For each tap or band.
    return MatrixLayout() if weight.dim() == 2 else None


class Muon(Optimiser):
    """Nesterov momentum whose singular values are all set to about 1 (Jordan et al., 2024).

    Updates are scaled to AdamW's typical RMS. torch's own Muon takes only 2-D parameters and
    always multiplies in bf16, which is very slow on a CPU without bf16 instructions.
    """

    MOMENTUM = 0.9

    def __init__(
        self,
        group: ParameterGroup,
        dtype: torch.dtype,
        layouts: Mapping[Tensor, MatrixLayout] | None = None,
    ) -> None:
        """`dtype` is that of the products. A weight that is not in `layouts` is one matrix."""
        super().__init__(group)
        self._dtype, self._layouts = dtype, layouts or {}

    def register_step_hooks(self, hooks: ExitStack) -> None:
        """Register nothing: orthogonalising all matrices of one shape in a batch is faster."""

    def _create_state(self, parameter: Tensor) -> dict[str, Tensor]:
        return {"average": torch.zeros_like(parameter)}

    def _update_parameters(
        self, parameters: list[Tensor], gradients: list[Tensor], learning_rate: float, decay: float
    ) -> None:
        averages = self._get_state_tensors("average", parameters)
        torch._foreach_lerp_(averages, gradients, 1 - self.MOMENTUM)
        torch._foreach_lerp_(gradients, averages, self.MOMENTUM)
        if decay:
            torch._foreach_mul_(parameters, 1 - learning_rate * decay)
        batches = defaultdict(list)
        for weight, direction in zip(parameters, gradients, strict=True):
            layout = self._layouts.get(weight, MatrixLayout())
            batches[weight.shape, layout].append((weight, layout.split_weight(direction)))
        for (shape, layout), members in batches.items():
            weights, directions = zip(*members, strict=True)
            updates = orthogonalise_matrices(torch.cat(directions).to(self._dtype))
            scale = 0.2 * math.sqrt(max(updates.shape[1:])) * learning_rate
            for weight, matrices in zip(weights, updates.chunk(len(weights)), strict=True):
                weight.sub_(layout.merge_matrices(matrices, shape), alpha=scale)


def make_optimisers(
    config: OptimiserConfig,
    network: Network,
    batch_frames: float,
    compute: DeviceContext,
    outputs: Iterable[Tensor] = (),
) -> list[Optimiser]:
    """Return optimisers for all parameters of `network`, and for `outputs`.

    `outputs` are further parameters, which are treated like those of the output layer.
    """
    output_parameters = dict.fromkeys([*network.layers[-1].parameters(), *outputs])
    parameters = list(dict.fromkeys([*network.parameters(), *output_parameters]))
    optimisers: list[Optimiser]
    if config.optimiser == "sgd":
        optimisers = [_make_sgd(config, network, parameters, batch_frames)]
    else:
        layouts = find_matrix_layouts(network) if config.optimiser == "muon" else {}
        # The output layer's rows are classes of very unequal counts, so it uses AdamW.
        for parameter in output_parameters:
            layouts.pop(parameter, None)
        optimisers = _make_adamw_and_muon(config, parameters, layouts, compute.dtype)
    for optimiser in optimisers:
        optimiser.max_grad_norm = config.max_grad_norm
    return optimisers


def _make_sgd(
    config: OptimiserConfig, network: Network, parameters: list[Tensor], batch_frames: float
) -> Sgd:
    coefficients: dict[Tensor, float] = {}
    for layer in network.layers:
        coefficients |= {
            layer.weight: layer.learn_rate_coef,
            layer.bias: layer.bias_learn_rate_coef,
        }
    groups = (
        ParameterGroup(
            [parameter],
            config.learn_rate * coefficients.get(parameter, 1),
            config.l2_penalty * batch_frames * (parameter.dim() > 1),
        )
        for parameter in parameters
    )
    return Sgd(*groups, momentum=config.momentum).with_default_rate(config, "learn_rate")


def _make_adamw_and_muon(
    config: OptimiserConfig,
    parameters: list[Tensor],
    layouts: dict[Tensor, MatrixLayout],
    dtype: torch.dtype,
) -> list[Optimiser]:
    """Use Muon for the keys of `layouts`, and AdamW for the other `parameters`."""
    others = [parameter for parameter in parameters if parameter not in layouts]
    weights = [parameter for parameter in others if parameter.dim() > 1]
    vectors_and_scalars = [parameter for parameter in others if parameter.dim() <= 1]
    optimisers: list[Optimiser] = [
        AdamW(
            ParameterGroup(weights, config.step_size, config.weight_decay),
            ParameterGroup(vectors_and_scalars, config.step_size),
        )
    ]
    if layouts:
        group = ParameterGroup(list(layouts), config.step_size, config.weight_decay)
        optimisers.append(Muon(group, dtype, layouts))
    return [optimiser.with_default_rate(config, "step_size") for optimiser in optimisers]


def make_score_optimiser(scores: Iterable[Tensor], learning_rate: float) -> Optimiser:
    """Return AdamW for transition and LM scores. A large epsilon keeps rare scores nearly fixed."""
    return AdamW(ParameterGroup(list(scores), learning_rate), epsilon=0.1)
