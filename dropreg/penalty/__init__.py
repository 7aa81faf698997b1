"""What dropout adds to a loss, by several routes that share one call shape.

The penalty is R = mean over examples of E f(z) − f(μ), where f is the loss, z the logits under
inverted dropout, and μ the logits without it.
"""

from dropreg.penalty.formulas import bounds, exact, gaussian, published_eq19, taylor, taylor_by_site
from dropreg.penalty.sampled import monte_carlo
from dropreg.routes.intervals import Bounds

__all__ = [
    "Bounds",
    "bounds",
    "exact",
    "gaussian",
    "monte_carlo",
    "published_eq19",
    "taylor",
    "taylor_by_site",
]
