"""What an operator's structure proves about the ends of its spectrum."""

import math
from typing import NamedTuple

import numpy as np

from mfree.backends.cpu.dominance import eigenvalue_bounds
from mfree.backends.cpu.sparse import plain
from mfree.operators.base import Operator
from mfree.operators.terms import Terms


def cancelled_by_shift(A: Operator) -> float:
    """A negative shift leaves the rounding error of the larger entries that it came off."""
    return 2 * max(-A.split_shift()[1].real, 0)


class Bounds(NamedTuple):
    """On the eigenvalues; infinite where there is none."""

    low: float
    high: float
    is_tight: bool  # whether `low` is more than Gershgorin's bound on a matrix that is not dominant

    @property
    def least(self) -> float:
        return self.low if self.is_tight else -math.inf


def proven_least(A: Operator) -> float:
    """A lower bound on the eigenvalues, from semidefinite terms or diagonal dominance; or −∞."""
    return proven_bounds(A).least


def proven_bounds(A: Operator) -> Bounds:
    terms = Terms.of(A)
    if all(scale >= 0 and part.semidefinite for scale, part in terms.others):
        return Bounds(terms.least_shift(), math.inf, True)
    if terms.rows is None and all(scale <= 0 and part.semidefinite for scale, part in terms.others):
        return Bounds(-math.inf, terms.shift, False)
    if not all((local := part.local()) and local.is_sparse for _, part in terms.others):
        return Bounds(-math.inf, math.inf, False)
    matrix, eps = terms.sparse_rest(), float(np.finfo(A.dtype).eps)
    added = terms.diagonal_part(np.dtype(np.float64))[:, 0]
    bounds, columns = plain(matrix.indptr, np.int64), plain(matrix.indices, np.int32)
    return Bounds(*eigenvalue_bounds(bounds, columns, plain(matrix.data), added, eps))
