"""Vectors that a subspace method collects, with room for more."""

import numpy as np
from scipy.linalg import lapack

from mfree.backends.space import Block, Space
from mfree.krylov.orthogonal import orthonormalize

# One Cholesky pass is accurate if each vector keeps this share of its squared length.
_KEPT = 0.05


class Columns:
    """Any vectors of one space. The `excluded` ones are stored first, and are not counted."""

    def __init__(
        self, space: Space, capacity: int, dtype: np.dtype, excluded: Block | None = None
    ) -> None:
        self.space, self.count = space, 0
        self._first = 0 if excluded is None else excluded.shape[1]
        self._store = space.basis(min(self._first + capacity, space.size), dtype)
        if excluded is not None:
            space.assign(self._store[:, : self._first], excluded)

    def __getitem__(self, columns: slice) -> Block:
        start, stop, _ = columns.indices(self.count)
        return self._store[:, self._first + start : self._first + stop]

    @property
    def room(self) -> int:
        """How many more vectors would span the whole space."""
        return self.space.size - self._first - self.count

    def _reserve(self, more: int) -> Block:
        """All that is stored, and the places of so many more vectors."""
        space, used = self.space, self._first + self.count
        end = used + more
        if end > self._store.shape[1]:
            self._store, old = space.basis(min(2 * end, space.size), self._store.dtype), self._store
            space.assign(self._store[:, :used], old[:, :used])
        return self._store[:, :end]

    def _place(self, block: Block) -> Block:
        """Copy a block to after the last vector. Returns all that is stored, up to its end."""
        stored = self._reserve(block.shape[1])
        self.space.assign(stored[:, self._first + self.count :], block)
        return stored

    def append(self, block: Block) -> None:
        self._place(block)
        self.count += block.shape[1]

    def combination(self, weights: np.ndarray) -> Block:
        """Combinations of the first vectors, as a basis."""
        out = self.space.basis(weights.shape[1], self._store.dtype)
        self.space.combine(self[: len(weights)], weights, out)
        return out

    def compress(self, weights: np.ndarray) -> None:
        """Replace the first vectors by fewer combinations of them, and move up the rest."""
        size, kept = weights.shape
        rest = self.space.take_columns(self[:], np.arange(size, self.count))
        self.space.rotate(self[:size], weights)
        self.count = kept
        self.append(rest)


class Basis(Columns):
    """Orthonormal vectors, which are also orthogonal to the orthonormal `excluded` ones."""

    def __init__(
        self,
        space: Space,
        capacity: int,
        dtype: np.dtype,
        rng: np.random.Generator,
        excluded: Block | None = None,
    ) -> None:
        super().__init__(space, capacity, dtype, excluded)
        self.rng, self._least = rng, float(np.finfo(dtype).tiny) ** 0.5
        self.newest: Block = None  # what the last `extend` appended, as a block

    def extend(self, block: Block, recent: int | None = None) -> np.ndarray:
        """Append what is new in a block, and return the block's coefficients in the longer basis.

        The block is taken over. `recent` says that it is of moderate size, and that exact
        arithmetic would leave it orthogonal to the vectors before that index. Taking off the others
        first leaves so little that one pass over the whole basis is enough.
        """
        space, count, local = self.space, self.count, None
        if recent is not None and recent < count:
            local = space.project_out(self[recent:], block)
        is_quick = recent is not None and block.shape[1] <= self.room
        coefficients = self._by_cholesky(block) if is_quick else None
        if coefficients is None:
            used = self._first + count
            earlier = self._store[:, :used] if used else None
            block, *parts = orthonormalize(space, block, self.rng, earlier)
            coefficients = np.vstack(parts)
        self.newest = block
        self.append(block)
        coefficients = coefficients[self._first :]
        if local is not None:
            coefficients[recent:count] += local
        return coefficients

    def _by_cholesky(self, block: Block) -> np.ndarray | None:
        """Orthonormalise with one reduction, or return None if that would be inaccurate."""
        used, stored = self._first + self.count, self._place(block)
        products = self.space.inner(stored, block)
        along, gram = products[:used], products[used:]
        is_real = products.dtype.kind != "c"
        potrf, trtri = (lapack.dpotrf, lapack.dtrtri) if is_real else (lapack.zpotrf, lapack.ztrtri)
        root, failed = potrf(gram - along.conj().T @ along)
        squares = gram.diagonal().real
        if failed or not min(squares.tolist()) > self._least:
            return None
        inverse = trtri(root)[0]
        taken, stretched = along @ inverse, np.sqrt(squares)[:, None] * inverse
        # What is taken off carries the basis's own errors, which must not grow.
        if not np.vdot(taken, taken).real < 0.1:
            return None
        if not np.vdot(stretched, stretched).real < len(squares) / _KEPT:
            return None
        self.space.combine(stored, np.concatenate([-taken, inverse]), block)
        products[used:] = root
        return products
