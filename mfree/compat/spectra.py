"""`svds` and `eigsh`."""

from typing import Any

import numpy as np
from scipy.sparse.linalg import ArpackNoConvergence

import mfree
from mfree.core.checks import as_floats, check_choice, check_real
from mfree.resolved.found import DrownedError, Found
from mfree.resolved.searches import extreme_pairs, nearest_pairs, resolved_svd

_ENDS = {"LM": "magnitude", "LA": "largest", "SA": "smallest"}


def _whole(value: Any, name: str, least: int) -> int:
    if int(value) != value or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    return int(value)


def _options(k: int, ncv: Any, tol: Any, v0: Any, maxiter: Any, rng: Any, sizes: Any) -> Any:
    """`ncv` and `v0` only steer SciPy's search, so they are checked and then left out."""
    if v0 is not None and as_floats(v0, "v0").shape not in [(size,) for size in sizes]:
        raise ValueError(f"v0 has shape {np.shape(v0)}, but A needs ({min(sizes)},)")
    ncv = max(2 * k + 1, 20) if ncv is None else _whole(ncv, "ncv", k + 1)
    if isinstance(rng, np.random.RandomState):
        rng = rng.randint(1 << 31)
    # One of ARPACK's iterations is a restart cycle.
    steps = None if maxiter is None else _whole(maxiter, "maxiter", 1) * ncv
    return {"rtol": check_real(tol, "tol", minimum=0), "maxiter": steps, "rng": rng}


def _unconverged(error: mfree.ConvergenceError, rtol: float) -> ArpackNoConvergence:
    """SciPy's exception, which holds the pairs that have converged."""
    found = error.result
    if not isinstance(error, DrownedError):
        found, residuals = Found.of(error.result), error.result.residuals
        sizes = np.abs(found.values)
        found = found.take(residuals <= max(rtol, 1024 * np.finfo(sizes.dtype).eps) * sizes)
    values = found.values if found.U is None else found.values**2
    return ArpackNoConvergence(str(error).split(" The best result")[0], values, found.V)


def svds(
    A: Any,
    k: int = 6,
    ncv: int | None = None,
    tol: float = 0,
    which: str = "LM",
    v0: Any = None,
    maxiter: int | None = None,
    return_singular_vectors: bool | str = True,
    solver: str = "arpack",
    rng: Any = None,
    options: Any = None,
    *,
    random_state: Any = None,
) -> Any:
    """Singular triplets as `scipy.sparse.linalg.svds` returns them, with `s` ascending."""
    solver = check_choice(str(solver).lower(), "solver", ["arpack", "lobpcg", "propack"])
    is_largest = check_choice(str(which).upper(), "which", ["LM", "SM"]) == "LM"
    if return_singular_vectors not in (True, False, "u", "vh"):
        raise ValueError('return_singular_vectors must be True, False, "u" or "vh"')
    if options:
        raise NotImplementedError("options is for SciPy's own solvers")
    if rng is not None and random_state is not None:
        raise TypeError("give rng or random_state, not both")
    k, rng = _whole(k, "k", 1), random_state if rng is None else rng
    limits = _options(k, ncv, tol, v0, maxiter, rng, np.shape(A))
    try:
        U, s, Vh = resolved_svd(A, k, which="largest" if is_largest else "smallest", **limits)
    except mfree.ConvergenceError as error:
        if solver == "propack":
            raise np.linalg.LinAlgError(str(error)) from error
        raise _unconverged(error, tol) from error
    if not return_singular_vectors:
        return s[::-1]
    left, right = return_singular_vectors != "vh", return_singular_vectors != "u"
    return U[:, ::-1] if left else None, s[::-1], Vh[::-1] if right else None


def _pairs(A: Any, k: int, M: Any, which: str, limits: Any) -> Found:
    if which == "SM":
        return nearest_pairs(A, k, M, 0, limits)
    if which != "BE":
        return extreme_pairs(A, k, M, _ENDS[which], limits)
    high = _pairs(A, k - k // 2, M, "LA", limits)
    return _pairs(A, k // 2, M, "SA", limits).joined(high) if k > 1 else high


def _ranked(values: np.ndarray, k: int, which: str) -> np.ndarray:
    """The indices of the k values that `which` asks for."""
    order = np.argsort(np.abs(values) if which in ("LM", "SM") else values, kind="stable")
    low = {"LM": 0, "LA": 0, "BE": k // 2}.get(which, k)
    return np.append(order[:low], order[len(order) - k + low :])


def _shifted_pairs(
    A: Any, k: int, M: Any, sigma: float, which: str, mode: str, limits: Any
) -> Found:
    """`which` refers to a function of the values with a pole at sigma, so ever more are found
    near it until no other could be chosen.
    """
    n, count, centre = np.shape(A)[0], k, sigma
    offset, weight = {
        "normal": (0, 1),
        "cayley": (1, 2 * sigma),
        "buckling": (0, -1 / (sigma or 1)),
    }[mode]
    if mode == "buckling":  # there A is the definite one
        A, M, centre = mfree.Identity(n) if M is None else M, A, 1 / sigma
    while True:
        found = nearest_pairs(A, count, M, centre, limits)
        with np.errstate(divide="ignore"):
            moved = offset + weight / (found.values - centre)
        reach = np.abs(moved - offset).min() * (1 - 1e-9)
        unseen = [offset - reach, np.clip(0, offset - reach, offset + reach), offset + reach]
        chosen = _ranked(np.append(moved, unseen if count < n else []), k, which)
        if chosen.max() < count:
            found = found.take(chosen)
            return found._replace(values=1 / found.values) if mode == "buckling" else found
        count = min(2 * count, n)


def eigsh(
    A: Any,
    k: int = 6,
    M: Any = None,
    sigma: float | None = None,
    which: str = "LM",
    v0: Any = None,
    ncv: int | None = None,
    maxiter: int | None = None,
    tol: float = 0,
    return_eigenvectors: bool = True,
    Minv: Any = None,
    OPinv: Any = None,
    mode: str = "normal",
    rng: Any = None,
) -> Any:
    """Eigenpairs `A v = w M v` as `scipy.sparse.linalg.eigsh` returns them."""
    check_choice(which, "which", [*_ENDS, "SM", "BE"])
    check_choice(mode, "mode", ["normal", "buckling", "cayley"])
    if (OPinv is not None and sigma is None) or (
        Minv is not None and (M is None or sigma is not None)
    ):
        raise ValueError("OPinv goes with sigma, and Minv with M and no sigma")
    if sigma == 0 and mode != "normal":
        raise ValueError(f'sigma must not be 0 with mode="{mode}"')
    k = _whole(k, "k", 1)
    limits = _options(k, ncv, max(tol, 0), v0, maxiter, rng, np.shape(A))
    k = min(k, np.shape(A)[0])
    try:
        if sigma is None:
            found = _pairs(A, k, M, which, limits)
        elif (which, mode) == ("LM", "normal"):
            found = nearest_pairs(A, k, M, sigma, limits, OPinv)
        else:
            found = _shifted_pairs(A, k, M, sigma, which, mode, limits)
    except mfree.ConvergenceError as error:
        raise _unconverged(error, tol) from error
    w, V = found.values, found.V
    order = np.argsort(w, kind="stable")
    if not return_eigenvectors and sigma is None:
        ranks = {"LM": np.abs(w), "SA": -w, "SM": -np.abs(w)}
        order = np.argsort(ranks.get(which, w), kind="stable")
    return (w[order], V[:, order]) if return_eigenvectors else w[order]
