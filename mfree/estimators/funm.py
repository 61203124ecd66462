"""`funm_multiply`: a function of a Hermitian matrix times vectors."""

import math
from typing import Any

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.backends.space import Block
from mfree.core.checks import as_generator, check_finite, check_real
from mfree.core.monitor import Callback, Monitor
from mfree.core.results import FunctionProduct
from mfree.estimators.formed import FormingIsCheaper
from mfree.estimators.interval import products_left, require_products
from mfree.estimators.inverted import Solves
from mfree.estimators.lanczos_run import LanczosRun
from mfree.estimators.problem import Problem
from mfree.estimators.suspects import Scout
from mfree.operators.entry import public
from mfree.operators.probes import watched
from mfree.solvers.solver import callable_options

_USUAL_STEPS = 60


@public
@serial_blas
def funm_multiply(
    A: Any,
    f: Any,
    b: Any,
    *,
    shift: float = 0,
    rtol: float | None = None,
    budget: int | None = None,
    memory: float | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    check: bool = True,
) -> FunctionProduct:
    """`f(A + shift·I) b` for a Hermitian `A`, with an estimate of its error.

    Args:
        A: Anything that `asoperator` takes.
        f: A NumPy function of the eigenvalues, or `"inv"`, `"log"`, `"exp"` or `"sqrt"`.
        b: A vector, or a block of them.
        rtol: For each column's error, relative to its own norm. By default `sqrt(eps)`.
        budget: The most products.
        memory: A Lanczos basis that exceeds it is not kept, but made twice.
    """
    options: dict[str, Any] = {"callback": callback, "progress": progress, "check": check}
    with Monitor("funm_multiply", rtol=rtol, budget=budget, **options) as monitor:
        given = watched(A, monitor, square=True, **callable_options(A, b))
        space = given.domain
        block, form = space.adopt(b, "b")
        check_finite(lengths := space.norms(block), "b")
        problem = Problem.pose(given, f, check_real(shift, "shift"), monitor, memory)
        dtype, live = problem.single_valued_dtype(block.dtype), np.flatnonzero(lengths)
        tolerance, eps = monitor.relative_tolerance(dtype), float(np.finfo(dtype).eps)
        x, errors = space.zeros(len(lengths), dtype), np.zeros(len(lengths))
        is_met, method, is_at_rounding = True, "b is zero", False
        if len(live):
            require_products(monitor, len(live))
            start = space.as_block(block, dtype)
            start = start if len(live) == len(lengths) else space.take_columns(start, live)
            route = _by_solves if problem.is_for_preconditioner("inv", tolerance) else _by_lanczos
            try:
                found = _by_eigenbasis(problem, start, tolerance) or route(
                    problem, start, tolerance
                )
                images, absolute, method, is_at_rounding = found
            except FormingIsCheaper:
                images, absolute = _by_eigenpairs(problem, start)
                method, is_at_rounding = "exact, from every column", True
            if not np.isfinite(norms := space.norms(images)).all():
                raise ValueError(f"f(A) b overflows {dtype}")
            space.put_columns(x, live, images)
            with np.errstate(over="ignore"):
                errors[live] = absolute / np.maximum(norms, np.finfo(np.float64).tiny)
            is_met = bool(errors.max() <= tolerance)
            if not is_met and is_at_rounding and rtol is None and errors.max() <= eps**0.25:
                is_met, method = True, f"{method}, stopped at rounding level"
        result = FunctionProduct(
            x=space.export(x, form),
            error=errors[0] if form in ("vector", "image") else errors,
            converged=is_met,
            method=method,
            **monitor.report(),
        )
        remedy = (
            f"Rounding in {dtype} limits it: loosen rtol."
            if is_at_rounding
            else "Loosen rtol, raise budget, or shift the spectrum away from where f is not smooth."
        )
        return monitor.conclude(
            result, lambda: f"the error is {errors.max():.1e} ({method}). {remedy}"
        )


def _by_lanczos(
    problem: Problem, block: Block, tolerance: float
) -> tuple[Block, np.ndarray, str, bool]:
    """f(A) times a block, each column's error, the method, and whether the run has settled."""
    space = problem.A.domain
    scout = Scout(problem.A, problem.f, block.dtype)
    run = LanczosRun(problem, block, keeps_basis=True, scout=scout)
    errors = run.settle_images(lambda norms: tolerance * norms)
    images, stray = run.images(), run.stray_rounding()
    method, has_settled, products = run.describe(), run.has_settled, problem.monitor.products
    del run  # with its basis
    goals = tolerance * space.norms(images)
    is_decisive = (errors + stray > goals) & (stray > errors / 10)
    if has_settled and is_decisive.any() and products_left(problem.monitor) >= products:
        # Zeros and grading often keep rounding off that eigenvector. Only a second run can tell.
        again = LanczosRun(problem, block, keeps_basis=True, scout=scout, stretch=0.7)
        explained = errors + again.settle_images(lambda norms: tolerance * norms)
        if again.has_settled:
            # One difference may happen to be small, hence the margin.
            space.update(difference := again.images(), 1, images, -1)
            stray = np.minimum(stray, 100 * np.maximum(space.norms(difference) - explained, 0))
            method += ", checked by a second run"
    return images, errors + stray, method, has_settled


def _by_solves(
    problem: Problem, block: Block, tolerance: float
) -> tuple[Block, np.ndarray, str, bool]:
    solves, budget = Solves(problem, as_generator(None), batches=1), problem.monitor.budget
    images, errors = solves.images(block, lambda norms: tolerance * norms)
    return images, errors, solves.describe(), budget == math.inf and not problem.monitor.stopped


def _by_eigenbasis(
    problem: Problem, block: Block, tolerance: float
) -> tuple[Block, np.ndarray, str, bool] | None:
    """None too where f is huge on eigenvectors that the block may lack, as Lanczos would find."""
    space, columns = problem.A.domain, block.shape[1]
    if (basis := problem.cheap_eigenbasis(2 * columns, _USUAL_STEPS * columns)) is None:
        return None
    try:
        values, rounding = problem.on_spectrum(basis.spectrum)
    except ValueError:
        return None
    b = space.copy(block, problem.double_dtype(block.dtype))
    dtype = b.dtype if values.dtype.kind == "c" else problem.double_dtype(problem.A.dtype)
    with np.errstate(all="ignore"):
        images, moved = (basis.with_values(own, dtype).times(b) for own in (values, rounding))
        stray = 32 * np.finfo(b.dtype).eps * np.abs(values).max() * space.norms(b)
        images = space.as_block(images, block.dtype)
    norms = space.norms(images)
    errors = space.norms(moved) + stray + np.finfo(block.dtype).eps * norms
    is_met = (errors <= tolerance * norms).all()
    return (images, errors, "exact, from the known eigenvectors", True) if is_met else None


def _by_eigenpairs(problem: Problem, block: Block) -> tuple[Block, np.ndarray]:
    """f(A) times a block, and the rounding error of each column."""
    matrix, eps = problem.A.on_host()
    space, (vectors, values, errors) = problem.A.domain, problem.by_eigenpairs(matrix, eps)
    along = vectors.conj().T @ space.rows(block, np.arange(space.size))
    rounding = errors + 8 * np.finfo(block.dtype).eps * np.abs(values)
    images = space.from_host(vectors @ (values[:, None] * along), block.dtype)
    # The eigenvectors themselves are only known to within eps.
    stray = 4 * eps * np.abs(values).max() * space.norms(block)
    return images, np.hypot.reduce(rounding[:, None] * np.abs(along)) + stray
