"""Preconditioned conjugate gradients, on the columns of a block at once."""

from typing import Any

import numpy as np

from mfree.backends.space import Block, Space
from mfree.krylov.tridiagonal import Tridiagonal
from mfree.operators.base import Operator


def curvature_noise(n: int, dtype: np.dtype) -> float:
    """How far below zero, relative to ‖A‖, rounding can take a semidefinite matrix's curvature."""
    eps = float(np.finfo(dtype).eps)
    return min((400 + 2 * n) * eps, eps**0.5)


class Breakdown(Exception):
    """A recurrence met a direction that a positive definite matrix cannot have."""

    def __init__(self, culprit: str, direction: Block) -> None:
        self.culprit, self.direction = culprit, direction

    def is_negative(self, A: Operator, norm: float) -> bool:
        """Whether an A of about that norm has an eigenvalue below zero by more than rounding.

        The direction may be only just past zero, so a few Lanczos steps look further.
        """
        lanczos = Tridiagonal(A, A.domain.take_columns(self.direction, np.zeros(1, int)))
        noise = curvature_noise(A.domain.size, self.direction.dtype) * norm
        for _ in range(min(A.domain.size, 12)):
            lanczos.step()
            alphas, betas = np.ravel(lanczos.alphas), np.ravel(lanczos.betas)[:-1]
            if np.linalg.eigvalsh(np.diag(alphas) + np.diag(betas, -1))[0] < -noise:
                return True
        return False


class Recurrence:
    """Solves `(A + shifts[j]) x = r` for each column j, from zero. It takes over the block `r`.

    `x` is the iterate and `squares` the squared norms of the recursive residuals.
    """

    # What `keep` narrows: names of blocks, and of arrays with an entry for each column.
    _blocks: tuple[str, ...] = ()
    _numbers: tuple[str, ...] = ()

    def __init__(
        self, A: Operator, r: Block, preconditioner: Any = None, shifts: np.ndarray | None = None
    ) -> None:
        self.A, self.space, self.preconditioner, self.shifts = A, A.domain, preconditioner, shifts
        self.x, self.r = self.space.zeros(r.shape[1], r.dtype), r
        self.squares = self.space.dots(r, r)

    def step(self) -> None:
        raise TypeError(f"{type(self).__name__} defines no step")

    def keep(self, columns: np.ndarray) -> None:
        """Drop all other columns."""
        for name in ("x", "r", *self._blocks):
            setattr(self, name, self._space_of(name).take_columns(getattr(self, name), columns))
        for name in ("squares", *self._numbers):
            setattr(self, name, getattr(self, name)[columns])
        if self.shifts is not None:
            self.shifts = self.shifts[columns]
        if hasattr(self.preconditioner, "for_columns"):
            self.preconditioner = self.preconditioner.for_columns(columns)

    def _space_of(self, name: str) -> Space:
        return self.space

    def _multiply(self, p: Block, q: Block) -> np.ndarray:
        """q = (A + shifts) p. Returns the curvatures pᴴq."""
        if self.shifts is None:
            return self.A.apply_and_dot(p, q)
        self.A.apply(p, q)
        self.space.update(q, 1, p, self.shifts)
        return self.space.dots(p, q)

    def _precondition(self, r: Block, z: Block) -> np.ndarray:
        """z = P⁻¹ r. Returns rᴴz."""
        products = self.preconditioner.apply_and_dot(r, z)
        if min(products.tolist()) <= 0 and (self.space.norms(r)[products <= 0] > 0).any():
            raise Breakdown("the preconditioner", r)
        return products


