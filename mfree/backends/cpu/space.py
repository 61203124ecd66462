"""Vectors as NumPy arrays in this process."""

from typing import Any

import numpy as np

from mfree.backends.cpu import blas, centring, skinny, vectors
from mfree.backends.cpu.threads import workers_for
from mfree.backends.draws import fill_rows, first_to_ring
from mfree.backends.forms import as_columns, in_form
from mfree.backends.space import SAFE_NORMS, Form, Space
from mfree.core.checks import as_floats
from mfree.core.costs import PER_BYTE

_ONE = np.ones(1)
_PANEL_BYTES = 1 << 22
_SHORT = 4096  # vectors, which cost less to copy than to go through one by one


def _workers(block: np.ndarray, passes: int) -> int:
    # Blocks that fit a core's cache stream several times faster than memory does.
    return 1 if block.size < 4096 else workers_for(block.nbytes * passes * PER_BYTE / 3)


def _double(array: np.ndarray) -> np.ndarray:
    return array.astype(np.promote_types(array.dtype, np.float64), copy=False)


def _widened(basis: np.ndarray, other: np.ndarray) -> np.ndarray:
    """A basis may be stored in a lower precision, but BLAS does not mix them."""
    return basis if basis.dtype == other.dtype else basis.astype(np.result_type(basis, other))


