"""The seam between algorithms and back ends: long vectors are touched only through a `Space`.

A space holds vectors in two layouts. A *block* is row-major `(n, k)`: what operators multiply and
fused updates work on. A *basis* keeps each vector contiguous. An algorithm may read `.dtype` and
`.shape[1]` of either, and take a view of a basis's columns with `basis[:, a:b]`; all else goes
through these methods. Small results are NumPy arrays on the host, in double precision.

Under MPI every rank runs the same algorithm on its own rows. Small results, costs and memory
allowances are those of the whole problem and equal on all ranks, so all take the same decisions.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from mfree.core.checks import as_floats

Block: TypeAlias = Any
# How the user's array was shaped: "vector", "image", "block" or "images".
Form: TypeAlias = str

# Norms whose squares, and the terms that matter in those, are normal numbers.
SAFE_NORMS = (1e-140, 1e140)
_GRAM_PANEL = 256


class Space(ABC):
    """Vectors of `size` entries. With `dims`, users may hold each as an array of that shape."""

    # Where the vectors are, or None for this process's memory. Only equal places can be mixed.
    place: Hashable = None
    # How many times faster than the host this space is assumed to compute.
    speed = 1.0

    def __init__(self, size: int, dims: tuple[int, ...] | None = None) -> None:
        self.size = size
        self.dims = dims if dims and len(dims) > 1 else None

    @property
    def local(self) -> "Space":
        """The space of the rows that this process holds, in which blocks are what they are here."""
        return self

    def require_same_place(self, other: "Space", what: str) -> None:
        if self.place != other.place:
            one, two = (space.place or "NumPy arrays" for space in (self, other))
            raise TypeError(f"{what} must work on the same kind of vector, not on {one} and {two}")

    # Scopes

    def together(self) -> AbstractContextManager[Any]:
        """A scope that all processes leave alike: an exception in one is raised in all."""
        return nullcontext()

    def public_call(
        self, arguments: dict[str, Any], options: dict[str, Any]
    ) -> AbstractContextManager[Any]:
        """The scope of a user's call. It may adapt the options, in place."""
        return nullcontext()

    # Crossing the boundary

    def floats(self, values: Any, name: str) -> Any:
        """A user's array of any shape as this space's kind of array, of one of the four dtypes."""
        return as_floats(values, name)

    @abstractmethod
    def adopt(self, values: Any, name: str) -> tuple[Block, Form]:
        """A user's vector or vectors as `(n, k)` floats in any layout, to be read only."""

    @abstractmethod
    def export(self, block: Block, form: Form = "block") -> Any:
        """A block as the user's kind of array."""

    @abstractmethod
    def export_stack(self, blocks: list[Block], form: Form) -> Any:
        """Several blocks as one array with a new leading axis."""

    @abstractmethod
    def export_adjoint(self, block: Block) -> Any:
        """A block's conjugate transpose as the user's kind of array."""

    def export_values(self, values: np.ndarray) -> Any:
        """Singular values or eigenvalues, as the user's kind of array."""
        return values

    # Allocating

    @abstractmethod
    def empty(self, columns: int, dtype: np.dtype) -> Block: ...

    @abstractmethod
    def zeros(self, columns: int, dtype: np.dtype) -> Block: ...

    @abstractmethod
    def basis(self, columns: int, dtype: np.dtype) -> Block:
        """Room for a basis."""

    @abstractmethod
    def constant(self, value: complex, dtype: np.dtype) -> Block:
        """One column, all of one value."""

    @abstractmethod
    def random(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> Block:
        """Gaussian entries of unit variance, or signs. Draws depend on the global row alone."""

    def units(self, rows: np.ndarray, dtype: np.dtype) -> Block:
        """Those columns of the identity."""
        block = self.zeros(len(rows), dtype)
        self.add_at(block, rows, 1.0)
        return block

    def from_host(self, values: np.ndarray, dtype: np.dtype) -> Block:
        """A block from all of its rows."""
        block = self.empty(values.shape[1], dtype)
        self.put_rows(block, np.arange(self.size), values)
        return block

    def basis_from_host(self, values: np.ndarray, dtype: np.dtype) -> Block:
        basis = self.basis(values.shape[1], dtype)
        self.put_rows(basis, np.arange(self.size), values)
        return basis

    # Copying and selecting

    @abstractmethod
    def assign(self, out: Block, source: Block) -> None:
        """Copy between any two layouts and precisions."""

    def copy(self, source: Block, dtype: np.dtype | None = None) -> Block:
        block = self.empty(source.shape[1], source.dtype if dtype is None else dtype)
        self.assign(block, source)
        return block

    @abstractmethod
    def as_block(self, source: Block, dtype: np.dtype) -> Block:
        """`source` itself if it is a block of that dtype, and otherwise a copy that is."""

    @abstractmethod
    def is_basis(self, source: Block) -> bool:
        """Whether there are several vectors, each of them contiguous."""

    @abstractmethod
    def as_real(self, block: Block) -> Block:
        """A view of a complex block with each column's real and imaginary part side by side."""

    @abstractmethod
    def take_columns(self, source: Block, columns: np.ndarray) -> Block:
        """A copy of those columns, in the layout of `source`."""

    @abstractmethod
    def put_columns(self, out: Block, columns: np.ndarray, source: Block) -> None: ...

    @abstractmethod
    def rows(self, source: Block, rows: np.ndarray) -> np.ndarray:
        """The rows with those global indices, on the host."""

    @abstractmethod
    def put_rows(self, out: Block, rows: np.ndarray, values: np.ndarray) -> None: ...

    @abstractmethod
    def add_at(self, out: Block, rows: np.ndarray, values: Any) -> None:
        """out[rows[j], j] += values[j]."""

    @abstractmethod
    def sample_rows(self, weights: Block, count: int, rng: np.random.Generator) -> np.ndarray:
        """Up to `count` distinct rows, drawn in turn in proportion to their positive weights."""

    @abstractmethod
    def joined(self, other: "Space") -> "Space":
        """The space of this one's vectors stacked on the other's."""

    @abstractmethod
    def split(self, block: Block) -> tuple[Block, Block]:
        """Views of a block of `self.joined(other)`: its part in this space, and the rest."""

    # Reductions

    @abstractmethod
    def dots(self, x: Block, y: Block) -> np.ndarray:
        """Re(xⱼᴴ yⱼ) for each column of two blocks."""

    @abstractmethod
    def norms(self, source: Block) -> np.ndarray:
        """The norm of each column, safe from overflow and underflow."""

    @abstractmethod
    def sums(self, source: Block) -> np.ndarray: ...

    @abstractmethod
    def extremes(self, source: Block) -> tuple[float, float]:
        """The least and the greatest real part."""

    @abstractmethod
    def inner(self, left: Block, right: Block) -> np.ndarray:
        """leftᴴ right."""

    def gram(self, basis: Block, known: np.ndarray | None = None) -> np.ndarray:
        """basisᴴ basis, from its upper triangle. `known` is that of its first columns."""
        count, done = basis.shape[1], 0 if known is None else len(known)
        gram = np.empty((count, count), np.promote_types(basis.dtype, np.float64))
        if done:
            gram[:done, :done] = known
        for start in range(done, count, _GRAM_PANEL):
            end = min(start + _GRAM_PANEL, count)
            gram[:end, start:end] = self.inner(basis[:, :end], basis[:, start:end])
            gram[start:end, :start] = gram[:start, start:end].conj().T
        return gram

    # Updates. Coefficients are one number, or one for each column.

    @abstractmethod
    def combine(
        self, basis: Block, weights: np.ndarray, out: Block, alpha: float = 1, beta: float = 0
    ) -> None:
        """out = alpha · basis @ weights + beta · out."""

    def combination(self, basis: Block, weights: np.ndarray) -> Block:
        """basis @ weights, as a new block."""
        out = self.empty(weights.shape[1], basis.dtype)
        self.combine(basis, weights, out)
        return out

    def rotate(self, basis: Block, weights: np.ndarray) -> None:
        """Overwrite a basis's first columns with basis @ weights."""
        self.combine(basis, weights, out := self.basis(weights.shape[1], basis.dtype))
        self.assign(basis[:, : weights.shape[1]], out)

    def project_out(self, basis: Block, block: Block) -> np.ndarray:
        """Subtract the block's part along an orthonormal basis, and return its coefficients."""
        coefficients = self.inner(basis, block)
        self.combine(basis, coefficients, block, -1, 1)
        return coefficients

    @abstractmethod
    def scale(self, block: Block, factors: Any) -> None:
        """block *= factors."""

    @abstractmethod
    def centre(self, block: Block) -> None:
        """Subtract each column's mean."""

    @abstractmethod
    def update(self, y: Block, beta: Any, x: Block, alpha: Any) -> None:
        """y = beta · y + alpha · x, for blocks."""

    @abstractmethod
    def advance(self, x: Block, r: Block, alpha: np.ndarray, p: Block, q: Block) -> np.ndarray:
        """x += alpha · p and r −= alpha · q in one pass. Returns the squared norms of r."""

    def deplete(self, r: Block, alpha: np.ndarray, q: Block) -> np.ndarray:
        """r −= alpha · q. Returns the squared norms of r."""
        return self.recur(r, np.ones(1), q, -alpha, q, np.zeros(1))

    def recur(
        self, y: Block, beta: np.ndarray, x: Block, alpha: np.ndarray, z: Block, gamma: np.ndarray
    ) -> np.ndarray:
        """y = beta · y + alpha · x + gamma · z. Returns the squared norms of y."""
        self.update(y, beta, x, alpha)
        self.update(y, 1, z, gamma)
        return self.dots(y, y)

    @abstractmethod
    def weigh(self, weights: Block, x: Block, out: Block) -> np.ndarray:
        """Multiply each row of the block x by its weight. Returns `dots(x, out)`."""

    @abstractmethod
    def entrywise(self, x: Block, y: Block) -> Block:
        """The product of two blocks, entry by entry, as a new block."""

    @abstractmethod
    def row_squares(self, source: Block) -> Block:
        """The squared norm of each row, as one float64 column."""

    @abstractmethod
    def map(self, function: str, source: Block) -> Block:
        """A new block, of the array API's elementwise function of that name."""