class ConjugateGradients(Recurrence):
    """After each step, `alpha` and `beta` are its coefficients, and `rho` is rᴴP⁻¹r before it."""

    _blocks: tuple[str, ...] = ("p", "q", "z")
    _numbers = ("rho",)

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        columns, dtype = self.r.shape[1], self.r.dtype
        self.p, self.q = self.space.zeros(columns, dtype), self.space.empty(columns, dtype)
        self.z = self.space.empty(columns, dtype)
        self.rho = np.full(columns, np.inf)
        self.guard: OrthogonalityGuard | None = None
        self._next_rho: np.ndarray | None = None

    def next_rho(self) -> np.ndarray:
        """rᴴP⁻¹r for the present residual, which the next step would otherwise compute."""
        if self.preconditioner is None:
            return self.squares
        if self._next_rho is None:
            self._next_rho = self._precondition(self.r, self.z)
        return self._next_rho

    def keep(self, columns: np.ndarray) -> None:
        super().keep(columns)
        self._next_rho = None

    def step(self) -> None:
        if self.guard is not None:
            self.squares = self.guard.restore(self.r, self.squares)
        rho, self._next_rho = self.next_rho(), None
        self.beta, self.rho = rho / self.rho, rho
        self.space.update(self.p, self.beta, self.r if self.preconditioner is None else self.z, 1)
        self._descend()

    def _descend(self) -> None:
        self._set_length(self._multiply(self.p, self.q))
        self.squares = self.space.advance(self.x, self.r, self.alpha, self.p, self.q)

    def _set_length(self, curvatures: np.ndarray) -> None:
        for column, curvature in enumerate(curvatures.tolist()):
            if not curvature > 0:
                raise Breakdown("A", self.space.take_columns(self.p, np.array([column])))
        self.alpha = self.rho / curvatures


class MixedPrecisionGradients(ConjugateGradients):
    """Preconditioned CG on float32 products, its residual recomputed in float64 as it falls.

    The directions carry on across such a replacement, so little of CG's speed is lost. If float32
    proves too coarse, CG starts afresh in float64.
    """

    _blocks = (*ConjugateGradients._blocks, "start")
    _numbers = ("rho", "_replaced_at")  # type: ignore[assignment]
    _FALL, _PATIENCE, _DRIFT = 20.0, 25, 0.3

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.start, self._replaced_at = self.space.copy(self.r), self.squares
        self._is_coarse, self._age = False, 0

    def _multiply(self, p: Block, q: Block) -> np.ndarray:
        if self._is_coarse:
            return super()._multiply(p, q)
        space, lengths = self.space, self.space.norms(p)
        space.assign(q, p)
        space.scale(q, 1 / lengths)
        space.assign(q, self.A.times(space.copy(q, np.dtype(np.float32))))
        space.update(q, lengths, p, 0 if self.shifts is None else self.shifts)
        curvatures = space.dots(p, q)
        self._is_coarse = not (curvatures > 0).all()
        return super()._multiply(p, q) if self._is_coarse else curvatures

    def step(self) -> None:
        is_due = (self.squares * self._FALL**2 < self._replaced_at).any()
        if self._age and (is_due or self._age >= self._PATIENCE or self._is_coarse):
            self._replace_residual()
        self._age += not self._is_coarse
        super().step()

    def _replace_residual(self) -> None:
        space, drift = self.space, self.space.copy(self.r)
        super()._multiply(self.x, self.r)
        space.update(self.r, -1, self.start, 1)
        space.update(drift, 1, self.r, -1)
        self._replaced_at = self.squares = space.dots(self.r, self.r)
        self._age = 0
        # The directions stay conjugate only if the drift is small in the preconditioner's norm.
        drifts = self.preconditioner.apply_and_dot(drift, self.q)
        if self._is_coarse or (drifts > self._DRIFT**2 * self.next_rho()).any():
            self._is_coarse, self.rho = True, np.full(len(self.rho), np.inf)
        else:  # the last direction must be orthogonal to the new residual, as it was to the old
            space.update(self.p, 1, self.z, -space.dots(self.p, self.r) / self.next_rho())


