"""What a Lanczos run would miss if there were an eigenvalue at a given point.

A run of depth m takes f for the polynomial that matches it at the m nodes, and for a quadratic form
its slopes too. The Christoffel function is the most weight that the start can have at a point. That
weight and the polynomial's misfit there make an error that the run cannot rule out.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg

_SHORT = 25  # up to which LAPACK's fast drivers do the same as its plain one


def eigenpairs(diagonal: np.ndarray, beside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of a real symmetric tridiagonal matrix."""
    if 1 < len(diagonal) <= _SHORT:  # where SciPy's checks take longer than the work
        nodes, vectors, failed = scipy.linalg.lapack.dstev(diagonal, beside)
        if not failed:
            return nodes, vectors
    try:
        return scipy.linalg.eigh_tridiagonal(diagonal, beside, check_finite=False)
    except np.linalg.LinAlgError:  # the fast drivers fail on rare clusters
        return scipy.linalg.eigh_tridiagonal(diagonal, beside, lapack_driver="stev")


def faint_first_entries(
    alphas: np.ndarray, betas: np.ndarray, nodes: np.ndarray, vectors: np.ndarray, which: np.ndarray
) -> np.ndarray:
    """Of those eigenvectors, to their own precision. LAPACK's are only good to within eps.

    The recurrence is stable while a vector grows, and so gives the ratio of its first large entry
    to its first. Copies of one eigenvalue mix their vectors, and must all use the earliest.
    """
    closeness = 1e-8 * np.abs(nodes).max()
    rises = np.argmax(np.abs(vectors) > 0.01, axis=0)
    rows = np.array([rises[np.abs(nodes - node) <= closeness].min() for node in nodes[which]])
    growth = np.ones((rows.max() + 1, len(which)))
    with np.errstate(all="ignore"):
        for k in range(rows.max()):
            earlier = betas[k - 1] * growth[k - 1] if k else 0.0
            growth[k + 1] = ((nodes[which] - alphas[k]) * growth[k] - earlier) / betas[k]
        return np.nan_to_num(vectors[rows, which] / growth[rows, np.arange(len(which))])


class Ritz(NamedTuple):
    """A run's nodes, and the two ends of their eigenvectors."""

    nodes: np.ndarray
    firsts: np.ndarray
    residuals: np.ndarray  # signed
    betas: np.ndarray


class Remainder:
    """At points other than the nodes. Values of f have one row for each point or node.

    Let p be the run's next orthonormal polynomial, which is zero at the nodes. The misfit of the
    polynomial through f is g·p, where g = f/p − Σ first·residual·f(node) / (point − node).
    Infinities and NaN are expected: the caller silences their warnings.
    """

    def __init__(self, ritz: Ritz, points: np.ndarray) -> None:
        self._ritz, self._inverses = ritz, 1 / np.subtract.outer(points, ritz.nodes)
        self._sizes = np.abs(self._inverses)
        # As a sum of fractions, 1/p would cancel to nothing just where f may be huge.
        logs = np.log(self._sizes).sum(axis=1) + np.log(ritz.betas).sum()
        above = len(ritz.nodes) - np.searchsorted(ritz.nodes, points)
        self._reciprocal = (np.exp(logs) * (1 - 2 * (above % 2)))[:, None]
        self._share = 1 / (1 + ((self._inverses * ritz.residuals) ** 2).sum(axis=1))[:, None]

    @property
    def weights(self) -> np.ndarray:
        """The Christoffel function."""
        return (self._share * self._reciprocal**2)[:, 0]

    def _quotient(self, values: np.ndarray, at_nodes: np.ndarray) -> np.ndarray:
        couplings = (self._ritz.firsts * self._ritz.residuals)[:, None]
        return values * self._reciprocal - self._inverses @ (couplings * at_nodes)

    def _rounding(self, at_nodes: np.ndarray, noise: float) -> np.ndarray:
        """Of the quotient, whose two terms cancel near a node."""
        sizes = noise * self._sizes * (1 + self._sizes * np.abs(self._ritz.residuals))
        return sizes @ np.abs(self._ritz.firsts[:, None] * at_nodes)

    def of_image(self, values: np.ndarray, at_nodes: np.ndarray, noise: float) -> np.ndarray:
        """The error in f(A)v, for a unit v."""
        size = np.abs(self._quotient(values, at_nodes)) - self._rounding(at_nodes, noise)
        return np.sqrt(self._share) * size

    def of_form(
        self,
        values: np.ndarray,
        at_nodes: np.ndarray,
        noise: float,
        beside: np.ndarray,
        at_beside: np.ndarray,
    ) -> np.ndarray:
        """The error in vᴴf(A)v. Points just `beside` the nodes stand in for the slopes."""
        ritz = self._ritz
        fractions = ritz.firsts * ritz.residuals / np.subtract.outer(beside, ritz.nodes)
        again = at_beside * fractions.sum(axis=1)[:, None] - fractions @ at_nodes
        again = np.where(np.isfinite(again), again, 0)
        size = np.abs(self._quotient(self._quotient(values, at_nodes), again))
        rounding = self._rounding(at_nodes, noise) * np.abs(self._reciprocal)
        # Differences give the slopes only so well.
        floor = 1e-9 * ritz.firsts**2 @ np.abs(at_nodes)
        return self._share * (size - rounding - self._rounding(again, noise)) - floor
