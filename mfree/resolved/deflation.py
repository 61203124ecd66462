"""Searching again with the large values deflated."""

from typing import Any

import numpy as np

from mfree.operators.base import Operator
from mfree.operators.convert import asoperator
from mfree.operators.diagonal import Identity
from mfree.operators.low_rank import LowRank
from mfree.operators.views import View
from mfree.resolved.found import Found, Options, Scale, Search

_MOST_STEPS = 3000  # on a deflated operator, which may be nothing but rounding errors


def dominant(found: Found, is_met: np.ndarray, scale: Scale) -> np.ndarray:
    """Which values to deflate: none, unless it is they that drown the others."""
    sizes = np.abs(found.values)
    is_large = is_met & (sizes > (sizes + found.errors)[~is_met].max())
    return is_large & (sizes[is_large].max(initial=0) > scale.norm / 100)


def _noise(A: Operator) -> float:
    """About the Frobenius norm of what a product rounds, from how far A is from linear."""
    u, v = A.domain.random(2, A.dtype, np.random.default_rng(0)).T
    return float(np.linalg.norm(A @ np.column_stack([u, v, u + v]) @ [1, 1, -1]))


def by_deflation(
    search: Search, A: Any, M: Any, found: Found, is_large: Any, scale: Scale, options: Options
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
