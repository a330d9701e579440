"""Vectors of 16 floats for numba kernels, which LLVM maps to the processor's own registers.

With numba's auto-vectorisation, the CRF's short inner loops are five times slower.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

LANES = 16
# numba's own type for this decorator does not drop the first parameter, as calls do.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


_lanes = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _compute_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, arguments[0])
    index = context.cast(builder, arguments[1], signature.args[1], types.intp)
    return builder.gep(builder.bitcast(array.data, _VECTOR.as_pointer()), [index])


@intrinsic
def load_vector(_: Any, array: Any, row: Any) -> Any:
    """Load `row` of a contiguous float32 `array`, viewed with shape (rows, LANES)."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_compute_address(context, builder, signature, arguments), align=4)

    return _lanes(array, row), generate_code


@intrinsic
def store_vector(_: Any, array: Any, row: Any, value: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _compute_address(context, builder, signature, arguments), align=4
        )

    return types.void(array, row, value), generate_code


@intrinsic
def splat_scalar(_: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = context.cast(builder, arguments[0], signature.args[0], types.float32)
        first = builder.insert_element(_VECTOR(None), value, cgutils.int32_t(0))
        return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))

    return _lanes(number), generate_code


def _define_operator(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply_instruction(_: Any, left: Any, right: Any) -> Any:
        def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments, flags=["contract"])

        return _lanes(left, right), generate_code

    @overload(operation)
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        # numba requires the same signature as the lambda's, so it has no annotations.
        return (
            (lambda left, right: apply_instruction(left, right))
            if left == right == _lanes
            else None
        )


_define_operator(operator.add, "fadd")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