class CpuSpace(Space):
    def adopt(self, values: Any, name: str) -> tuple[np.ndarray, Form]:
        return as_columns(self, as_floats(values, name), name)

    export = in_form

    def export_stack(self, blocks: list[np.ndarray], form: Form) -> np.ndarray:
        return np.stack([self.export(block, form) for block in blocks])

    def export_adjoint(self, block: np.ndarray) -> np.ndarray:
        return block.conj().T

    def empty(self, columns: int, dtype: np.dtype) -> np.ndarray:
        return np.empty((self.size, columns), dtype)

    def zeros(self, columns: int, dtype: np.dtype) -> np.ndarray:
        return np.zeros((self.size, columns), dtype)

    def basis(self, columns: int, dtype: np.dtype) -> np.ndarray:
        return np.empty((self.size, columns), dtype, order="F")

    def constant(self, value: complex, dtype: np.dtype) -> np.ndarray:
        return np.full((self.size, 1), value, dtype)

    def random(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> np.ndarray:
        block = self.empty(columns, dtype)
        fill_rows(block, 0, int(rng.integers(1 << 63)), signs)
        return block

    def assign(self, out: np.ndarray, source: np.ndarray) -> None:
        if out.size > 4096 and out.dtype == source.dtype and min(out.shape) > 1:
            if source.flags.c_contiguous and out.flags.f_contiguous and source.flags.aligned:
                return vectors.transpose(_workers(out, 6), source, out.T)
            if source.flags.f_contiguous and out.flags.c_contiguous and source.flags.aligned:
                return vectors.transpose(_workers(out, 6), source.T, out)
        np.copyto(out, source)

    def as_block(self, source: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return source if source.flags.carray and source.dtype == dtype else self.copy(source, dtype)

    def is_basis(self, source: np.ndarray) -> bool:
        return source.shape[1] > 1 and source.flags.f_contiguous and source.flags.aligned

    def as_real(self, block: np.ndarray) -> np.ndarray:
        return block.view(block.real.dtype)

    def take_columns(self, source: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return source.take(columns, axis=1) if source.flags.c_contiguous else source.T[columns].T

    def put_columns(self, out: np.ndarray, columns: np.ndarray, source: np.ndarray) -> None:
        out[:, columns] = source

    def rows(self, source: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return _double(source[rows])

    def put_rows(self, out: np.ndarray, rows: np.ndarray, values: np.ndarray) -> None:
        out[rows] = values

    def add_at(self, out: np.ndarray, rows: np.ndarray, values: Any) -> None:
        out[rows, np.arange(len(rows))] += values

    def sample_rows(self, weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        return first_to_ring(weights[:, 0].real, rng.standard_exponential(self.size), count)[0]

    def joined(self, other: Space) -> Space:
        return CpuSpace(self.size + other.size)

    def split(self, block: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return block[: self.size], block[self.size :]

    def dots(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return vectors.dots(_workers(x, 2), x, y)

    def norms(self, source: np.ndarray) -> np.ndarray:
        if not source.size:
            return np.zeros(source.shape[1])
        if len(source) > _SHORT and self.is_basis(source):
            return np.concatenate([self.norms(column[:, None]) for column in source.T])
        block = self.as_block(source, source.dtype)
        norms = np.sqrt(self.dots(block, block))
        for j, norm in enumerate(norms.tolist()):
            if not SAFE_NORMS[0] < norm < SAFE_NORMS[1]:
                magnitudes = _double(np.abs(block[:, j]))
                largest = magnitudes.max()
                is_regular = 0 < largest < np.inf
                norms[j] = largest * np.linalg.norm(magnitudes / largest) if is_regular else largest
        return norms

    def sums(self, source: np.ndarray) -> np.ndarray:
        return source.sum(axis=0, dtype=np.promote_types(source.dtype, np.float64))

    def extremes(self, source: np.ndarray) -> tuple[float, float]:
        return float(source.real.min()), float(source.real.max())

    def inner(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        if skinny.suits(left, right):
            return skinny.inner(left, right)
        return _double(blas.product(_widened(left, right), right, adjoint=True))

    def gram(self, basis: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
        count, done = basis.shape[1], 0 if known is None else len(known)
        if 2 * done < count and count - done > skinny.WIDEST and self.is_basis(basis):
            return blas.gram(basis)
        return super().gram(basis, known)

    def combine(
        self,
        basis: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,
        alpha: float = 1,
        beta: float = 0,
    ) -> None:
        if beta in (0, 1) and skinny.suits(basis, out):
            return skinny.combine(basis, alpha * weights, out, beta == 1)
        blas.matmul(_widened(basis, out), weights.astype(out.dtype, copy=False), out, alpha, beta)

    def rotate(self, basis: np.ndarray, weights: np.ndarray) -> None:
        # By panels of rows, so that the result needs no memory of its own, and stays in cache.
        step, kept = max(_PANEL_BYTES // (basis.shape[1] * basis.itemsize), 4096), weights.shape[1]
        spare = np.empty((min(step, len(basis)), kept), basis.dtype, order="F")
        for top in range(0, len(basis), step):
            panel = basis[top : top + step]
            self.combine(panel, weights, spare[: len(panel)])
            panel[:, :kept] = spare[: len(panel)]

    def scale(self, block: np.ndarray, factors: Any) -> None:
        factors = np.asarray(factors)
        # A factor may leave float32's range although the scaled block does not.
        if block.dtype.char in "fF" and not all(
            1e-36 < abs(factor) < 1e36 or not factor for factor in factors.ravel().tolist()
        ):
            block *= factors
        elif block.size > 4096 and block.flags.carray and factors.dtype == np.float64:
            vectors.scale(_workers(block, 2), block, factors.ravel())
        else:
            block *= factors.astype(block.dtype, casting="same_kind")

    def centre(self, block: np.ndarray) -> None:
        centring.centre(block)

    def update(self, y: np.ndarray, beta: Any, x: np.ndarray, alpha: Any) -> None:
        beta = beta if type(beta) is np.ndarray else np.array([beta + 0.0])
        alpha = (
            alpha if type(alpha) is np.ndarray else _ONE if alpha == 1 else np.array([alpha + 0.0])
        )
        vectors.update(_workers(y, 3), y, beta, x, alpha)

    def advance(
        self, x: np.ndarray, r: np.ndarray, alpha: np.ndarray, p: np.ndarray, q: np.ndarray
    ) -> np.ndarray:
        return vectors.advance(_workers(x, 6), x, r, alpha, p, q)

    def recur(self, y: Any, beta: Any, x: Any, alpha: Any, z: Any, gamma: Any) -> np.ndarray:
        return vectors.recur(_workers(y, 4), y, beta, x, alpha, z, gamma)

    def weigh(self, weights: np.ndarray, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        return vectors.weigh(_workers(x, 3), x, weights, out)

    def entrywise(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return x * y

    def row_squares(self, source: np.ndarray) -> np.ndarray:
        parts = (source.real, source.imag) if source.dtype.kind == "c" else (source,)
        return sum(np.einsum("ij,ij->i", p, p, dtype=np.float64)[:, None] for p in parts)  # type: ignore[return-value]

    def map(self, function: str, source: np.ndarray) -> np.ndarray:
        return np.array(getattr(np, function)(source), order="C")
