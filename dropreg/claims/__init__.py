"""Theorems about dropout checked by running them, and the means to state your own conjectures."""

from dropreg.claims.catalogue import check
from dropreg.claims.conjectures import Conjecture, identity, inequality, order
from dropreg.claims.constants import Constant, best_constant
from dropreg.claims.expectation import mean_over_masks
from dropreg.claims.minimising import minimiser
from dropreg.claims.variables import PSD, Keep, Labels, Orthogonal, Real, Simplex, Unit

__all__ = [
    "PSD",
    "Conjecture",
    "Constant",
    "Keep",
    "Labels",
    "Orthogonal",
    "Real",
    "Simplex",
    "Unit",
    "best_constant",
    "check",
    "identity",
    "inequality",
    "mean_over_masks",
    "minimiser",
    "order",
]
