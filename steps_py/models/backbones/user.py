"""A backbone that is an nn.Module in a user's Python file."""

import hashlib
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from steps_py.core.errors import SenoneError
from steps_py.core.progress import log_message
from steps_py.models.backbones.base import Backbone, InputLayout
from steps_py.models.backbones.dropout import PooledDropout
from steps_py.models.manifest_schema import USER_BACKBONE_KIND

_MAX_LENGTH_ERROR = 2
"""Output frames by which a length may differ from the declared one, as in unpadded convolutions."""
_PROBE_OUTPUT_FRAMES = 24
_ATTRIBUTE_MINIMA = {"out_features": 1, "subsampling": 1, "context": 0, "spectral_bins": 0}


class UserBackbone(Backbone):
    """Runs the file `path`, and wraps `class_name(in_features)`. Checks the module's outputs."""

    kind = USER_BACKBONE_KIND

    def __init__(self, layout: InputLayout, path: Path, class_name: str) -> None:
        super().__init__(layout, class_name=class_name)
        self._path, self._label = path, f"{path}:{class_name}"
        self.source_code = path.read_bytes()
        module_class = self._import_class(self.source_code, class_name)
        with self._translate_errors(f"{class_name}(in_features={layout.in_features})"):
            self.module = module_class(layout.in_features)
        self._copy_attributes()
        self.dropout = PooledDropout()
        self.frozen_parameters = [
            parameter for parameter in self.parameters() if not parameter.requires_grad
        ]

    def _import_class(self, source_code: bytes, class_name: str) -> type[nn.Module]:
        # importlib would write __pycache__ into the model directory.
        module = ModuleType(f"senone_backbone_{hashlib.sha256(source_code).hexdigest()[:16]}")
        module.__file__, sys.modules[module.__name__] = str(self._path), module
        with self._translate_errors("importing the file"):
            exec(compile(source_code, self._path, "exec"), vars(module))
        module_class = vars(module).get(class_name)
        if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
            raise SenoneError(f"{self._path} defines no torch.nn.Module subclass {class_name}")
        return module_class

    def _copy_attributes(self) -> None:
        for name, minimum in _ATTRIBUTE_MINIMA.items():
            value = getattr(self.module, name, getattr(Backbone, name, None))
            is_integer = type(value) is int and value >= minimum
            if not (is_integer or (name == "context" and value is None)):
                raise SenoneError(
                    f"{self._label}: the attribute {name} must be an integer of at least "
                    f"{minimum}, got {value!r:.80}"
                )
            setattr(self, name, value)
        if self.spectral_bins > self.layout.feature_dim:
            raise SenoneError(
                f"{self._label}: spectral_bins is {self.spectral_bins}, but the features have "
                f"{self.layout.feature_dim} columns"
            )

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        features, input_lengths = self._extend_short_sequences(features.float(), lengths)
        with self._translate_errors(f"forward on features of shape {tuple(features.shape)}"):
            result = self.module(features, input_lengths.clone())
        outputs, output_lengths = self._check_result(result, input_lengths)
        unextended_lengths = output_lengths.minimum(-(-lengths // self.subsampling))
        output_lengths = unextended_lengths.where(input_lengths > lengths, output_lengths)
        return self.dropout(outputs), output_lengths

    def _extend_short_sequences(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Repeat the last frame of sequences from which a valid module may compute no output."""
        min_length = (_MAX_LENGTH_ERROR + 1) * self.subsampling
        if (self.context, self.subsampling) == (0, 1) or lengths.min() >= min_length:
            return features, lengths
        times = torch.arange(max(features.shape[1], min_length), device=lengths.device)
        indices = times.minimum(lengths[:, None] - 1)[..., None]
        lengths = lengths.clamp(min=min_length)
        return features.take_along_dim(indices, 1) * (times < lengths[:, None])[..., None], lengths

    def _check_result(self, result: Any, lengths: Tensor) -> tuple[Tensor, Tensor]:
        prefix = f"{self._label}: forward must return"
        parts = result if isinstance(result, tuple | list) else [result]
        if len(parts) != 2 or not all(isinstance(part, Tensor) for part in parts):
            types = ", ".join(type(part).__name__ for part in parts)
            raise SenoneError(f"{prefix} two tensors (outputs, lengths), got ({types})")
        outputs, output_lengths = parts
        if outputs.dim() != 3 or outputs.shape[::2] != (len(lengths), self.out_features):
            raise SenoneError(
                f"{prefix} outputs of shape (batch={len(lengths)}, time, "
                f"out_features={self.out_features}), got {tuple(outputs.shape)}"
            )
        if output_lengths.shape != lengths.shape or output_lengths.is_floating_point():
            raise SenoneError(
                f"{prefix} integer lengths of shape ({len(lengths)},), got "
                f"{output_lengths.dtype} of shape {tuple(output_lengths.shape)}"
            )
        output_lengths = output_lengths.to(lengths)
        expected = -(-lengths // self.subsampling)
        is_wrong = (output_lengths - expected).abs() > _MAX_LENGTH_ERROR
        is_wrong |= (output_lengths < 1) | (output_lengths > outputs.shape[1])
        if is_wrong.any():
            index = int(is_wrong.nonzero()[0])
            raise SenoneError(
                f"{prefix} {expected[index]} frames for {lengths[index]} input frames, since "
                f"subsampling is {self.subsampling}; got a length of {output_lengths[index]} and "
                f"outputs of shape {tuple(outputs.shape)}"
            )
        return outputs, output_lengths

    def validate_module(self) -> None:
        """Raise SenoneError if a forward or backward pass fails, or `context` is too small.

        Log a warning if a sequence's outputs depend on the padding or on the rest of the batch.
        """
        margin = (self.context or 0) + (_MAX_LENGTH_ERROR + 1) * self.subsampling
        length = 2 * margin + _PROBE_OUTPUT_FRAMES * self.subsampling
        generator = torch.Generator().manual_seed(0)
        features = torch.randn(2, length, self.layout.in_features, generator=generator)
        lengths = torch.tensor([length, length - margin])
        features[1, length - margin :] = 0
        was_training = self.training
        self.eval()
        outputs, _ = self(features.requires_grad_(), lengths)
        single_outputs, (single_length,) = self(features[1:, : length - margin], lengths[1:])
        self.train(was_training)
        batched, unbatched = outputs[1, :single_length], single_outputs[0, :single_length]
        if not torch.allclose(batched, unbatched, rtol=1e-3, atol=1e-3):
            log_message(
                f"{self._label}: a sequence's outputs depend on its padding or on the rest of the "
                "batch, so training and decoding will differ; mask the frames past `lengths`"
            )
        if outputs.requires_grad:
            output_index = outputs.shape[1] // 2
            output_weights = torch.randn(self.out_features, generator=generator)
            with self._translate_errors("the backward pass"):
                (outputs[0, output_index].float() @ output_weights).backward()
            self.zero_grad()
            if features.grad is not None:
                self._check_context(features.grad[0], output_index)

    def _check_context(self, input_gradient: Tensor, output_index: int) -> None:
        """Raise SenoneError if the gradient of one output frame extends beyond `context`."""
        times, first_time = input_gradient.any(1).nonzero()[:, 0], output_index * self.subsampling
        distances = torch.maximum(first_time - times, times - (first_time + self.subsampling - 1))
        if self.context is not None and (distances > self.context).any():
            raise SenoneError(
                f"{self._label}: context is {self.context}, but an output depends on an input "
                f"{int(distances.max())} frames away; increase context, or set it to None"
            )

    @contextmanager
    def _translate_errors(self, action: str) -> Iterator[None]:
        """Raise an exception of the user's code as a SenoneError that names the line."""
        try:
            yield
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(self._path)]
            location = f"{self._path}, line {lines[-1]}" if lines else self._path
            raise SenoneError(
                f"{location}: {action} raised {type(error).__name__}: {error}"
            ) from error
