"""`diagonal`, of an operator or of a function of one, with an interval for each entry.

With signs z, the mean of conj(z) ∘ Bz is B's diagonal. Where a few eigenvalues dominate, their
directions Q are deflated: diag B = diag(BQQᴴ) + diag(B(I − QQᴴ)), and only the last is sampled.
"""

import math
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.backends.space import Block
from mfree.core import memory as memory_limits
from mfree.core.checks import as_generator, check_real
from mfree.core.monitor import Callback, Monitor
from mfree.core.results import Estimate
from mfree.estimators.deflated import deflation_pays
from mfree.estimators.formed import FormingIsCheaper, columns_rival, forming_cost, may_form
from mfree.estimators.interval import (
    DEFAULT_PROBES,
    DEFAULT_PRODUCTS,
    Interval,
    RowSums,
    conclude,
    goal_for,
    next_batch,
    products_left,
    require_products,
)
from mfree.estimators.inverted import Solves, source_for
from mfree.estimators.problem import Problem
from mfree.estimators.sources import Quadratures, outlying, size_and_rank
from mfree.krylov.basis import Basis
from mfree.operators.algebra import shifted
from mfree.operators.base import Operator
from mfree.operators.eigenbasis import Eigenbasis
from mfree.operators.entry import public
from mfree.operators.probes import is_hermitian, watched
from mfree.operators.spectrum import Spectrum

_DOUBLE = np.dtype(np.float64)
_FIRST_PROBES, _USUAL_PRODUCTS = 24, 5000
_TRUNCATION = 0.05  # of the goal: low, since it may gather in a few entries


@public
@serial_blas
def diagonal(
    A: Any,
    f: Any = None,
    *,
    shift: float = 0,
    rtol: float | None = None,
    atol: float | None = None,
    budget: int | None = None,
    rng: Any = None,
    memory: float | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    check: bool = True,
) -> Estimate:
    """The diagonal of `A + shift·I`, or of `f(A + shift·I)`, with a 95% interval for each entry.

    Args:
        A: Anything square that `asoperator` takes. With `f` it must be Hermitian.
        f: A NumPy function of the eigenvalues, or `"inv"`, `"log"`, `"exp"` or `"sqrt"`.
        rtol: The goal is `rms(error) ≤ max(rtol · rms(value), atol)`. With neither, it is 0.1%,
            and whatever intervals the budget reaches are returned.
        atol: See `rtol`.
        budget: The most products. By default 4,096, or with `f` as many as 512 probes take.
    """
    options: dict[str, Any] = {"callback": callback, "progress": progress, "check": check}
    budget = DEFAULT_PRODUCTS if budget is None and f is None else budget
    with Monitor("diagonal", rtol=rtol, atol=atol, budget=budget, **options) as monitor:
        given, shift = watched(A, monitor, square=True), check_real(shift, "shift")
        if f is None:
            problem, whole = None, given.replaced(shifted(given.operator, shift, given.domain))
            if (known := whole.known_diagonal()) is not None:
                return _exact(whole, known, None, "exact, from the known diagonal", monitor)
            rival = columns_rival(whole, monitor)
        else:
            problem = Problem.pose(given, f, shift, monitor, memory)
            whole, dtype = problem.A, problem.single_valued_dtype(problem.A.dtype)
            if basis := problem.cheap_eigenbasis(2, _USUAL_PRODUCTS):
                found = _by_eigenbasis(problem, basis)
                return _from_host(problem, dtype, *found, "exact, from the known eigenvectors")
            cost = forming_cost(whole, problem.cubes(12), monitor, problem.memory)
            rival = 0 if whole.is_diagonal else problem.products_worth(cost)
        probing = _Probing(whole, problem, monitor, as_generator(rng), memory)
        if rival > 4 * _FIRST_PROBES * probing.depth:
            with suppress(FormingIsCheaper):
                return probing.run(rival)
        if problem is not None:
            return _from_host(problem, dtype, *_formed(problem), "exact, from every column")
        block = whole.domain.from_host(whole.diagonal_entries()[:, None], whole.dtype)
        return _exact(whole, block, None, "exact, from every column", monitor)


