"""Problems that cross operator kind, dtype, order, scale and spectrum, with their matrices."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy.linalg
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
from helpers import DTYPES, RADIAL, draw, hidden, hidden_with_matmat, kernel_matrix

import mfree
from mfree import gallery

SPECTRA = {
    "flat": lambda n: np.linspace(2, 1, n),
    "graded": lambda n: np.geomspace(1, 1e-3, n),
    "steep": lambda n: np.geomspace(1, 1e-9, n),
    "gapped": lambda n: np.where(np.arange(n) < 2, 300.0, np.linspace(1, 1.1, n)),
    "repeated": lambda n: 1.0 + np.arange(n) % 3,
    "identity": np.ones,
    "singular": lambda n: np.linspace(1, 2, n) * (np.arange(n) % 4 > 0),
    "indefinite": lambda n: np.linspace(1, 2, n) * np.where(np.arange(n) % 5, 1, -1),
    "zero": np.zeros,
}
WRAPPERS = {
    "dense": np.asarray,
    "column-major": np.asfortranarray,
    "csr": scipy.sparse.csr_array,
    "csc": scipy.sparse.csc_matrix,
    "callable": hidden,
    "block callable": hidden_with_matmat,
    "LinearOperator": scipy.sparse.linalg.aslinearoperator,
    "sum": lambda matrix: 0.5 * hidden(matrix) + scipy.sparse.coo_array(matrix / 2),
}
STRUCTURES = ["diagonal", "circulant", "convolution", "low rank", "Kronecker", "kernel", "mesh"]
CHOICES = {
    "kind": [*WRAPPERS, *STRUCTURES],
    "dtype": DTYPES,
    "n": [1, 2, 3, 8, 41, 120, 260],
    "exponent": [0, 0, 0, 1, -1],  # of 1e150 in double precision, and of 1e15 in single
    "spectrum": list(SPECTRA),
    "seed": range(10_000),  # of the vectors and of the options
}


@dataclass
class Case:
    kind: str
    dtype: type
    n: int
    exponent: int
    spectrum: str
    seed: int

    def __post_init__(self):
        self.rng, self.eps = np.random.default_rng(self.seed), float(np.finfo(self.dtype).eps)
        self.scale = (1e150 if self.eps < 1e-10 else 1e15) ** self.exponent
        self.A, matrix = self._build(SPECTRA[self.spectrum](self.n))
        # The truth, in double precision and without the scale.
        self.matrix = np.asarray(matrix, np.promote_types(matrix.dtype, float)) / self.scale
        self.n = len(matrix)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def _build(self, values):
        n, scale, dtype, real = self.n, self.scale, self.dtype, np.finfo(self.dtype).dtype
        if self.kind == "diagonal":
            entries = (scale * values).astype(real)
            return mfree.Diagonal(entries), np.diag(entries)
        if self.kind == "circulant":
            column = np.fft.ifft(scale * values[np.minimum(np.arange(n), -np.arange(n) % n)]).real
            column = ((column + np.roll(column[::-1], 1)) / 2).astype(real)
            return mfree.Circulant(column), scipy.linalg.circulant(column)
        if self.kind == "convolution":
            side, mode = self.rng.random(), self.pick("wrap", "reflect")
            psf = (scale * np.array([side, 2 * side + abs(values[-1]), side])).astype(dtype)
            matrix = scipy.ndimage.convolve1d(np.eye(n), psf, 0, mode=mode)
            return mfree.Convolution(psf, n, mode=mode), matrix
        if self.kind == "low rank":
            U = (scale**0.5 * draw(self.rng, (n, 3), dtype)).astype(dtype)
            exact, shift = U.astype(np.promote_types(dtype, float)), float(scale * values[-1])
            A = mfree.LowRank(U) + shift * mfree.Identity(n)
            return A, exact @ exact.conj().T + shift * np.eye(n)
        if self.kind == "kernel":
            X = gallery.points(n, self.pick(1, 2, 6), rng=self.rng).astype(real)
            options = {
                "kind": self.pick(*RADIAL),
                "lengthscale": self.pick(0.05, 1),
                "variance": scale,
            }
            noise = (scale * 0.01 * values).astype(real)
            A = mfree.Kernel(X, **options) + mfree.Diagonal(noise)
            return A, kernel_matrix(X, **options) + np.diag(noise)
        if self.kind == "mesh":
            mesh = gallery.laplacian((n // 8 + 1, min(n, 8)))
            mesh = mesh + 0.3 * values[0] * scipy.sparse.eye_array(mesh.shape[0])
            mesh = (scale * mesh).astype(dtype)
            return mesh, mesh.toarray()
        matrix = gallery.with_eigenvalues(scale * values, dtype=dtype, rng=self.rng)
        if self.kind == "Kronecker":
            other = np.array([[2, 1], [1, 2]], dtype)
            return mfree.Kronecker(other, matrix), np.kron(other, matrix)
        return WRAPPERS[self.kind](matrix), matrix

    @cached_property
    def values(self):
        return np.linalg.eigvalsh(self.matrix)

    @cached_property
    def norm(self):
        return np.abs(self.values).max()

    @property
    def noise(self):
        """Eigenvalues this small may come out with either sign."""
        return 100 * self.n**0.5 * self.eps * self.norm

    def vectors(self):
        dtype = self.pick(self.dtype, np.finfo(self.dtype).dtype)
        return draw(self.rng, self.pick((self.n,), (self.n,), (self.n, 3)), dtype)

    def rectangular(self):
        """Some of the rows or of the columns, as an operator and as the truth."""
        cut = scipy.sparse.eye_array(self.n, self.n // 2 + 1, dtype=np.finfo(self.dtype).dtype)
        A, dense = mfree.asoperator(self.A), cut.toarray()
        return self.pick(
            (self.A, self.matrix),
            (A @ cut, self.matrix @ dense),
            (cut.T @ A, dense.T @ self.matrix),
        )
