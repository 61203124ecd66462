"""A Gaussian process conditioned on its observations."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.linalg
from scipy.spatial import KDTree

from mfree.core.memory import allowance
from mfree.estimators.funm import funm_multiply
from mfree.lowrank.nystrom import nystrom
from mfree.operators.diagonal import Diagonal
from mfree.operators.kernel import Kernel
from mfree.solvers.linear import solve

# Up to here a Cholesky factor costs no more than an iterative solve.
DENSE_UP_TO = 3000
# Sizes of a group of new points, and of the set of observations that it is conditioned on.
_NEIGHBOURHOODS = ((64, 256), (256, 1024), (1024, 4096))
_CHECKED, _TOLERANCE = 16, 0.005  # points, and the excess allowed in their standard deviations
_PANEL_BYTES = 1 << 27
_DRAW_RANK = 512  # of the part of the prior that is drawn exactly, at first


class Posterior:
    """For the prior `Kernel(X, **kernel)`, and observations `y` with noise of those variances."""

    def __init__(
        self, X: np.ndarray, y: np.ndarray, noise: np.ndarray, kernel: dict[str, Any]
    ) -> None:
        self.X, self._noise, self._kernel = X, noise, kernel
        self.root = self._factor(slice(None)) if len(X) <= DENSE_UP_TO else None
        self._preconditioner: Any = "auto"
        self.weights = self._solve(y)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_preconditioner": "auto"}

    def _between(self, left: np.ndarray, right: np.ndarray | None = None) -> Kernel:
        return Kernel(left, right, **self._kernel)

    def _factor(self, rows: Any) -> np.ndarray:
        matrix = self._between(self.X[rows]).toarray()
        matrix[np.diag_indices(len(matrix))] += self._noise[rows]
        return scipy.linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)

    def _solve(self, b: np.ndarray, rtol: float | None = None) -> np.ndarray:
        if self.root is not None:
            return scipy.linalg.cho_solve((self.root, True), b, check_finite=False)
        A = self._between(self.X) + Diagonal(self._noise)
        solution = solve(A, b, preconditioner=self._preconditioner, rtol=rtol)
        if b.size > 8 * len(b):  # one that was chosen for many columns serves the next ones too
            self._preconditioner = solution.preconditioner
        return solution.x

    def exact_likelihood(self, y: np.ndarray) -> float | None:
        """The log marginal likelihood of its observations, if a dense factor is at hand."""
        if self.root is None:
            return None
        logdet = np.log(2 * np.pi * self.root.diagonal() ** 2).sum()
        return -float((y * self.weights).sum() + y.size // len(y) * logdet) / 2

    def _panels(self, points: np.ndarray) -> Iterator[np.ndarray]:
        """The covariances with the observed points, for a few new ones at a time."""
        step = max(1, _PANEL_BYTES // (8 * len(self.X)) // (4 if self.root is None else 1))
        for start in range(0, len(points), step):
            yield self._between(self.X, points[start : start + step]).toarray()

    def mean(self, points: np.ndarray) -> np.ndarray:
        return self._between(points, self.X) @ self.weights

    def covariance(self, points: np.ndarray) -> np.ndarray:
        cross = self._between(points, self.X)
        explained = np.hstack([cross @ self._solve(panel) for panel in self._panels(points)])
        return self._between(points).toarray() - (explained + explained.T) / 2

    def _unexplained(self, root: np.ndarray, cross: np.ndarray) -> np.ndarray:
        whitened = scipy.linalg.solve_triangular(root, cross, lower=True, check_finite=False)
        return self._kernel["variance"] - np.einsum("ij,ij->j", whitened, whitened)

    def _exact_variances(self, points: np.ndarray) -> np.ndarray:
        n, root, parts = len(self.X), self.root, []
        if root is None and len(points) > n / 30 and 8 * n * n <= allowance(None):
            root = self._factor(slice(None))
        for cross in self._panels(points):
            if root is not None:
                parts.append(self._unexplained(root, cross))
            else:
                explained = np.einsum("ij,ij->j", cross, self._solve(cross, 1e-7))
                parts.append(self._kernel["variance"] - explained)
        return np.concatenate(parts)

    def _mend_largest(self, points: np.ndarray, variances: np.ndarray, added: float) -> bool:
        """Neighbours say least where the variance is largest. Solve there until they are right.

        Returns False if that would take too many points.
        """
        ranked, done = np.argsort(-variances), 0
        while done <= max(4 * _CHECKED, len(points) // 50):
            batch = ranked[done : 2 * done + _CHECKED]
            local, variances[batch] = variances[batch], self._exact_variances(points[batch]) + added
            if (local <= variances[batch] * (1 + _TOLERANCE) ** 2).all():
                return True
            done += len(batch)
        return False

    def _local_variances(self, tree: KDTree, points: np.ndarray, count: int) -> np.ndarray:
        """Given only observations near the points, which can only overstate the variances."""
        nearest = tree.query(points / self._kernel["lengthscale"], min(count // 2, 192))[1]
        ranked = nearest.T.ravel()  # every point's nearest, then every point's second nearest
        rows = ranked[np.sort(np.unique(ranked, return_index=True)[1])][:count]
        return self._unexplained(self._factor(rows), self._between(self.X[rows], points).toarray())

    def variances(self, points: np.ndarray, added: float) -> np.ndarray:
        """With `added` on each. Neighbourhoods are used if they match exact solves on a sample."""
        if self.root is not None or len(points) <= 8 * _CHECKED:
            return self._exact_variances(points) + added
        scales = self._kernel["lengthscale"]
        sample = np.random.default_rng(0).choice(len(points), _CHECKED, replace=False)
        allowed = (self._exact_variances(points[sample]) + added) * (1 + _TOLERANCE) ** 2
        tree, nearby_first = KDTree(self.X / scales), KDTree(points / scales, 32).indices
        for size, count in _NEIGHBOURHOODS:
            # The tree halves its points, so a power of two of equal runs are its cells.
            groups = np.array_split(nearby_first, 2 ** (len(points) // size).bit_length())
            if len(groups) * count**3 > len(self.X) ** 2 * (len(self.X) + 3 * len(points)):
                break
            limits, variances = np.full(len(points), np.inf), np.empty(len(points))
            limits[sample] = allowed
            for group in sorted(groups, key=lambda group: limits[group].min()):
                variances[group] = self._local_variances(tree, points[group], count) + added
                if (variances[group] > limits[group]).any():
                    break
            else:
                if self._mend_largest(points, variances, added):
                    return variances
        return self._exact_variances(points) + added

    def _prior_draws(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """At the observed points, and then at these.

        Lanczos is slow to find a root unless it is given a shift, which stays in the draws, and the
        posterior may be far narrower than the prior. So it gets only what a low rank leaves.
        """
        joint, variance = self._between(np.vstack([self.X, points])), self._kernel["variance"]
        size = joint.shape[0]
        rounding = 1e-13 * size**0.5 * variance  # by which the rest may be indefinite
        sample = np.random.default_rng(0).permutation(points)[:_CHECKED]
        narrowest = max(self._exact_variances(sample).min(), 10 * rounding)
        most = int(min(size, max(allowance(None) // (32 * size), 1)))
        smooth = nystrom(joint, min(_DRAW_RANK, most), oversample=0, sketch="pivoted")
        before = variance
        while True:
            left = variance - smooth.eigenvalues.sum() / size  # at a point, on average
            # A rest that falls fast is ill-conditioned, so more rank is cheaper than Lanczos.
            if not narrowest < left < before / 8 or smooth.rank == most:
                break
            smooth, before = smooth.grow(min(2 * smooth.rank, most)), left
        draws = (smooth.U * smooth.eigenvalues**0.5) @ rng.standard_normal((smooth.rank, count))
        if left <= 10 * rounding:
            return draws
        # The error is white, so it must be small beside the rest too, or the draws would be rough.
        rtol = min(_TOLERANCE * (narrowest / left) ** 0.5, 0.02)
        shift, white = rtol**2 * left / 4 + rounding, rng.standard_normal((size, count))
        return draws + funm_multiply(joint - smooth, "sqrt", white, shift=shift, rtol=rtol).x

    def deviations(self, points: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws less the mean: a draw of the prior, less what its own observations would show."""
        n, prior = len(self.X), self._prior_draws(points, count, rng)
        noise = np.sqrt(self._noise)[:, None] * rng.standard_normal((n, count))
        return prior[n:] - self._between(points, self.X) @ self._solve(prior[:n] + noise)
