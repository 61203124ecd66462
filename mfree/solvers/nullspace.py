"""Working outside a known null space."""

import math
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core.checks import check_finite
from mfree.core.costs import matmul_cost
from mfree.krylov.orthogonal import orthonormalize
from mfree.operators.base import Operator
from mfree.operators.probes import norm_estimate
from mfree.operators.views import View


class Nullspace:
    """An orthonormal basis N of vectors that A annihilates, and a typical eigenvalue of A."""

    def __init__(self, A: Operator, vectors: Any, dtype: np.dtype) -> None:
        self._space = space = A.domain
        given, _ = space.adopt(vectors, "nullspace")
        check_finite(space.norms(given), "nullspace")
        if not given.shape[1] or (given.dtype.kind == "c" and dtype.kind != "c"):
            raise ValueError("nullspace must hold at least one vector, and be real if A is")
        block, eps = space.copy(given, dtype), max(np.finfo(d).eps for d in (given.dtype, A.dtype))
        space.scale(block, 1 / np.maximum(space.norms(block), 1e-300))
        self.basis, _, mixing = orthonormalize(space, block, np.random.default_rng(0))
        self.count = given.shape[1]
        if np.linalg.matrix_rank(mixing, tol=100 * eps) < self.count:
            raise ValueError("the vectors of nullspace are not linearly independent")
        norm = norm_estimate(A) or 1.0
        if (leak := space.norms(A.times(self.basis)).max() / norm) > math.sqrt(eps):
            raise ValueError(f"nullspace holds a vector v with ‖Av‖ = {leak:.1e} ‖A‖ ‖v‖, not 0")
        self.stand_in = norm / 2

    def remove(self, block: Block) -> None:
        self._space.project_out(self.basis, block)


class Filled(View):
    """`A + c N Nᴴ`, which is A outside the null space and no longer singular on it.

    Only its products are filled. Entries and structure are still A's, so build plans from A.
    """

    def __init__(self, A: Operator, nullspace: Nullspace) -> None:
        super().__init__(A, A.codomain, A.domain)
        self._nullspace, self.hermitian, self.is_diagonal = nullspace, True, False

    def apply(self, x: Block, out: Block) -> None:
        basis = self.domain.as_block(self._nullspace.basis, x.dtype)
        self.operator.apply(x, out)
        self.domain.combine(
            basis, self._nullspace.stand_in * self.domain.inner(basis, x), out, 1, 1
        )

    apply_adjoint = apply

    def cost(self, columns: float) -> float:
        own = 2 * matmul_cost(self.shape[0], self._nullspace.count, columns, self.dtype.itemsize)
        return self.operator.cost(columns) + own