class LeastSquaresGradients(ConjugateGradients):
    """CG on `(AᴴA + shifts) x = Aᴴ misfit − offset`, in the form that never squares A (CGLS).

    It updates the misfit `b − Ax` and takes each normal residual `r` from it afresh.
    """

    _blocks = (*ConjugateGradients._blocks, "misfit", "image", "penalty")
    _numbers = ("rho", "misfit_squares")  # type: ignore[assignment]

    def __init__(self, misfit: Block, penalty: Block, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.misfit, self.penalty = misfit, penalty  # the penalty is shifts · (x + the start)
        self.image = self.A.codomain.empty(misfit.shape[1], misfit.dtype)
        self.misfit_squares = self.A.codomain.dots(misfit, misfit)

    def _space_of(self, name: str) -> Space:
        return self.A.codomain if name in ("misfit", "image") else self.space

    def _descend(self) -> None:
        space, images, shifts = self.space, self.A.codomain, self.shifts
        self.A.apply(self.p, self.image)
        curvatures = images.dots(self.image, self.image)
        if shifts is not None:
            curvatures += shifts * space.dots(self.p, self.p)
        self._set_length(curvatures)
        space.update(self.x, 1, self.p, self.alpha)
        self.misfit_squares = images.deplete(self.misfit, self.alpha, self.image)
        self.A.apply_adjoint(self.misfit, self.r)
        if shifts is not None:
            space.update(self.penalty, 1, self.p, self.alpha * shifts)
            self.squares = space.deplete(self.r, np.ones(1), self.penalty)
        else:
            self.squares = space.dots(self.r, self.r)


class OrthogonalityGuard:
    """Keeps one unpreconditioned column's residuals orthogonal, as exact arithmetic would.

    Rounding makes CG find large, isolated eigenvalues again and again. Where there are none the
    residuals stay orthogonal by themselves, and the guard retires after a trial.
    """

    _TRIAL = 20

    def __init__(self, space: Space, capacity: int, dtype: np.dtype, is_needed: bool) -> None:
        self.space, self.capacity, self.count, self.is_needed = space, capacity, 0, is_needed
        self._basis: Block = space.basis(capacity, dtype)
        self._eps = float(np.finfo(dtype).eps)

    def restore(self, r: Block, squares: np.ndarray) -> np.ndarray:
        """Orthogonalise `r` against its predecessors and remember it. Returns its squared norm."""
        space, basis = self.space, self._basis
        if basis is None:
            return squares
        if self.count and not self.is_needed:
            overlap = abs(space.dots(basis[:, :1], r)[0])
            self.is_needed = overlap > 256 * self._eps * np.sqrt(squares[0])
        if self.is_needed:
            earlier = basis[:, : self.count]
            along = space.inner(earlier, r)
            # A residual mostly along its predecessors is rounding error, which CG must clear.
            if np.vdot(along, along).real > squares[0] / 4:
                self._basis = None
                return squares
            space.combine(earlier, along, r, -1, 1)
            squares = space.dots(r, r)
        if self.count == (basis.shape[1] if self.is_needed else min(self._TRIAL, basis.shape[1])):
            self._basis = None
        else:
            space.assign(newest := basis[:, self.count : self.count + 1], r)
            space.scale(newest, squares[0] ** -0.5)
            self.count += 1
        return squares


class ShiftedFollowers:
    """The iterates of `(A + shifts[j]) x = r` for shifts ≥ 0, read off CG on A and one column.

    Shifts leave the Krylov space unchanged, so each residual is CG's own times a factor `zeta`.
    """

    def __init__(self, leader: ConjugateGradients, shifts: np.ndarray) -> None:
        self.leader, self.shifts, space, dtype = leader, shifts, leader.space, leader.r.dtype
        self.x, self._p = space.zeros(len(shifts), dtype), space.zeros(len(shifts), dtype)
        self.zeta, self._ratio, self._alpha = np.ones(len(shifts)), np.ones(len(shifts)), 1.0

    def step(self) -> None:
        leader, space = self.leader, self.leader.space
        r = space.copy(leader.r)
        leader.step()
        alpha, beta = leader.alpha[0], leader.beta[0]
        space.update(self._p, beta * self._ratio**2, space.combination(r, self.zeta[None]), 1)
        drag = alpha * beta / self._alpha * (1 - self._ratio)
        self._ratio, self._alpha = 1 / (1 + alpha * self.shifts + drag), alpha
        self.zeta = self.zeta * self._ratio
        space.update(self.x, 1, self._p, alpha * self._ratio)


def lanczos_matrix(alphas: np.ndarray, betas: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The diagonal and off-diagonal of the Lanczos matrix behind one column's CG coefficients."""
    diagonal = 1 / alphas
    diagonal[1:] += betas[1:] / alphas[:-1]
    return diagonal, np.sqrt(betas[1:]) / alphas[:-1]
