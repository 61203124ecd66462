"""Test problems with known answers. The random ones take `rng`, and are fixed without it."""

from functools import reduce
from typing import Any

import numpy as np
import scipy.sparse

from mfree.core.checks import (
    as_generator,
    check_array,
    check_choice,
    check_count,
    check_dims,
    check_real,
    floating_dtype,
)
from mfree.operators.convolution import Convolution


def _orthonormal(rows: int, columns: int, dtype: np.dtype, rng: np.random.Generator) -> np.ndarray:
    draws = rng.standard_normal((rows, columns))
    return np.linalg.qr(
        draws + 1j * rng.standard_normal(draws.shape) if dtype.kind == "c" else draws
    )[0]


def with_eigenvalues(values: Any, *, dtype: Any = np.float64, rng: Any = None) -> np.ndarray:
    """A dense Hermitian matrix with these eigenvalues and random eigenvectors."""
    values, dtype = check_array(values, "values", ndim=[1]), floating_dtype(dtype, "dtype")
    vectors = _orthonormal(len(values), len(values), dtype, as_generator(rng))
    matrix = (vectors * values) @ vectors.conj().T
    return ((matrix + matrix.conj().T) / 2).astype(dtype)


def with_singular_values(
    values: Any, shape: tuple[int, int], *, dtype: Any = np.float64, rng: Any = None
) -> np.ndarray:
    """A dense matrix with these singular values, then zeros, and random singular vectors."""
    values, dtype = check_array(values, "values", ndim=[1]), floating_dtype(dtype, "dtype")
    (m, n), rng = check_dims(shape, "shape"), as_generator(rng)
    if len(values) > min(m, n):
        raise ValueError(f"a {m} × {n} matrix cannot have {len(values)} singular values")
    left, right = (_orthonormal(size, len(values), dtype, rng) for size in (m, n))
    return ((left * values) @ right.conj().T).astype(dtype)


def laplacian(dims: Any) -> Any:
    """The Dirichlet Laplacian on a grid of that shape, as a CSR array. In 1-D it is [−1, 2, −1]."""
    lines = [
        scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(n, n))
        for n in reversed(check_dims(dims, "dims"))
    ]
    return scipy.sparse.csr_array(reduce(scipy.sparse.kronsum, lines))


def laplacian_eigenvalues(dims: Any) -> np.ndarray:
    """The eigenvalues of `laplacian(dims)`, ascending, in closed form."""
    lines = [
        4 * np.sin(np.arange(1, n + 1) * np.pi / (2 * n + 2)) ** 2 for n in check_dims(dims, "dims")
    ]
    return np.sort(reduce(np.add.outer, lines), axis=None)


def power_law_graph(n: int, *, degree: float = 10, exponent: float = 2.3, rng: Any = None) -> Any:
    """The adjacency of a connected, undirected graph whose degrees follow a power law, as CSR.

    The mean degree is about `degree`. A path through all nodes keeps the graph in one piece.
    """
    n, rng = check_count(n, "n", minimum=2), as_generator(rng)
    degree = check_real(degree, "degree", minimum=2)
    exponent = check_real(exponent, "exponent", minimum=2)
    weights = rng.permutation(np.arange(1, n + 1) ** (-1 / (exponent - 1)))
    ends = rng.choice(n, (2, int(n * (degree - 2) / 2)), p=weights / weights.sum())
    ends = np.hstack([ends[:, ends[0] != ends[1]], [np.arange(n - 1), np.arange(1, n)]])
    edges = scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends.astype(np.int32))), (n, n))
    return (edges + edges.T > 0).astype(np.float64)


def graph_laplacian(adjacency: Any) -> Any:
    """Degrees less adjacency, as a CSR array. Its null space holds the constants."""
    adjacency = scipy.sparse.csr_array(adjacency)
    return scipy.sparse.csr_array(
        scipy.sparse.diags_array(adjacency.sum(axis=1), dtype=None) - adjacency
    )


def points(n: int, dimension: int = 2, *, kind: str = "uniform", rng: Any = None) -> np.ndarray:
    """A cloud: `"uniform"` in the unit cube, standard `"normal"`, or `"clustered"` unevenly."""
    shape = check_count(n, "n", minimum=1), check_count(dimension, "dimension", minimum=1)
    check_choice(kind, "kind", ["uniform", "normal", "clustered"])
    rng = as_generator(rng)
    if kind == "uniform":
        return rng.random(shape)
    if kind == "normal":
        return rng.standard_normal(shape)
    centres, spreads = rng.standard_normal((20, dimension)), np.geomspace(0.02, 0.5, 20)
    cluster = rng.integers(20, size=n)
    return centres[cluster] + spreads[cluster, None] * rng.standard_normal(shape)


def blur(dims: Any, sigma: float = 2.0, *, mode: str = "reflect") -> Convolution:
    """Gaussian blur of images of that shape, as `scipy.ndimage.gaussian_filter` does it."""
    dims, sigma = check_dims(dims, "dims"), check_real(sigma, "sigma", minimum=1e-100)
    radius = int(4 * sigma + 0.5)
    line = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return Convolution(reduce(np.multiply.outer, [line / line.sum()] * len(dims)), dims, mode=mode)
