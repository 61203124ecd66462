"""The searches of the drop-ins, each repeated until its values are resolved."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import scipy.sparse

from mfree.core.errors import ConvergenceError, NotDefiniteError
from mfree.operators.base import Operator, real_dtype
from mfree.operators.convert import asoperator
from mfree.operators.views import View
from mfree.resolved.deflation import by_deflation, dominant
from mfree.resolved.factors import (
    by_inverse,
    entries_of,
    factors_of,
    inverted,
    lowest_by_factors,
    nearest_by_factors,
)
from mfree.resolved.found import DrownedError, Found, Options, Scale, Search
from mfree.spectral.eigh import eigh
from mfree.spectral.svd import svd

_MOST_ROUNDS = 4  # each gains about 13 digits


def _in_double(A: Any, is_hermitian: bool) -> Any:
    """A on vectors of double precision. It may answer in single precision all the same."""
    if A is None:
        return None
    dtype = np.promote_types(asoperator(A).dtype, np.float64)
    if not hasattr(A, "matvec"):
        A = A.astype(dtype) if scipy.sparse.issparse(A) else np.asarray(A, dtype)
        return (A + A.conj().T) / 2 if is_hermitian else A  # it was so only to single precision
    if isinstance(A, Operator):
        return A if A.single_precision else View(A, A.codomain, A.domain, dtype)
    with suppress(Exception):  # compiled code may refuse such a vector in any way
        if A.matvec(np.ones(A.shape[1], dtype)).dtype == dtype:
            return asoperator(A, dtype=dtype)
    return A


def _resolved(
    search: Search,
    by_factors: Callable[[Any, Any, Found, Scale, Options], Found],
    A: Any,
    M: Any,
    options: Options,
    *,
    may_deflate: bool,
    prepare: Callable[[Any], Any] = lambda A: A,
) -> Found:
    """`by_factors` may raise, or return what it was given, if it can do no better."""
    first = found = search(prepare(A), M, options)
    eps, rtol = float(np.finfo(first.values.dtype).eps), options["rtol"]
    # In a cluster, each value's bound gathers the residuals of all the others.
    asked = 2 * (1 + len(first.values) ** 0.5) * rtol
    wanted, tolerated = max(asked, eps**0.5), max(asked, eps**0.25)
    if (found.errors <= wanted * np.abs(found.values)).all():
        return found
    if eps > 1e-10:
        double = [_in_double(matrix, found.U is None) for matrix in (A, M)]
        options = options | {"rtol": max(rtol, eps)}
        with suppress(ValueError, ConvergenceError):  # a function may be single precision inside
            if real_dtype(asoperator(double[0]).dtype) == np.float64:
                found, (A, M) = search(prepare(double[0]), double[1], options), double
    A = prepare(A)
    scale = Scale.of(A, M, found)
    with suppress(ValueError, ConvergenceError):
        for _ in range(_MOST_ROUNDS):
            if (is_met := scale.resolves(found, wanted)).all():
                break
            if may_deflate and (is_large := dominant(found, is_met, scale)).any():
                other = by_deflation(search, A, M, found, is_large, scale, options)
            else:
                other = by_factors(A, M, found, scale, options)
            old, new = (np.log(each.errors + 1e-300).sum() for each in (found, other))
            if not new < old:
                break
            found = other
    if not (is_met := scale.resolves(found, tolerated)).all():
        advice = "Give A in double precision" if scale.eps > 1e-10 else "Scale A's rows and columns"
        raise DrownedError(
            f"{np.count_nonzero(~is_met)} of the {len(is_met)} values are drowned by rounding "
            f"beside ‖A‖ = {scale.norm:.1e}: they are known only to within "
            f"{found.errors[~is_met].max():.1e}. {advice}, or ask for other values.",
            found.take(is_met).in_precision_of(first),
        )
    return found.in_precision_of(first)


def resolved_svd(
    A: Any, k: int, prepare: Callable[[Any], Any] = lambda A: A, **options: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`svd(prepare(A), k)`, where `prepare` should be given A's entries in the higher precision."""
    which = options.pop("which", "largest")
    is_outer = which == "largest"

    def search(A: Any, _: None, options: Options) -> Found:
        return Found.of(svd(A, k, which=which, **options))

    def by_factors(A: Any, _: None, found: Found, scale: Scale, options: Options) -> Found:
        if is_outer:
            return found
        inverse = Found.of(svd(factors_of(A, None, 0, "general").H, k, **options))
        return inverted(inverse, 0).take(np.arange(k)[::-1])

    found = _resolved(search, by_factors, A, None, options, may_deflate=is_outer, prepare=prepare)
    return found.U, found.values, found.V.conj().T


def extreme_pairs(A: Any, k: int, M: Any, which: str, options: Options) -> Found:
    """`eigh(A, k, B=M, which=which)`, in any order."""

    def search(A: Any, M: Any, options: Options) -> Found:
        return Found.of(eigh(A, k, B=M, which=which, **options))

    def by_factors(A: Any, M: Any, found: Found, scale: Scale, options: Options) -> Found:
        if which == "smallest":
            return lowest_by_factors(A, M, found, scale, options)
        if which == "magnitude" or (entries := entries_of(A)) is None:
            return found
        found = lowest_by_factors(-entries, M, _negated(found), scale, options)
        return _negated(found)

    return _resolved(search, by_factors, A, M, options, may_deflate=True)


def _negated(found: Found) -> Found:
    return found._replace(values=-found.values)


def nearest_pairs(
    A: Any, k: int, M: Any, sigma: float, options: Options, inverse: Any = None
) -> Found:
    """`eigh(A, k, B=M, near=sigma)`, in any order. `inverse` is that of `A − sigma·M`."""
    if inverse is not None:
        found = by_inverse(inverse, k, M, sigma, options)
        tolerated = max(options["rtol"], float(np.finfo(found.values.dtype).eps) ** 0.25)
        if (found.errors <= tolerated * np.abs(found.values - sigma)).all():
            return found

    def search(A: Any, M: Any, options: Options) -> Found:
        try:
            return _nearest_directly(A, k, M, sigma, options)
        except ConvergenceError as error:
            if options["maxiter"] is None:
                with suppress(ValueError):
                    found = nearest_by_factors(A, k, M, sigma, options)
                    return found.in_precision_of(Found.of(error.result))
            raise

    def by_factors(A: Any, M: Any, found: Found, scale: Scale, options: Options) -> Found:
        with suppress(ValueError, ConvergenceError):
            other = nearest_by_factors(A, k, M, sigma, options)
            if scale.resolves(other, scale.eps**0.25).all():
                return other
        # So sigma is an eigenvalue. Beside it, the same values are nearest unless there is a tie.
        step = 1e-8 * scale.typical
        other = nearest_by_factors(A, min(2 * k, len(found.V)), M, sigma - step, options)
        return other.take(np.argsort(np.abs(other.values - sigma))[:k])

    return _resolved(search, by_factors, A, M, options, may_deflate=False)


def _nearest_directly(A: Any, k: int, M: Any, sigma: float, options: Options) -> Found:
    with suppress(NotDefiniteError):
        return Found.of(eigh(A, k, B=M, near=sigma, **options))
    try:  # a singular mass matrix, with sigma below the spectrum
        result = eigh(M, k, B=asoperator(A) - sigma * asoperator(M), **options)
    except NotDefiniteError:
        raise NotImplementedError("one of M and A − sigma·M must be positive definite") from None
    return inverted(Found.of(result), sigma)._replace(V=result.V / np.sqrt(result.w))