def _from_host(
    problem: Problem, dtype: np.dtype, values: np.ndarray, errors: np.ndarray, method: str
) -> Estimate:
    A = problem.A
    block = A.domain.from_host(values[:, None], dtype)
    return _exact(A, block, A.domain.from_host(errors[:, None], _DOUBLE), method, problem.monitor)


def _by_eigenbasis(problem: Problem, basis: Eigenbasis) -> tuple[np.ndarray, np.ndarray]:
    """The diagonal and its rounding errors."""
    values, errors = problem.on_spectrum(basis.spectrum)
    stray = 8 * np.finfo(float).eps * np.abs(values).max()
    return basis.diagonal(values), basis.diagonal(errors) + stray


def _formed(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The diagonal and its rounding errors."""
    A = problem.A
    if A.is_diagonal:
        entries = A.diagonal_entries().real
        return problem.on_spectrum(Spectrum(entries, np.finfo(A.dtype).eps * np.abs(entries)))
    matrix, eps = A.on_host()
    if found := problem.by_cholesky(matrix, eps):
        return found
    vectors, values, errors = problem.by_eigenpairs(matrix, eps)
    weights = np.abs(vectors) ** 2
    return weights @ values, weights @ errors + 8 * eps * np.abs(values).max()


def _rms(A: Operator, column: Block) -> float:
    return float(A.domain.norms(column)[0]) / math.sqrt(A.shape[0])


def _result(
    A: Operator, value: Block, error: Block, summary: Interval, method: str, monitor: Monitor
) -> Estimate:
    space, goal = A.domain, goal_for(summary.value, 0.0, monitor)
    error = space.copy(error, np.finfo(value.dtype).dtype)
    fields = {"value": space.export(value, "image"), "error": space.export(error, "image")}
    return conclude(summary, goal, method, monitor, **fields)


def _exact(
    A: Operator, value: Block, error: Block | None, method: str, monitor: Monitor
) -> Estimate:
    space = A.domain
    rounding = space.copy(space.map("abs", value), _DOUBLE)
    space.scale(rounding, 4 * float(np.finfo(value.dtype).eps))
    if error is not None:
        space.update(rounding, 1, error, 1)
    summary = Interval.exact(_rms(A, value), _rms(A, rounding))
    return _result(A, value, rounding, summary, method, monitor)


class _Probing:
    """Samples the diagonal of B, which is A or f(A)."""

    def __init__(
        self,
        A: Operator,
        problem: Problem | None,
        monitor: Monitor,
        rng: np.random.Generator,
        memory: Any,
    ) -> None:
        self.A, self.space, self.problem = A, A.domain, problem
        self.monitor, self.rng = monitor, rng
        self.dtype = A.dtype if problem is None else problem.single_valued_dtype(A.dtype)
        self.depth = 1 if problem is None else 8  # the products that a column takes
        self._vectors = int(memory_limits.allowance(memory) / (A.shape[0] * self.dtype.itemsize))
        self._columns_left = DEFAULT_PROBES if monitor.budget == math.inf else math.inf
        self._basis = Basis(self.space, 0, self.dtype, rng)
        self._sums = RowSums(self.space, self.dtype)
        self._known = self.space.zeros(1, self._sums.mean.dtype)
        self._complement = self.space.constant(1, self.dtype)  # the diagonal of I − QQᴴ
        self._goal = 0.0
        # Root mean square errors: of the known part, and summed over the samples.
        self._known_error = self._sample_errors = 0.0

    @cached_property
    def _source(self) -> Solves | Quadratures | None:
        return None if self.problem is None else source_for(self.problem, self.rng, batches=8)

    def _room(self) -> float:
        return min(self._columns_left, products_left(self.monitor) // self.depth)

    def _images(self, block: Block, share: float) -> tuple[Block, float]:
        """With the sum of the columns' root mean square errors, each within a share of the goal."""
        space, root = self.space, math.sqrt(self.space.size)
        self._columns_left -= block.shape[1]
        if self._source is None:
            images = self.A.times(block)
            errors = 4 * np.finfo(self.dtype).eps * space.norms(images)
        else:

            def allowed(norms: np.ndarray) -> Any:
                # Until a first batch has shown the diagonal's size, take it for a tenth of a row's.
                return share * root * (self._goal or goal_for(norms / root / 10, 0, self.monitor))

            images, errors = self._source.images(block, allowed)
            self.depth = self._source.depth
        return images, float(errors.sum()) / root

    def _probe(self, count: int) -> tuple[Block, Block]:
        """Add samples. Returns the deflated probes and their images, less the identity's part."""
        space = self.space
        probes = space.random(count, self.dtype, self.rng, signs=True)
        rest = space.copy(probes)
        if self._basis.count:
            space.project_out(self._basis[:], rest)
        images, errors = self._images(rest, _TRUNCATION)
        self._sample_errors += errors
        # The identity's part is known, and off the diagonal of I − QQᴴ it would only add noise.
        mean = space.dots(rest, images).sum() / space.dots(rest, rest).sum()
        space.update(images, 1, rest, -mean)
        samples = space.entrywise(space.map("conj", probes), images)
        space.combine(self._complement, np.full((1, count), mean), samples, 1, 1)
        self._sums.add(samples)
        return rest, images

    def _deflate(self, directions: Block) -> None:
        space, old, count = self.space, self._basis.count, directions.shape[1]
        self._basis.extend(directions)
        new = space.as_block(self._basis[old:], self.dtype)
        # A unit vector's entries are about 1/√n, and so they scale its image's error.
        root = math.sqrt(space.size)
        images, errors = self._images(new, _TRUNCATION * root / count / 4)
        terms = space.copy(space.entrywise(space.map("conj", new), images), self._known.dtype)
        space.combine(terms, np.ones((count, 1)), self._known, 1, 1)
        space.update(self._complement, 1, space.copy(space.row_squares(new), self.dtype), -1)
        self._known_error += errors / root
        self._sums, self._sample_errors = RowSums(space, self.dtype), 0.0

    def run(self, rival: float) -> Estimate:
        A, space, monitor, n = self.A, self.space, self.monitor, self.space.size
        may_deflate = self.problem is not None or (self._room() > 64 and is_hermitian(A, monitor))
        require_products(monitor, 1)
        count, widest = _FIRST_PROBES, max(self._vectors // 12, 4)
        earlier = None
        while True:
            count = max(int(min(count, widest, self._room())), 1)
            probes, images = self._probe(count)
            size, rank = size_and_rank(space, space.copy(images))
            value, error, done = space.copy(self._sums.mean), self._sums.error(), self._sums.count
            space.update(value, 1, self._known, 1)
            systematic = self._known_error + self._sample_errors / done
            summary = Interval(_rms(A, value), _rms(A, error), systematic, done)
            monitor.record(summary.relative_error)
            self._goal, room = goal_for(summary.value, 0.0, monitor), self._room()
            if monitor.stopped or room < 1 or summary.is_floored(self._goal):
                if earlier and summary.is_spoilt_since(earlier[0]):
                    summary, value, error = earlier
                break
            earlier = summary, value, error
            needed = summary.more_needed(self._goal)
            # What lies on the diagonal costs signs nothing, and must not call for deflation.
            is_spread = size / math.sqrt(n) < summary.sampling * math.sqrt(done)
            fits = self._basis.count + count <= min(self._vectors // 4, n // 2)
            pays = deflation_pays(count, rank, 1, done, min(needed, room))
            if may_deflate and is_spread and fits and pays and monitor.products < rival:
                self._deflate(outlying(space, probes, images))
                count, earlier = max(count, self._basis.count // 2), None
            elif needed * self.depth >= rival and may_form(A, monitor):
                raise FormingIsCheaper
            else:
                count = next_batch(needed, done, widest)
        space.update(error, 1, space.constant(summary.systematic, _DOUBLE), 1)
        deflation = f", after deflating {self._basis.count} directions" if self._basis.count else ""
        route = f"{self._source.describe()}, " if self._source else ""
        method = f"{route}{summary.count} random sign probes{deflation}"
        return _result(A, space.copy(value, self.dtype), error, summary, method, monitor)
