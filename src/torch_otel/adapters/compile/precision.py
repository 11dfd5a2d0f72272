"""When a Python number can be given in another form, with the same results in the same dtypes.

Torch promotes types by other rules for a number than for a tensor, and it rounds a tensor to a
half-precision operand's dtype in places where it does not round a number.
"""

from collections.abc import Sequence

from ..._torch.traced_graph import Operation

_DOUBLE = {"float64", "complex128"}
_SINGLE = {"float32", "complex64"}
_HALF = {"float16", "bfloat16"}
_INEXACT = _DOUBLE | _SINGLE | _HALF
_EXACT_IN_A_DOUBLE = 2**53
# With a half-precision tensor first, these treat a tensor without dimensions as they do a number.
_SCALINGS = {"mul", "imul", "mul_", "truediv", "itruediv", "div", "div_"}


def _dtypes(operations: Sequence[Operation]) -> set[str]:
    return {operand.dtype for operation in operations for operand in operation.operands}


def is_exact_as_a_float(value: float, operations: Sequence[Operation]) -> bool:
    dtypes = _dtypes(operations)
    is_exact = isinstance(value, float) or abs(value) <= _EXACT_IN_A_DOUBLE
    return is_exact and bool(dtypes) and dtypes <= _INEXACT


def dtype_argument(value: float, operations: Sequence[Operation], is_direct: bool) -> str | None:
    """What follows the value in `torch.tensor(value...)`, or None if no tensor would do.

    `is_direct` says that the value meets a tensor as it is, with no arithmetic in Python first.
    """
    dtypes = _dtypes(operations)
    rounds = (op for op in operations if op.number_comes_first or op.name not in _SCALINGS)
    if not dtypes or _dtypes(list(rounds)) & _HALF:
        return None
    # A tensor without dimensions is promoted to the other's dtype only if that one has some.
    promoted = {o.dtype for op in operations for o in op.operands if not o.has_dimensions}
    if isinstance(value, int) and is_direct:
        is_kept = promoted <= _INEXACT | {"int64"} and dtypes <= _INEXACT | {"int32", "int64"}
        return "" if is_kept and abs(value) < 2**63 else None
    if is_exact_as_a_float(value, operations) and promoted <= _DOUBLE:
        return ", dtype=torch.float64"
    return ", dtype=torch.float32" if is_direct and dtypes == {"float32"} else None


def fits_its_tensor(value: float, dtype: str, input_dtypes: set[str]) -> bool:
    """Whether a tensor of this dtype holds the value as exactly as the graph computes."""
    if dtype == "float32":
        return input_dtypes <= {"float32"}
    return (
        dtype == ("int64" if isinstance(value, int) else "float64")
        and input_dtypes <= _DOUBLE | _SINGLE
    )
