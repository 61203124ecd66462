"""`svd` and `eigh` on the host, for callers who see no bounds.

Rounding beside ‖A‖ can drown a small value. Then the search is repeated in double precision, with
the large values deflated, or through a factorisation. What still drowns raises.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from mfree.core.errors import ConvergenceError, NotDefiniteError
from mfree.core.memory import allowance
from mfree.core.results import SVD, Eigh
from mfree.operators.base import Operator, real_dtype
from mfree.operators.convert import asoperator
from mfree.operators.diagonal import Identity
from mfree.operators.factored import LowRank
from mfree.operators.probes import definite_diagonal, norm_estimate, typical_size
from mfree.operators.stored import Dense
from mfree.operators.views import View
from mfree.solvers.factorised import Price, SparseLU, as_sparse
from mfree.spectral.eigh import eigh
from mfree.spectral.svd import svd

_MOST_ROUNDS = 4  # each gains about 13 digits
_MOST_STEPS = 3000  # on a deflated operator, which may be nothing but rounding errors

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


class _Scale(NamedTuple):
    """‖A‖ and the size of an ordinary row or column, in the values' unit; and A's precision."""

    norm: float
    typical: float
    eps: float

    @classmethod
    def of(cls, A: Any, M: Any, found: Found) -> "_Scale":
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
    by_factors: Callable[[Any, Any, Found, _Scale, Options], Found],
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
    wanted, tolerated = max(rtol, eps**0.5), max(rtol, eps**0.25)
    if (found.errors <= wanted * np.abs(found.values)).all():
        return found
    if eps > 1e-10:
        double = [_in_double(matrix, found.U is None) for matrix in (A, M)]
        options = options | {"rtol": max(rtol, eps)}
        with suppress(ValueError, ConvergenceError):  # a function may be single precision inside
            if real_dtype(asoperator(double[0]).dtype) == np.float64:
                found, (A, M) = search(prepare(double[0]), double[1], options), double
    A = prepare(A)
    scale = _Scale.of(A, M, found)
    with suppress(ValueError, ConvergenceError):
        for _ in range(_MOST_ROUNDS):
            if (is_met := scale.resolves(found, wanted)).all():
                break
            if may_deflate and (is_large := _dominant(found, is_met, scale)).any():
                other = _by_deflation(search, A, M, found, is_large, scale, options)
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


# Deflating the large values


def _dominant(found: Found, is_met: np.ndarray, scale: _Scale) -> np.ndarray:
    """Which values to deflate: none, unless it is they that drown the others."""
    sizes = np.abs(found.values)
    is_large = is_met & (sizes > (sizes + found.errors)[~is_met].max())
    return is_large & (sizes[is_large].max(initial=0) > scale.norm / 100)


def _noise(A: Operator) -> float:
    """About the Frobenius norm of what a product rounds, from how far A is from linear."""
    u, v = A.domain.random(2, A.dtype, np.random.default_rng(0)).T
    return float(np.linalg.norm(A @ np.column_stack([u, v, u + v]) @ [1, 1, -1]))


def _by_deflation(
    search: Search, A: Any, M: Any, found: Found, is_large: Any, scale: _Scale, options: Options
) -> Found:
    """What a few large entries round lies along the large vectors, and goes out with them."""
    large, rest = found.take(is_large), found.take(~is_large)
    U, V = large.V if large.U is None else large.U, large.V
    MU, MV = (vectors if M is None else asoperator(M) @ vectors for vectors in (U, V))
    deflated = (
        (Identity(len(U)) - LowRank(MU, U)) @ asoperator(A) @ (Identity(len(V)) - LowRank(V, MV))
    )
    noise, rounding = _noise(deflated), scale.eps * scale.norm
    if noise > rounding / 100 and scale._replace(typical=np.inf).resolves(found, scale.eps).all():
        return found._replace(errors=0 * found.errors)  # so the entries themselves allow no more
    # The large values keep their places, at a size that sets the search's floor near the noise.
    size = max(noise / (512 * scale.eps), 2 * (np.abs(rest.values) + rest.errors).max())
    stand_ins = size * np.sign(large.values) * np.linspace(2, 1, len(large.values))
    whole = deflated + LowRank(MU * stand_ins.astype(large.values.dtype), MV)
    view = View(whole, whole.codomain, whole.domain)
    view.trusted, view.hermitian = True, found.U is None  # the noise would fail a second probe
    other = search(view, M, options | {"maxiter": options.get("maxiter") or _MOST_STEPS})
    rest = other.take(np.sort(np.argsort(np.abs(other.values))[: len(rest.values)]))
    noise += 1e6 * scale.eps * rounding  # the large vectors' errors count to second order
    return large.joined(rest._replace(errors=rest.errors + noise))


# Factorising


def _entries(A: Any) -> Any:
    """A CSR array in double precision, or None."""
    operator = asoperator(A)
    if isinstance(operator, Dense):
        operator = asoperator(scipy.sparse.csr_array(operator.array))
    return as_sparse(operator)


def _factors(A: Any, M: Any, sigma: float, kind: str) -> SparseLU:
    matrix = _entries(A)
    if matrix is not None and sigma:
        mass = scipy.sparse.eye_array(matrix.shape[0]) if M is None else _entries(M)
        matrix = None if mass is None else matrix - sigma * mass
    if matrix is None or matrix.shape[0] != matrix.shape[1]:
        raise ValueError("only a square matrix with entries has factors")
    if not Price.of(matrix, kind != "general").fits(allowance(None), matrix.dtype):
        raise ValueError("the factors would not fit in memory")
    return SparseLU(asoperator(A).domain, matrix, kind)


def _inverted(found: Found, sigma: float) -> Found:
    """From the inverse's values. The errors are small beside the distance to sigma, not ‖A‖."""
    sizes = np.abs(found.values)
    with np.errstate(all="ignore"):
        errors = 1 / np.maximum(sizes - found.errors, 0) - 1 / sizes
        return found._replace(values=sigma + 1 / found.values, errors=errors)


