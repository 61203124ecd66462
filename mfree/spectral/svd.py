"""`svd`: singular triplets with bounds."""

from typing import Any

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.core.checks import as_generator, check_choice, check_count, check_real
from mfree.core.monitor import Callback, Monitor
from mfree.core.results import SVD, Eigh
from mfree.lowrank.nystrom import Nystrom
from mfree.operators.base import real_dtype
from mfree.operators.entry import public
from mfree.operators.probes import normalised, require_adjoint, watched
from mfree.operators.views import Counted
from mfree.spectral.bounds import bounds
from mfree.spectral.methods import given_block
from mfree.spectral.pairs import fixed_phases
from mfree.spectral.singular import SingularProblem
from mfree.spectral.target import Target


@public
@serial_blas
def svd(
    A: Any,
    k: int | None = None,
    *,
    which: str = "largest",
    near: float | None = None,
    cutoff: float | None = None,
    route: str = "auto",
    form: str = "thin",
    start: Any = None,
    uncertainty: float = 0,
    rtol: float | None = None,
    maxiter: int | None = None,
    rng: Any = None,
    memory: float | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    check: bool = True,
) -> SVD:
    """Singular triplets of `A`, with their multiplicity and with error bounds.

    Args:
        A: Anything that `asoperator` takes. A callable needs its adjoint.
        k: How many triplets. By default all `min(m, n)`. With `cutoff`, the most.
        which: `"largest"` or `"smallest"`.
        near: Find the values nearest to this number instead.
        cutoff: Find all values above this fraction of the largest.
        route: `"dilation"` works on H(A), `"gram"` on AᴴA and `"cogram"` on AAᴴ. The last two lose
            values far below the largest. `"auto"` may start on one, and finishes on H(A) if needed.
        form: With no `k`: `"thin"`; `"compact"`, which stops at the numerical rank; or `"full"`,
            with square `U` and `Vh`.
        start: An earlier `SVD`, an `(n, j)` array of guesses at the right vectors, or
            `nystrom(Gram(A), rank)`. For small and interior values that is the preconditioner.
        uncertainty: A bound on the norm of A's own error. The bounds then hold for the true matrix.
        rtol: A triplet has converged when its residual is below `rtol` times its own value, or at
            rounding level. By default `sqrt(eps)`.
        maxiter: The most steps, beyond those that it takes to have `k` triplets at all.
    """
    options: dict[str, Any] = {"callback": callback, "progress": progress, "check": check}
    with Monitor("svd", rtol=rtol, maxiter=maxiter, **options) as monitor:
        operator, generator = watched(A, monitor), as_generator(rng)
        (m, n), dtype = operator.shape, operator.dtype
        target = _target(operator, monitor, k, which, near, cutoff, form)
        uncertainty = check_real(uncertainty, "uncertainty", minimum=0)
        check_choice(route, "route", ["auto", "dilation", "gram", "cogram"])
        # On a wide matrix, the n − m structural zeros would pass for singular values.
        is_flipped = m < n
        if route in ("gram", "cogram") and (target.is_outer or m == n):
            is_flipped = route == "cogram"
        guess, preconditioner = _from_start(operator, start, target, is_flipped)
        unprobed = monitor.products
        require_adjoint(operator, monitor)
        probes = monitor.products - unprobed
        operator, unit, target.norm = normalised(operator)
        target.near /= unit
        if not target.norm:
            unit, target.norm = 0.0, 1.0

        tall = operator.replaced(operator.operator.H) if is_flipped else operator
        arguments = target, monitor, generator, memory
        name = "AAᴴ" if is_flipped else "AᴴA"
        problem = SingularProblem(tall, name, route, preconditioner, *arguments)
        problem.is_full, problem.dimension = form == "full", min(m, n)
        what = f"an SVD with {target.k} triplets" if form == "thin" else f"the {form} SVD"
        must_search = (route != "auto" or start is not None) and form != "full"
        must_search &= not (problem.may_form and target.k == problem.k == min(m, n))
        found = problem.solve(guess, what, must_search=must_search)

        pairs, weyl = found.pairs, uncertainty / (unit or 1)
        value_bounds, angle_bounds = bounds(found.evidence, target, weyl, float(m == n))
        kept = np.argsort(-pairs.values[: target.above_cutoff(pairs.values)], kind="stable")
        U, V = pairs.left, pairs.right
        U, V = tall.codomain.take_columns(U, kept), tall.domain.take_columns(V, kept)
        if problem.is_full:
            U = problem.all_left
        U, V = (V, U) if is_flipped else (U, V)
        phases = fixed_phases(operator.domain, V) if V.shape[1] else np.ones(0)
        operator.codomain.scale(U, np.append(phases, np.ones(m))[: U.shape[1]])
        operator.domain.scale(V, phases)
        result = SVD(
            U=operator.codomain.export(U),
            s=operator.domain.export_values((pairs.values[kept] * unit).astype(real_dtype(dtype))),
            Vh=operator.domain.export_adjoint(V),
            residuals=pairs.residuals[kept] * unit,
            value_bounds=value_bounds[kept] * unit if unit else np.full(len(kept), uncertainty),
            angle_bounds=angle_bounds[kept],
            converged=problem.has_converged(found),
            method=found.method,
            check_products=monitor.products - found.products_to_reach + probes,
            **monitor.report(),
        )
        return monitor.conclude(result, lambda: problem.failure(found))


