"""`trace`, of an operator or of a function of one: exact where that is cheap, or else by probes."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.core import memory as memory_limits
from mfree.core.checks import as_generator, check_shifts
from mfree.core.monitor import Callback, Monitor
from mfree.core.results import Estimate
from mfree.estimators.deflated import DeflatedProbing
from mfree.estimators.exchangeable import Exchange
from mfree.estimators.formed import FormingIsCheaper, columns_rival, forming_cost
from mfree.estimators.interval import (
    DEFAULT_PROBES,
    DEFAULT_PRODUCTS,
    Interval,
    conclude,
    first_batch,
    goal_for,
    half_width,
    likely_rtol,
    products_left,
    require_products,
)
from mfree.estimators.inverted import source_for
from mfree.estimators.logdet import logdet_of_hermitian
from mfree.estimators.problem import Problem
from mfree.estimators.sources import Products
from mfree.operators.base import Operator
from mfree.operators.entry import public
from mfree.operators.probes import watched
from mfree.operators.spectrum import Spectrum, known_spectrum

_FIRST_PROBES = 24
_MOST_EXCHANGED = 512
# Where the spectrum falls fast, a wrong choice of XTrace costs ten times the error.
_XTRACE_MARGIN = 1.5


@public
@serial_blas
def trace(
    A: Any,
    f: Any = None,
    *,
    shift: Any = 0,
    rtol: float | None = None,
    atol: float | None = None,
    budget: int | None = None,
    rng: Any = None,
    memory: float | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    check: bool = True,
) -> Estimate:
    """The trace of `A + shift·I`, or of `f(A + shift·I)`, with a 95% interval.

    Args:
        A: Anything square that `asoperator` takes. With `f` it must be Hermitian.
        f: `"inv"`, `"log"`, `"exp"`, `"sqrt"`, or a NumPy function of an array of eigenvalues. It
            may give several values for each, along further axes, which the result then has.
        shift: One number, or a sequence, which gives the result a leading axis.
        rtol: The goal for each value is an error of `max(rtol |value|, atol)`. With neither, it
            is 0.1%, and whatever interval the budget reaches is returned.
        atol: See `rtol`.
        budget: The most products. By default 4,096, or with `f` as many as 512 probes take.
    """
    options: dict[str, Any] = {"callback": callback, "progress": progress, "check": check}
    budget = DEFAULT_PRODUCTS if budget is None and f is None else budget
    with Monitor("trace", rtol=rtol, atol=atol, budget=budget, **options) as monitor:
        given, shifts = watched(A, monitor, square=True), check_shifts(shift)
        rng = as_generator(rng)
        if f is not None:
            problem = Problem.pose(given, f, shifts, monitor, memory)
            if (spectrum := _cheap_spectrum(problem)) is not None:
                return _summed(problem.on_spectrum(spectrum), "the known eigenvalues", monitor)
            if problem.is_for_preconditioner("log", likely_rtol(monitor)):
                return logdet_of_hermitian(given, shifts, monitor, memory, rng)
            return _of_function(problem, rng)
        offsets = shifts * given.shape[0]
        interval, magnitude, method = _of_operator(given, offsets, monitor, rng, memory)
        rounding = interval.systematic + np.spacing(np.abs(offsets))
        interval = replace(interval, value=interval.value + offsets, systematic=rounding)
        return conclude(interval, goal_for(interval.value, magnitude, monitor), method, monitor)


def _cheap_spectrum(problem: Problem) -> Spectrum | None:
    if spectrum := known_spectrum(problem.A.operator):
        return spectrum
    basis = problem.cheap_eigenbasis(0, 20 * _FIRST_PROBES)
    return basis.spectrum if basis else None


def _of_function(problem: Problem, rng: np.random.Generator) -> Estimate:
    A, monitor = problem.A, problem.monitor
    rival = problem.products_worth(forming_cost(A, problem.cubes(6), monitor, problem.memory))
    if rival > 20 * (count := first_batch(A)):
        most = DEFAULT_PROBES if monitor.budget == math.inf else math.inf
        require_products(monitor, 1)
        source = source_for(problem, rng, batches=2)
        probing = DeflatedProbing(A, source, monitor, rng, problem.memory, rival=rival, most=most)
        with suppress(FormingIsCheaper):
            interval = probing.run(count)
            method = f"{source.describe()}, {probing.describe()}"
            return conclude(interval, probing.goal(interval.value), method, monitor)
    matrix, eps = A.on_host()
    terms = problem.by_cholesky(matrix, eps) or problem.on_spectrum(Spectrum.of_matrix(matrix, eps))
    return _summed(terms, "every column", monitor)


def _summed(terms: tuple[np.ndarray, np.ndarray], origin: str, monitor: Monitor) -> Estimate:
    """From exact terms and their rounding errors."""
    values, errors = terms
    interval = Interval.exact(values.sum(axis=0), errors.sum(axis=0))
    goal = goal_for(interval.value, np.abs(values).sum(axis=0), monitor)
    return conclude(interval, goal, f"exact, from {origin}", monitor)


def _of_operator(
    A: Operator, offsets: Any, monitor: Monitor, rng: np.random.Generator, memory: Any
) -> tuple[Interval, float, str]:
    """The interval without the offsets, about the sum of the singular values, and the method."""
    space, eps = A.domain, float(np.finfo(A.dtype).eps)
    if (diagonal := A.known_diagonal()) is not None:
        magnitude = float(space.sums(space.map("abs", diagonal))[0])
        interval = Interval.exact(space.sums(diagonal)[0], 4 * eps * magnitude)
        return interval, magnitude, "exact, from the known diagonal"
    require_products(monitor, 1)
    rival = columns_rival(A, monitor)
    products, allowance = Products(A), memory_limits.allowance(memory)
    probing = DeflatedProbing(A, products, monitor, rng, allowance, rival=rival, offsets=offsets)
    if rival > 4 * _FIRST_PROBES:
        with suppress(FormingIsCheaper):
            interval, method = _by_probes(probing, products)
            return interval, probing.magnitude, method
    entries = A.diagonal_entries()
    magnitude = max(float(np.abs(entries).sum()), probing.magnitude)
    return Interval.exact(entries.sum(), 4 * eps * magnitude), magnitude, "exact, from every column"


def _by_probes(probing: DeflatedProbing, products: Products) -> tuple[Interval, str]:
    """The first batch shows whether a few singular values dominate, and so repay the algebra."""
    A, left, n = probing.A, products_left(probing.monitor), probing.space.size
    count = int(min(_FIRST_PROBES, left // 2 if left >= 8 else left))
    sample = probing.probe(count)
    interval = probing.interval()
    needed = interval.more_needed(probing.goal(interval.value))
    affordable = max(64, A.cost(count) / count / (8 * n))
    capacity = int(min(affordable, _MOST_EXCHANGED, probing.vectors // 8, 0.8 * n))
    # The skewed samples of a low rank are worth the algebra even if they seem to suffice.
    reach = min(count + max(needed, 0), left, capacity)
    if sample.ranks > 4 * reach or capacity < count or count < 4:
        return probing.run(count, sample), probing.describe()

    exchange = Exchange(A, probing.rng, sample.magnitude or 1.0)
    exchange.add(*products.latest)
    interval, method, is_finished = _exchanged(exchange, probing, capacity)
    if is_finished or probing.room() < 3 * exchange.count:
        return interval, method
    probing.require_cheaper(4 * exchange.count)
    probing.deflate(probing.space.copy(exchange.range[:]), 0.0)
    later = probing.run(count)
    return (later, probing.describe()) if later.error < interval.error else (interval, method)


def _exchanged(
    exchange: Exchange, probing: DeflatedProbing, capacity: int
) -> tuple[Interval, str, bool]:
    """Add probes up to a capacity. XTrace's products wait until they should end the run."""
    A, monitor = probing.A, probing.monitor
    while True:
        candidates = exchange.candidates()
        interval, name, _ = min(candidates, key=lambda candidate: candidate.interval.error)
        interval.record(monitor)
        goal, count, pending = probing.goal(interval.value), exchange.count, exchange.pending
        method, left = f"{name} on {count} probes", products_left(monitor)
        if monitor.exhausted or interval.is_floored(goal):
            return interval, method, True
        probing.require_cheaper(2 * monitor.products)

        spare = min((left - pending) // 2, capacity - count)  # probes that leave room for XTrace
        if 0 < pending <= left:
            projected = half_width(exchange.projected_spread(), count)
            doublings = math.log2(1 + min(pending, capacity - count) / count)
            otherwise = min(c.interval.sampling * c.gain**doublings for c in candidates)
            if _XTRACE_MARGIN * projected < otherwise and (projected <= goal or spare < 1):
                exchange.multiply_range()
                continue
        more = max(min(interval.more_needed(goal), count // 2), 8)
        more = int(min(more, spare if spare >= 1 else min(left, capacity - count)))
        if more < 1 or (name == "XTrace" and spare < 1):
            return interval, method, False
        probes = probing.space.random(more, A.dtype, probing.rng, signs=True)
        exchange.add(probes, A.times(probes))
