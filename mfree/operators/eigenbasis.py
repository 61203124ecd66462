"""Hermitian operators `Q Λ Qᴴ` whose structure gives a fast Q, and so any function of them."""

import copy
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from mfree.operators.base import Operator
from mfree.operators.spectrum import Spectrum
from mfree.operators.terms import Terms


class Eigenbasis(ABC):
    """Nothing is computed until it is asked for. Values are in the order of `spectrum`."""

    name: str
    setup_cost: float
    cost: float  # of `with_values` for each column
    formed_bytes = 0.0  # of the dense matrices that the set-up makes
    _scale, _shift = 1.0, 0.0

    @abstractmethod
    def _own_spectrum(self) -> Spectrum: ...

    @abstractmethod
    def with_values(self, values: np.ndarray, dtype: np.dtype) -> Operator:
        """Q diag(values) Qᴴ, to be applied forwards. The dtype is complex if either is."""

    @abstractmethod
    def diagonal(self, values: np.ndarray) -> np.ndarray:
        """The diagonal of that."""

    @cached_property
    def spectrum(self) -> Spectrum:
        return self._own_spectrum().scaled(self._scale).shifted(self._shift)

    def changed(self, scale: float, shift: float = 0.0) -> "Eigenbasis":
        """That of the operator times a number, plus a shift."""
        other = copy.copy(self)
        vars(other).pop("spectrum", None)
        other._scale, other._shift = scale * self._scale, scale * self._shift + shift
        return other


def known_eigenbasis(terms: Terms, memory: float) -> Eigenbasis | None:
    """Of a multiple of one structured operator, plus a shift, if it fits in that memory."""
    if len(terms.others) != 1 or terms.rows is not None:
        return None
    scale, part = terms.others[0]
    basis = part.eigenbasis(is_squared=False)
    return basis.changed(scale, terms.shift) if basis and basis.formed_bytes <= memory else None