def _by_inverse(inverse: Any, k: int, M: Any, sigma: float, options: Options) -> Found:
    inverse = asoperator(inverse)
    A = inverse if M is None else asoperator(M) @ inverse @ asoperator(M)
    return _inverted(Found.of(eigh(A, k, B=M, which="magnitude", **options)), sigma)


def _lowest_by_factors(A: Any, M: Any, found: Found, scale: _Scale, options: Options) -> Found:
    """The nearest to a shift that is below them all, as definite factors show."""
    start = max((found.values - 2 * found.errors).min(), 0)
    for sigma in start - scale.typical * 10.0 ** np.array([-6, -2, 0, 1, 2, 4]):
        if (factors := _factors(A, M, sigma, "definite")).is_definite():
            return _by_inverse(factors, len(found.values), M, sigma, options)
    raise NotDefiniteError("no shift below the spectrum was found")


def _nearest_by_factors(A: Any, k: int, M: Any, sigma: float, options: Options) -> Found:
    return _by_inverse(_factors(A, M, sigma, "hermitian"), k, M, sigma, options)


# The three searches


def resolved_svd(
    A: Any, k: int, prepare: Callable[[Any], Any] = lambda A: A, **options: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`svd(prepare(A), k)`, where `prepare` should be given A's entries in the higher precision."""
    which = options.pop("which", "largest")
    is_outer = which == "largest"

    def search(A: Any, _: None, options: Options) -> Found:
        return Found.of(svd(A, k, which=which, **options))

    def by_factors(A: Any, _: None, found: Found, scale: _Scale, options: Options) -> Found:
        if is_outer:
            return found
        inverse = Found.of(svd(_factors(A, None, 0, "general").H, k, **options))
        return _inverted(inverse, 0).take(np.arange(k)[::-1])

    found = _resolved(search, by_factors, A, None, options, may_deflate=is_outer, prepare=prepare)
    return found.U, found.values, found.V.conj().T


def extreme_pairs(A: Any, k: int, M: Any, which: str, options: Options) -> Found:
    """`eigh(A, k, B=M, which=which)`, in any order."""

    def search(A: Any, M: Any, options: Options) -> Found:
        return Found.of(eigh(A, k, B=M, which=which, **options))

    def by_factors(A: Any, M: Any, found: Found, scale: _Scale, options: Options) -> Found:
        if which == "smallest":
            return _lowest_by_factors(A, M, found, scale, options)
        if which == "magnitude" or (entries := _entries(A)) is None:
            return found
        found = _lowest_by_factors(-entries, M, _negated(found), scale, options)
        return _negated(found)

    return _resolved(search, by_factors, A, M, options, may_deflate=True)


def _negated(found: Found) -> Found:
    return found._replace(values=-found.values)


def nearest_pairs(
    A: Any, k: int, M: Any, sigma: float, options: Options, inverse: Any = None
) -> Found:
    """`eigh(A, k, B=M, near=sigma)`, in any order. `inverse` is that of `A − sigma·M`."""
    if inverse is not None:
        found = _by_inverse(inverse, k, M, sigma, options)
        tolerated = max(options["rtol"], float(np.finfo(found.values.dtype).eps) ** 0.25)
        if (found.errors <= tolerated * np.abs(found.values - sigma)).all():
            return found

    def search(A: Any, M: Any, options: Options) -> Found:
        try:
            return _nearest_directly(A, k, M, sigma, options)
        except ConvergenceError as error:
            if options["maxiter"] is None:
                with suppress(ValueError):
                    found = _nearest_by_factors(A, k, M, sigma, options)
                    return found.in_precision_of(Found.of(error.result))
            raise

    def by_factors(A: Any, M: Any, found: Found, scale: _Scale, options: Options) -> Found:
        with suppress(ValueError, ConvergenceError):
            other = _nearest_by_factors(A, k, M, sigma, options)
            if scale.resolves(other, scale.eps**0.25).all():
                return other
        # So sigma is an eigenvalue. Beside it, the same values are nearest unless there is a tie.
        step = 1e-8 * scale.typical
        other = _nearest_by_factors(A, min(2 * k, len(found.V)), M, sigma - step, options)
        return other.take(np.argsort(np.abs(other.values - sigma))[:k])

    return _resolved(search, by_factors, A, M, options, may_deflate=False)


def _nearest_directly(A: Any, k: int, M: Any, sigma: float, options: Options) -> Found:
    with suppress(NotDefiniteError):
        return Found.of(eigh(A, k, B=M, near=sigma, **options))
    try:  # a singular mass matrix, with sigma below the spectrum
        result = eigh(M, k, B=asoperator(A) - sigma * asoperator(M), **options)
    except NotDefiniteError:
        raise NotImplementedError("one of M and A − sigma·M must be positive definite") from None
    return _inverted(Found.of(result), sigma)._replace(V=result.V / np.sqrt(result.w))
