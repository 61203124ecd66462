"""Choosing a preconditioner that is nearly the inverse: a dense factor, or a fast transform."""

import math
from contextlib import suppress
from functools import cache, partial

import numpy as np

from mfree.core.costs import matmul_cost
from mfree.core.errors import NotDefiniteError
from mfree.operators.algebra import shifted
from mfree.operators.base import Operator, real_dtype
from mfree.operators.eigenbasis import Eigenbasis, known_eigenbasis
from mfree.operators.terms import Terms
from mfree.preconditioners.dense_factor import DenseCholesky, factor_cost, factor_dtype
from mfree.preconditioners.diagonalised import DiagonalisedInverse, nearby_circulant
from mfree.preconditioners.plan import AutomaticPlan, Job, Outlook

# A circulant does not repay its products where its eigenvalues vary by less than this factor.
_FLAT_SYMBOL = 10


def _dense(A: Operator, stored: np.dtype, dtype: np.dtype, more: float) -> DenseCholesky:
    return DenseCholesky(shifted(A, more, A.domain), stored, dtype)


class DirectPlan(AutomaticPlan):
    # An inverse is taken at once if it costs less than this many iterations.
    _FEW_ITERATIONS = 15

    def __init__(self, job: Job, terms: Terms, shifts: int = 1) -> None:
        super().__init__(job, terms)
        self._copies, self._has_inverse, self._had_circulant = shifts, False, False
        self._built = 0.0  # what a subclass has spent on set-up
        self._dense_cost = self._price_dense()
        self._eigenbasis = known_eigenbasis(terms, job.memory)
        few = self._FEW_ITERATIONS * job.iteration_cost()
        if not (self._try_eigenbasis(few) or (self._dense_cost < few and self._adopt_dense())):
            self._adopt_circulant(is_averaged=False)

    def _is_invertible(self, basis: Eigenbasis) -> bool:
        values, eps = basis.spectrum.values, np.finfo(self.job.A.dtype).eps
        return bool(values.min() > 100 * eps * values.max())

    def _try_eigenbasis(self, budget: float) -> bool:
        basis, job = self._eigenbasis, self.job
        if basis is None or basis.setup_cost + 2 * basis.cost * job.columns * job.repeats > budget:
            return False
        self._eigenbasis = None
        if self._is_invertible(basis):
            self._has_inverse = self._adopt(partial(DiagonalisedInverse, basis, job.own_dtype))
        return self._has_inverse

    def _price_dense(self) -> float:
        """Of a dense factor for each shift, and the few iterations that it leaves."""
        job, A, n = self.job, self.job.A, self.terms.space.size
        if not job.may_form or A.domain.place is not None or A.column_cost() == math.inf:
            return math.inf
        self._stored = dtype = factor_dtype(A, self.terms)
        if self._copies * n**2 * dtype.itemsize * 0.6 > job.memory:
            return math.inf
        iterations = 2 if real_dtype(dtype) == np.float64 else 6
        applying = 2 * matmul_cost(n, n // 2, job.columns, dtype.itemsize)
        return self._copies * factor_cost(A, dtype) + iterations * job.iteration_cost(applying)

    def _adopt_dense(self) -> bool:
        self._dense_cost, job = math.inf, self.job
        with suppress(NotDefiniteError):
            build = partial(_dense, job.A, self._stored, job.own_dtype)
            self._has_inverse = self._adopt(cache(build))  # each round asks for every shift's
        return self._has_inverse

    def _adopt_circulant(self, *, is_averaged: bool) -> bool:
        if self._had_circulant or self.job.keeps_range:
            return False
        basis, self._had_circulant = nearby_circulant(self.terms, is_averaged), is_averaged
        if basis is None or not self._is_invertible(basis):
            return False
        if basis.spectrum.values.max() < _FLAT_SYMBOL * basis.spectrum.values.min():
            return False
        self._had_circulant = True
        return self._adopt(partial(DiagonalisedInverse, basis, self.job.own_dtype))

    def improve(self, outlook: Outlook) -> bool:
        if self._has_inverse:
            return False
        if self._try_eigenbasis(self._remaining_cost(outlook)):
            return True
        # Fast decay shows in the first steps, and an averaged circulant would spoil it.
        is_slow = outlook.done > 20 and outlook.remaining > 60
        if is_slow and self._adopt_circulant(is_averaged=True):
            return True
        # An early rate is pessimistic, so a dense factor waits until about as much has been spent.
        spent = outlook.done * self._iteration_cost() + self._built
        is_due = self._dense_cost < min(0.5 * self._remaining_cost(outlook), 1.5 * spent)
        return is_due and self._adopt_dense()
