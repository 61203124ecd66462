"""The singular value problem, on H(A) or through a Gram matrix."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mfree.backends.cpu import blas
from mfree.backends.cpu.threads import release_blas_for
from mfree.backends.space import Block
from mfree.core.costs import decomposition_cost
from mfree.core.monitor import Monitor
from mfree.krylov.davidson import GolubKahanDavidson
from mfree.krylov.lanczos import GolubKahan
from mfree.krylov.orthogonal import orthonormalize
from mfree.krylov.subspace import Order, Ritz, Subspace, triplets
from mfree.operators.algebra import shifted
from mfree.operators.base import Composite, Operator
from mfree.operators.derived import Gram
from mfree.operators.views import Counted
from mfree.solvers.factorised import Price, sparse_entries
from mfree.solvers.linear import lstsq
from mfree.spectral import methods
from mfree.spectral.gram_inverse import GramInverse
from mfree.spectral.lapack import eigenpairs_cost, is_partial, wanted_eigenpairs
from mfree.spectral.leading import LeadingSketch
from mfree.spectral.pairs import Pairs
from mfree.spectral.problem import Method, Problem
from mfree.spectral.target import Target


def _signed_root(squares: np.ndarray) -> np.ndarray:
    return np.copysign(np.sqrt(np.abs(squares)), squares)


class _ThroughGram(Subspace):
    """A subspace for AᴴA, whose Ritz values and residuals are told as those of triplets."""

    is_triplets = True

    def __init__(self, squared: Subspace, target: Target) -> None:
        self._squared, self._target, self.right = squared, target, squared.right
        self.is_guided, self.kept_share = squared.is_guided, squared.kept_share

    def __getattr__(self, name: str) -> Any:
        return getattr(self._squared, name)

    def step(self) -> None:
        self._squared.step()

    def ritz(self, order: Order) -> Ritz:
        self._ritz = ritz = self._squared.ritz(lambda squares: order(_signed_root(squares)))
        # Squaring leaves this much in doubt. Values are moved by it to the side that keeps bounds
        # true, and residuals below it cannot be improved here.
        noise = 8 * self._target.eps * max(self._target.norm**2, ritz.values.max())
        moved = ritz.values + {"largest": noise, "smallest": -noise}.get(self._target.which, 0)
        values = np.sqrt(np.maximum(moved, 0))
        residuals = np.maximum(ritz.residuals - noise / 2, 0) / np.maximum(
            values, noise**0.5 + 1e-300
        )
        return replace(ritz, values=values, residuals=residuals)

    def restart(self, ritz: Ritz, keep: int) -> None:
        self._squared.restart(self._ritz, keep)

    def inject(self, block: Block) -> None:
        self._squared.inject(block)

    def aim(self, ritz: Ritz, distances: np.ndarray) -> None:
        self._squared.aim(self._ritz, distances)


class _GramWithout(Composite):
    """`Aᴴ (I − UUᴴ) A`, in which large triplets leave no trace on far smaller ones."""

    def __init__(self, A: Operator, left: Block) -> None:
        super().__init__(A.domain, A.domain, A)
        self._A, self._left = A, left

    def _apply(self, x: Block, out: Block) -> None:
        image = self._A.times(x)
        self._A.codomain.project_out(self._left, image)
        self._A.apply_adjoint(image, out)


class SingularProblem(Problem):
    """A must be tall, unless its largest triplets are sought through AᴴA."""

    _PRODUCTS_EACH = 2

    def __init__(
        self,
        A: Counted,
        gram_name: str,
        route: str,
        preconditioner: Any,
        target: Target,
        monitor: Monitor,
        *arguments: Any,
    ) -> None:
        super().__init__(Counted(Gram(A.operator), monitor, 2), target, monitor, *arguments)
        self._A, self._gram_name, self._route = A, gram_name, route
        self._preconditioner, self.may_form = preconditioner, route in ("auto", "dilation")
        self.sparse_entries = 0 if target.is_outer else 2 * sparse_entries(A.operator)
        self._may_square = route == "auto" and target.is_outer and is_partial(target, A.shape[1])
        self.is_full = False  # whether LAPACK is to complete the left vectors to a square matrix
        self.all_left: Block = None
        self._factor: GramInverse | None = None

    def _by_gram(self, method: Method) -> Method:
        return replace(
            method, subspace=lambda start: _ThroughGram(method.subspace(start), self.target)
        )

    def _methods(self, has_start: bool) -> list[Method]:
        A, name, is_gram = self._A, self._gram_name, not self.may_form
        if not self.target.is_outer:
            correct = methods.corrector(self, self, self._preconditioner)
            if is_gram:
                return [self._by_gram(methods.davidson(self, name, self.M, correct))]
            return [methods.davidson(self, "H(A)", A, correct, GolubKahanDavidson)]
        squared = self._by_gram(methods.lanczos(self, name, self.M))
        if is_gram:
            return [squared]
        # H(A) keeps the left vectors, which saves a product for each and costs their storage.
        dilated = methods.lanczos(self, "H(A)", A, GolubKahan)
        is_graded = (self.target.cutoff or 1) ** 2 * self.target.rtol < 10 * self.target.eps
        is_direct = self._route == "dilation" or is_graded or self.effort.is_expensive(self.k)
        return [dilated] if is_direct else [squared, dilated]

    def _first_block(self, width: int) -> tuple[Block, str]:
        sketch = self.target.is_outer and LeadingSketch.where_it_pays(self, self._A)
        return sketch.first_block() if sketch else super()._first_block(width)

    def basis_bytes(self) -> float:
        return super().basis_bytes() * sum(self._A.shape) / sum(self.M.shape)

    def _verified(
        self, values: np.ndarray, right: Block, left: Block, images: Block | None = None
    ) -> Pairs:
        """`images` is `A · right`, if that is at hand."""
        A, dtype = self._A, self.dtype
        v, u = A.domain.as_block(right, dtype), A.codomain.as_block(left, dtype)
        images, misfits = A.times(v) if images is None else images, A.adjoint_times(u)
        A.codomain.update(images, 1, u, -values)
        A.domain.update(misfits, 1, v, -values)
        errors, forward = A.domain.norms(misfits), A.codomain.norms(images)
        return Pairs(values, right, left, misfits, errors, forward)

    def _extract(self, subspace: Subspace, ritz: Ritz, k: int) -> Pairs:
        right = subspace.right.combination(ritz.right[:, :k])
        if subspace.left is None:
            pairs = self._from_right(right)
        else:
            left = subspace.left.combination(ritz.left[:, :k])
            pairs = self._verified(ritz.values[:k], right, left)
        is_lost = (pairs.values < 0.9 * self.target.floor) & ~self.is_met(pairs)
        return self._with_null_vectors(pairs, is_lost) if is_lost.any() else pairs

    def _from_right(self, right: Block) -> Pairs:
        """The triplets of A on a span, without dividing by a value that may be zero."""
        A, space = self._A, self._A.codomain
        images = A.times(right)
        gram = space.inner(images, images)
        values = np.sqrt(gram.diagonal().real)
        crossing = np.abs(gram - np.diag(gram.diagonal()))
        is_ranked = (
            np.diff(self.target.merits(values)) <= 0
        ).all() and values.min() > 1e-9 * values.max()
        if is_ranked and (crossing <= 64 * self.target.eps * np.outer(values, values)).all():
            left = space.copy(images)
            space.scale(left, 1 / values)
            return self._verified(values, right, left, images)
        basis, _, mixing = orthonormalize(space, space.copy(images), self.rng)
        values, turn, left = triplets(mixing, self.target.order)
        right, images = A.domain.combination(right, turn), space.combination(images, turn)
        return self._verified(values, right, space.combination(basis, left), images)

    def _outside_range(self, block: Block) -> Block:
        A = self._A
        if self._factor is not None and self.target.which == "smallest":
            return self._factor.on_left(block)
        options: Any = {"rtol": self.target.floor / self.target.norm / 4, "check": False}
        options |= {"progress": False, "callback": lambda state: not self.goes_on()}
        fit = lstsq(A, A.codomain.export(block), **options)
        A.codomain.update(block, 1, A.times(A.domain.adopt(fit.x, "x")[0]), -1)
        return block

    def _with_null_vectors(self, pairs: Pairs, is_lost: np.ndarray) -> Pairs:
        """Left vectors stay in the range of A, so those of zeros need a start of their own."""
        space, columns = self._A.codomain, np.flatnonzero(is_lost)
        others = space.take_columns(pairs.left, np.flatnonzero(~is_lost))
        block = space.random(len(columns), self.dtype, self.rng)
        for _ in range(2):
            block = self._outside_range(block)
            block = orthonormalize(space, block, self.rng, others if others.shape[1] else None)[0]
        space.put_columns(pairs.left, columns, block)
        return self._verified(pairs.values, pairs.right, pairs.left)

    def _forming_price(self) -> tuple[float, float]:
        m, n = self._A.shape
        by_gram = eigenpairs_cost(self.target, n) + 2 * m * n * n
        whole = 2.5 * decomposition_cost(n) + 10 * m * n * n
        cost = self._A.forming_cost() + (by_gram if self._may_square else whole)
        numbers = 6 * m * n + 5 * n * n + 2 * m * m * self.is_full
        return cost * (1 + 1.3 * (self.dtype.kind == "c")), numbers * self.double_size

    def _by_formed_gram(self, matrix: np.ndarray) -> tuple[Pairs, np.ndarray] | None:
        """None if the wanted values reach so low that squaring spoils them."""
        k, gram = self.target.k, blas.product(matrix, matrix, adjoint=True)
        squares, vectors = wanted_eigenpairs(self.target, gram)
        squares, vectors = squares[::-1], vectors[:, ::-1]
        noise = 8 * np.finfo(float).eps * len(matrix) ** 0.5 * squares[0]
        if noise >= max(self.target.rtol, 1e-11) * squares[k - 1]:
            return None
        self.note_extreme(squares[0])
        pairs = self._from_right(self.space.basis_from_host(vectors[:, :k], self.dtype))
        values = np.sqrt(np.maximum(squares + noise, 0))
        return (pairs, values) if self.is_met(pairs).all() else None

    def _by_lapack(self) -> tuple[Pairs, np.ndarray]:
        A, matrix = self._A, self._A.on_host()[0]
        if self._may_square and (found := self._by_formed_gram(matrix)):
            return found
        release_blas_for(len(matrix))
        values, right, left = triplets(matrix, full=self.is_full)
        order = self.target.order(values)
        chosen = order[: self.target.count(values)]
        if self.is_full:
            self.all_left = A.codomain.basis_from_host(left, self.dtype)
        right = A.domain.basis_from_host(right[:, chosen], self.dtype)
        left = A.codomain.basis_from_host(left[:, chosen], self.dtype)
        return self._verified(values[chosen], right, left), values[order]

    def in_model(self, value: float) -> float:
        return value * abs(value)

    def note_extreme(self, eigenvalue: float) -> None:
        super().note_extreme(math.sqrt(eigenvalue))

    def best_merit(self) -> float:
        return math.inf if self.target.is_outer else 0.0

    def model_for_check(self, pairs: Pairs, ceiling: float) -> Operator:
        # On AᴴA, the errors of large triplets and the rounding of their squares act as values.
        blur = pairs.errors @ pairs.errors + self.target.eps * self.target.norm**2
        is_blurred = self.target.is_outer and 4 * blur > ceiling**2 - pairs.values[-1] ** 2
        return _GramWithout(self._A, pairs.left) if is_blurred else self.M

    def failure(self, found: Any) -> str:
        if not self.may_form and not self.monitor.exhausted:
            return f'{self._gram_name} loses values far below the largest. Use route="auto".'
        return super().failure(found)

    # The pencil

    def shifted(self, shift: float) -> Operator:
        # The products of AᴴA show nothing below their own rounding.
        least = 16 * self.target.eps * self.target.norm**2
        shift = shift if abs(shift) > least else -least
        return shifted(Gram(self._A.operator), -shift, self.space)

    def weighted(self, inverse: Operator) -> Operator:
        return inverse

    def lower_bound(self, lowest: float) -> float:
        return -((self.target.eps**0.75 * self.target.norm) ** 2)

    def price(self, shift: float) -> Price:
        self._gram_inverse = GramInverse(self._A.operator, shift, self.target.norm)
        return self._gram_inverse.price()

    def factor(self, shift: float, *, is_definite: bool) -> Operator:
        self._factor = self._gram_inverse
        return self._factor

    def note_lowest(self, eigenvalue: float) -> None:
        if self._factor is not None:
            self._factor.resolve(eigenvalue)