def _target(
    A: Counted, monitor: Monitor, k: Any, which: Any, near: Any, cutoff: Any, form: Any
) -> Target:
    (m, n), eps = A.shape, float(np.finfo(A.dtype).eps)
    check_choice(which, "which", ["largest", "smallest"])
    if check_choice(form, "form", ["thin", "compact", "full"]) != "thin":
        if k is not None or cutoff is not None or near is not None or which != "largest":
            raise ValueError(
                f'form="{form}" holds every triplet: leave out k, which, near and cutoff'
            )
        cutoff = max(m, n) * eps if form == "compact" else None
    if near is not None and which != "largest":
        raise ValueError("give which or near, not both")
    if cutoff is not None and (near is not None or which != "largest"):
        raise ValueError("cutoff keeps the largest values, so it goes with neither which nor near")
    if cutoff is not None and not check_real(cutoff, "cutoff", minimum=0) < 1:
        raise ValueError(f"cutoff is a fraction of the largest value, so below 1, not {cutoff}")
    k = min(m, n) if k is None else check_count(k, "k", minimum=1)
    if k > min(m, n):
        raise ValueError(f"k is {k}, but a {m} × {n} matrix has {min(m, n)} singular values")
    if near is not None:
        which = "near" if check_real(near, "near", minimum=0) else "smallest"
    which = "largest" if k == min(m, n) else which
    return Target(which, k, monitor.relative_tolerance(A.dtype), eps, float(near or 0), cutoff)


def _from_start(A: Counted, start: Any, target: Target, is_flipped: bool) -> tuple[Any, Any]:
    """The first block on the side that is searched, and the choice of a preconditioner."""
    if start is None:
        return None, "auto"
    if isinstance(start, Nystrom) and not target.is_outer:
        if start.shape[0] != min(A.shape):
            needed = "AAᴴ" if is_flipped else "AᴴA"
            raise ValueError(f"start must approximate {needed}, the smaller Gram matrix")
        return None, start
    if isinstance(start, SVD):
        vectors = start.U if is_flipped else start.Vh.conj().T
        return given_block(A.H if is_flipped else A, vectors, min(A.shape)), "auto"
    if isinstance(start, Eigh):
        start = start.V
    block = given_block(A, start.U if isinstance(start, Nystrom) else start, min(A.shape))
    return A.times(block) if is_flipped else block, "auto"
