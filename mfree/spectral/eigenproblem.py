"""The Hermitian eigenproblem `A v = λ B v`, as that of `B⁻¹A` under B's inner product."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg

from mfree.backends.space import Block
from mfree.backends.weighted import WeightedSpace
from mfree.core.errors import NotDefiniteError
from mfree.core.monitor import Monitor
from mfree.krylov.subspace import Ritz, Subspace
from mfree.operators.algebra import Product, add, scale, shifted
from mfree.operators.base import Operator
from mfree.operators.diagonal import ScaledIdentity
from mfree.operators.probes import norm_estimate
from mfree.operators.views import Counted, View
from mfree.preconditioners.jacobi import Jacobi
from mfree.solvers.factorised import Price, SparseLU, as_sparse, sparse_entries
from mfree.solvers.inverse import definite_inverse
from mfree.solvers.nullspace import Nullspace
from mfree.spectral import methods
from mfree.spectral.lapack import eigenpairs_cost, wanted_eigenpairs
from mfree.spectral.leading import LeadingSketch
from mfree.spectral.pairs import Pairs
from mfree.spectral.problem import Method, Problem
from mfree.spectral.target import Target


class _Weighted(View):
    """An operator that is Hermitian on a weighted space."""

    def __init__(self, operator: Operator, space: Any) -> None:
        super().__init__(operator, space, space)
        self.hermitian, self.semidefinite = True, False


class MassInverse(View):
    """B⁻¹ to rounding level."""

    def __init__(self, B: Operator, memory: float, rng: np.random.Generator) -> None:
        with _blaming_mass():
            diagonal = B.known_diagonal()
            jacobi = None if diagonal is None else Jacobi(B.domain, diagonal)
            inverse = (B.is_diagonal and jacobi) or definite_inverse(B, memory, rng)
        super().__init__(inverse, B.domain, B.domain, B.dtype)

    def _apply(self, x: Block, out: Block) -> None:
        with _blaming_mass():
            super()._apply(x, out)


@contextmanager
def _blaming_mass() -> Iterator[None]:
    try:
        yield
    except (NotDefiniteError, np.linalg.LinAlgError):
        raise NotDefiniteError("B is not positive definite") from None


def _condition(B: Operator, inverse: Operator, rng: np.random.Generator) -> float:
    """Roughly that of B scaled to a unit diagonal, since a mere scaling amplifies no error."""
    space, diagonal = B.domain, B.known_diagonal()
    diagonal = space.constant(norm_estimate(B), B.dtype) if diagonal is None else diagonal
    x, weighted = space.random(1, B.dtype, rng), space.empty(1, B.dtype)
    space.weigh(space.map("sqrt", diagonal), x, weighted)
    x = inverse.times(weighted)
    return float(space.weigh(diagonal, x, weighted)[0] / space.dots(x, B.times(x))[0])


class Eigenproblem(Problem):
    def __init__(
        self,
        A: Counted,
        B: tuple[Operator, Operator] | None,
        preconditioner: Any,
        nullspace: Any,
        target: Target,
        monitor: Monitor,
        *arguments: Any,
    ) -> None:
        """`B` comes with its inverse."""
        self._A, self._B, self._preconditioner = A, B and B[0], preconditioner
        M: Operator = A
        if B is not None:
            M = _Weighted(Product(B[1], A), WeightedSpace(A.domain, B[0].times))
        super().__init__(M, target, monitor, *arguments)
        if B is not None:
            target.amplification = max(_condition(*B, self.rng) / 8, 1.0)
        if nullspace is not None:
            self.excluded = Nullspace(M, nullspace, self.dtype).basis
            self.dimension -= self.excluded.shape[1]
        self.sparse_entries = 0 if target.is_outer else sparse_entries(self.shifted(1.0))

    def _methods(self, has_start: bool) -> list[Method]:
        if not self.target.is_outer:
            correct = methods.corrector(self, self, self._preconditioner)
            return [methods.davidson(self, "A", self.M, correct)]
        is_plain = self._B is None and self.excluded is None and not has_start
        if is_plain and (sketch := LeadingSketch.where_it_pays(self, self._A)):
            return [methods.davidson(self, "A", self.M, sketch)]
        return [methods.lanczos(self, "A", self.M)]

    def _first_block(self, width: int) -> tuple[Block, str]:
        is_sketched = self.target.is_outer and self.corrector is not None
        return self.corrector.first_block() if is_sketched else super()._first_block(width)

    def _verified(self, values: np.ndarray, vectors: Block) -> Pairs:
        space, block = self.space, self.space.as_block(vectors, self.dtype)
        misfits = self.M.times(block)
        space.update(misfits, 1, block, -values)
        return Pairs(values, vectors, None, misfits, space.norms(misfits), np.zeros(len(values)))

    def _extract(self, subspace: Subspace, ritz: Ritz, k: int) -> Pairs:
        values, vectors = ritz.values[:k], subspace.right.combination(ritz.right[:, :k])
        # Products that were kept as they came show the residuals as well as new ones would.
        if not self.M.trusted or (misfits := subspace.direct_residuals(k)) is None:
            return self._verified(values, vectors)
        return Pairs(values, vectors, None, misfits, ritz.residuals[:k], np.zeros(k))

    def _forming_price(self) -> tuple[float, float]:
        n, has_mass = self.space.size, self._B is not None
        cost = self._A.forming_cost() + eigenpairs_cost(self.target, n) * (1 + has_mass)
        numbers = (6 + 2 * has_mass) * n * n
        return cost * (1 + 1.3 * (self.dtype.kind == "c")), numbers * self.double_size

    def _by_lapack(self) -> tuple[Pairs, np.ndarray]:
        space, rows = self.space, np.arange(self.space.size)
        matrix, mass = self._A.on_host()[0], None if self._B is None else self._B.on_host()[0]
        if self.excluded is not None:
            known = space.rows(self.excluded, rows)
            rest = scipy.linalg.qr(known if mass is None else mass @ known)[0][:, known.shape[1] :]
            matrix = rest.conj().T @ matrix @ rest
            mass = None if mass is None else rest.conj().T @ mass @ rest
        with _blaming_mass():
            values, vectors = wanted_eigenpairs(self.target, matrix, mass)
        if len(values) < len(matrix):  # the other end may be the larger
            self.note_extreme(norm_estimate(self.M))
        order = self.target.order(values)
        chosen = vectors[:, order[: self.target.k]]
        out = space.basis_from_host(chosen if self.excluded is None else rest @ chosen, self.dtype)
        return self._verified(values[order[: self.target.k]], out), values[order]

    def unpreconditioned(self) -> Operator | None:
        # CG takes its own inner products only through a preconditioner.
        identity = ScaledIdentity(self._A.domain, 1.0)
        return None if self._B is None else _Weighted(identity, self.space)

    # The pencil

    def shifted(self, shift: float) -> Operator:
        A = self._A.operator
        return shifted(A, -shift, A.domain) if self._B is None else add(A, scale(self._B, -shift))

    def weighted(self, inverse: Operator) -> Operator:
        return inverse if self._B is None else _Weighted(Product(inverse, self._B), self.space)

    @cached_property
    def _gershgorin(self) -> float:
        if not self.sparse_entries or self._B is not None:
            return -np.inf
        matrix = as_sparse(self._A.operator)
        diagonal = matrix.diagonal().real
        return float((diagonal + abs(diagonal) - abs(matrix).sum(axis=1)).min())

    def lower_bound(self, lowest: float) -> float:
        norm, eps = self.target.norm, self.target.eps
        guess = 0.0 if lowest > -(eps**0.75) * norm else lowest - 0.05 * norm
        return max(guess, self._gershgorin) - eps**0.75 * norm

    def price(self, shift: float) -> Price:
        return Price.of(as_sparse(self.shifted(shift)), True)

    def factor(self, shift: float, *, is_definite: bool) -> Operator | None:
        kind = "definite" if is_definite else "hermitian"
        factor = SparseLU(self._A.domain, as_sparse(self.shifted(shift)), kind)
        return factor if not is_definite or factor.is_definite() else None
