"""Solves, SVDs, traces and log-determinants of matrices that are too large to form."""

from importlib import import_module
from types import ModuleType

from mfree import gallery
from mfree.backends.cpu.threads import threads
from mfree.core.errors import ConvergenceError
from mfree.core.monitor import Progress
from mfree.core.results import SVD, Eigh, Estimate, FunctionProduct, Likelihood, Solution
from mfree.estimators.diagonal import diagonal
from mfree.estimators.funm import funm_multiply
from mfree.estimators.likelihood import gaussian_likelihood
from mfree.estimators.logdet import logdet
from mfree.estimators.trace import trace
from mfree.lowrank.nystrom import Nystrom, nystrom
from mfree.operators.base import Operator
from mfree.operators.convert import asoperator
from mfree.operators.convolution import Convolution
from mfree.operators.derived import Centered, Dilation, Gram
from mfree.operators.diagonal import Diagonal, Identity
from mfree.operators.kernel import Kernel
from mfree.operators.kronecker import Kronecker
from mfree.operators.low_rank import LowRank
from mfree.operators.toeplitz import Circulant, Toeplitz
from mfree.solvers.inverse import Inverse
from mfree.solvers.linear import lstsq, minres, pcg, solve
from mfree.spectral.eigh import eigh
from mfree.spectral.svd import svd

__all__ = [
    "SVD",
    "Centered",
    "Circulant",
    "ConvergenceError",
    "Convolution",
    "Diagonal",
    "Dilation",
    "Eigh",
    "Estimate",
    "FunctionProduct",
    "Gram",
    "Identity",
    "Inverse",
    "Kernel",
    "Kronecker",
    "Likelihood",
    "LowRank",
    "Nystrom",
    "Operator",
    "Progress",
    "Solution",
    "Toeplitz",
    "asoperator",
    "diagonal",
    "eigh",
    "funm_multiply",
    "gallery",
    "gaussian_likelihood",
    "logdet",
    "lstsq",
    "minres",
    "nystrom",
    "pcg",
    "solve",
    "svd",
    "threads",
    "trace",
]

# Modules that are loaded when they are first named.
_ON_DEMAND = ("mpi",)


def __getattr__(name: str) -> ModuleType:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'mfree' has no attribute {name!r}")
    return import_module(f"mfree.{name}")
