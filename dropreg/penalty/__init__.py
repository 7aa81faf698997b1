"""What dropout adds to a head's loss, by several routes that share one call shape.

The penalty is R = mean over examples of E f(z) − f(μ), where f is the loss, z = (ξ⊙x)W + b is the
pre-activation under inverted dropout, and μ = xW + b is the one without.
"""

from dropreg.penalty.central_limit import gaussian
from dropreg.penalty.exact_value import exact
from dropreg.penalty.expansions import published_eq19, taylor
from dropreg.penalty.intervals import Bounds, bounds
from dropreg.penalty.sampling import monte_carlo

__all__ = ["Bounds", "bounds", "exact", "gaussian", "monte_carlo", "published_eq19", "taylor"]
