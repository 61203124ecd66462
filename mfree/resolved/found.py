"""What a search has found, and whether rounding leaves it resolved."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mfree.core.errors import ConvergenceError
from mfree.core.results import SVD, Eigh
from mfree.operators.base import Operator
from mfree.operators.convert import asoperator
from mfree.operators.probes import definite_diagonal, norm_estimate, typical_size

Options = dict[str, Any]


class Found(NamedTuple):
    values: np.ndarray
    errors: np.ndarray
    V: np.ndarray
    U: Any = None  # for singular values

    @classmethod
    def of(cls, result: SVD | Eigh) -> "Found":
        if isinstance(result, Eigh):
            return cls(result.w, result.value_bounds, result.V)
        return cls(result.s, result.value_bounds, result.Vh.conj().T, result.U)

    def take(self, chosen: np.ndarray) -> "Found":
        return Found._make(part if part is None else part[..., chosen] for part in self)

    def joined(self, other: "Found") -> "Found":
        parts = zip(self, other, strict=True)
        return Found._make(a if a is None else np.concatenate([a, b], axis=-1) for a, b in parts)

    def in_precision_of(self, other: "Found") -> "Found":
        real = other.values.dtype
        dtype = np.result_type(real, 1j if self.V.dtype.kind == "c" else 1.0)
        U = None if self.U is None else self.U.astype(dtype)
        return Found(self.values.astype(real), self.errors, self.V.astype(dtype), U)


Search = Callable[[Any, Any, Options], Found]  # of A and M


class DrownedError(ConvergenceError):
    """`.result` is a `Found` of the values that are resolved."""


class Scale(NamedTuple):
    """‖A‖ and the size of an ordinary row or column, in the values' unit; and A's precision."""

    norm: float
    typical: float
    eps: float

    @classmethod
    def of(cls, A: Any, M: Any, found: Found) -> "Scale":
        A, unit = asoperator(A), 1.0 if M is None else _typical_row(asoperator(M))
        typical = min(_typical_row(side) for side in ([A] if found.U is None else [A, A.H]))
        if found.U is None:
            A = asoperator(A, hermitian=True)
        norm = max(norm_estimate(A) / unit, float(np.abs(found.values).max()))
        return cls(norm, min(typical / unit, norm), float(np.finfo(A.dtype).eps))

    def resolves(self, found: Found, rtol: float) -> np.ndarray:
        """Which values are within rtol of themselves, or as good as A's entries can make them.

        The latter holds for a true zero, unless a few large entries set the rounding level.
        """
        sizes, errors, rounding = np.abs(found.values), found.errors, self.eps * self.norm
        if self.eps < 1e-10:
            is_inherent = np.minimum(sizes, errors) <= 64 * rounding
            is_inherent |= errors <= self.eps**0.25 * sizes
        else:  # values only a million times below the largest would pass for zeros beside it
            is_inherent = (sizes <= 4 * rounding) & (sizes.max() < self.norm / 2)
        return (errors <= rtol * sizes) | (is_inherent & (errors <= rtol * self.typical))


def _typical_row(A: Operator) -> float:
    image = A.times(A.domain.random(1, A.dtype, np.random.default_rng(0)))
    columns = [image] if (diagonal := definite_diagonal(A)) is None else [image, diagonal]
    return min(typical_size(A.codomain, column) for column in columns)
