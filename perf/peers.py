"""The peers' products, solves and factorisations, each written the way that it runs fastest."""

import importlib
import math
import os
import sys
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.sparse.linalg

import mfree


@cache
def mkl_product():
    os.environ.setdefault("MKL_RT", str(next(Path(sys.prefix, "lib").glob("libmkl_rt.so*"))))
    from sparse_dot_mkl import dot_product_mkl

    return dot_product_mkl


def torch_entries(kind, left, right, right_norms):
    import torch

    halved = torch.addmm(right_norms, left, right.T).sub_(left.square().sum(1, keepdim=True) / 2)
    if kind == "gaussian":  # halved is −r²/2
        return halved.exp_()
    factor = {"matern12": 1, "matern32": 3, "matern52": 5}[kind]
    r = halved.mul_(-2 * factor).clamp_min_(0).sqrt_()
    decay = r.neg().exp_()
    if kind == "matern12":
        return decay
    return (r if kind == "matern32" else r.addcmul_(r, r, value=1 / 3)).add_(1).mul_(decay)


def tiled_tensors(kind, X, V, rows):
    import torch

    norms = X.square().sum(1) / -2
    return torch.cat([torch_entries(kind, part, X, norms) @ V for part in X.split(rows)])


def tiled_torch(kind, X, V, rows=64):
    import torch

    return tiled_tensors(kind, torch.from_numpy(X), torch.from_numpy(V), rows).numpy()


def keops_product(kind, X):
    import pykeops

    library = "numpy" if isinstance(X, np.ndarray) else "torch"
    LazyTensor = importlib.import_module(f"pykeops.{library}").LazyTensor

    pykeops.set_verbose(False)
    squared = LazyTensor(X[:, None]).sqdist(LazyTensor(X[None]))
    if kind == "gaussian":
        return (-squared / 2).exp().__matmul__
    r = ({"matern12": 1, "matern32": 3, "matern52": 5}[kind] * squared).sqrt()
    polynomial = {"matern12": 1, "matern32": 1 + r, "matern52": 1 + r + r**2 / 3}[kind]
    return (polynomial * (-r).exp()).__matmul__


def symmetric_lu(S):
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    return scipy.sparse.linalg.splu(S.tocsc(), "MMD_AT_PLUS_A", **options)


def sparse_logdet(S):
    return float(np.log(np.abs(symmetric_lu(S).U.diagonal())).sum())


def shifted_kernel(X, shift, **kernel):
    """Peers are given mfree's own entries, which are the fastest way to form the matrix."""
    matrix = mfree.Kernel(X, **kernel).toarray()
    matrix[np.diag_indices(len(X))] += shift
    return matrix


def dense_cholesky(X, y, shift, **kernel):
    matrix = shifted_kernel(X, shift, **kernel)
    factor = scipy.linalg.cho_factor(matrix, lower=True, overwrite_a=True, check_finite=False)
    return scipy.linalg.cho_solve(factor, y, check_finite=False)


def _stored_kernel(X, kind, lengthscale):
    import torch

    return torch.from_numpy(mfree.Kernel(X, kind=kind, lengthscale=lengthscale).toarray().T)


def gpytorch_solve(X, y, shift, rank, rtol, deadline, **kernel):
    """GPyTorch's pivoted Cholesky preconditioner and CG, on the stored matrix."""
    import torch
    from linear_operator import operators, settings, utils

    K = _stored_kernel(X, **kernel)
    noise = operators.ConstantDiagLinearOperator(torch.tensor([shift], dtype=K.dtype), len(K))
    system = operators.DenseLinearOperator(K) + noise

    def multiply(v):
        deadline()
        return K @ v + shift * v

    with (
        settings.max_preconditioner_size(rank),
        settings.preconditioner_tolerance(0),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        preconditioner = system._preconditioner()[0]
        options = {
            "tolerance": rtol,
            "eps": 1e-30,
            "max_iter": 5000,
            "preconditioner": preconditioner,
        }
        return utils.linear_cg(multiply, torch.from_numpy(y)[:, None], **options)[:, 0].numpy()


def rlaopt_solve(X, y, shift, rank, rtol, deadline, **kernel):
    """rlaopt's Nyström PCG, on the stored matrix."""
    import torch
    from rlaopt.linalg import LinSys, NystromConfig
    from rlaopt.solvers import PCG, PCGConfig

    torch.set_default_dtype(torch.float64)
    system = LinSys(_stored_kernel(X, **kernel), torch.from_numpy(y)[:, None], reg=shift)
    config = NystromConfig(rank_init=rank, base_damping=shift)
    solver, x = PCG(system, PCGConfig(preconditioner_config=config)), system.w.clone()
    state = solver.init_state(x)
    while float(state.res_norm.detach().max()) > rtol * math.sqrt(y @ y):
        deadline()
        x, state = solver.step(x, state)
    return x[:, 0].detach().numpy()
