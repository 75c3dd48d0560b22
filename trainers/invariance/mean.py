"""`anyrank.Mean`: a mean whose denominator is not the number of samples."""

from numbers import Number
from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from ..errors import UsageError
from ..locations import user_location

Value = Tensor | float


class Fraction(NamedTuple):
    total: Value
    denominator: Value


class Mean:
    """The sum of `total` over the global batch, divided by the sum of `count` over the global batch.

        losses = F.cross_entropy(logits, labels, reduction="none")
        return anyrank.Mean(losses.sum(), (labels != -100).sum())

    Each rank knows only its own count, so the division has to wait. Until then, a `Mean` may be multiplied by a number
    and added to other terms.
    """

    __array_ufunc__ = None  # This makes a NumPy number leave the arithmetic to the methods below.

    def __init__(self, total: Value, count: Value) -> None:
        for name, value in (("total", total), ("count", count)):
            if not isinstance(value, Tensor | Number):
                _refuse(f"The {name} of an anyrank.Mean must be a tensor or a number, not a {type(value).__name__}.")
        self.fractions = [Fraction(total, count)]
        self.rest: Value = 0.0  # The ordinary terms that have been added.

    def __add__(self, other: "Mean | Value") -> "Mean":
        if isinstance(other, Mean):
            return _from_parts(self.fractions + other.fractions, self.rest + other.rest)
        return _from_parts(self.fractions, self.rest + other)

    def __mul__(self, factor: Value) -> "Mean":
        if isinstance(factor, Mean) or (isinstance(factor, Tensor) and factor.numel() != 1):
            _refuse_operation("a product with anything but a single number")
        fractions = [Fraction(total * factor, count) for total, count in self.fractions]
        return _from_parts(fractions, self.rest * factor)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, divisor: Value) -> "Mean":
        return self * (1 / divisor)

    def __neg__(self) -> "Mean":
        return self * -1

    def __sub__(self, other: "Mean | Value") -> "Mean":
        return self + -other

    def __rsub__(self, other: Value) -> "Mean":
        return -self + other

    def detach(self) -> "Mean":
        """Logged terms need no detaching, but it is a common habit."""
        fractions = [Fraction(_detach(total), _detach(count)) for total, count in self.fractions]
        return _from_parts(fractions, _detach(self.rest))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> "Mean":
        """torch calls this for `tensor + mean`, and for any other function that is given a `Mean`."""
        name = function.__name__.strip("_")
        operations = {"add": cls.__radd__, "mul": cls.__rmul__, "sub": cls.__rsub__}
        if name not in operations or kwargs or not isinstance(args[-1], Mean):
            _refuse_operation(f"`{name}`")
        other, mean = args
        return operations[name](mean, other)

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("item", "mean", "sum", "exp", "log", "sqrt", "abs", "clamp", "pow", "backward"):
            _refuse_operation(f"`{name}`")
        raise AttributeError(f"'Mean' object has no attribute {name!r}")

    def __float__(self) -> NoReturn:
        _refuse_operation("`float`")

    def __pow__(self, _exponent: Any) -> NoReturn:
        _refuse_operation("a power")

    def __rtruediv__(self, _dividend: Any) -> NoReturn:
        _refuse_operation("a division by it")


def _from_parts(fractions: list[Fraction], rest: Value) -> Mean:
    mean = Mean(0, 0)
    mean.fractions = fractions
    mean.rest = rest
    return mean


def _detach(value: Value) -> Value:
    return value.detach() if isinstance(value, Tensor) else value


def _refuse_operation(operation: str) -> NoReturn:
    _refuse(
        f"An anyrank.Mean has no value until all ranks have counted, so {operation} cannot work. Scale it, add it to "
        "other terms, and return it. Compute a score such as perplexity in the recipe's `summarize`."
    )


def _refuse(message: str) -> NoReturn:
    location = user_location()
    raise UsageError(f"{location}: {message}" if location else message)
