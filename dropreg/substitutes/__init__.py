"""Pure, differentiable terms that stand in for dropout in a training loop of your own."""

from dropreg.substitutes.matched import add_l2, l2, l2_strengths
from dropreg.substitutes.terms import explicit, implicit, loss

__all__ = ["add_l2", "explicit", "implicit", "l2", "l2_strengths", "loss"]
