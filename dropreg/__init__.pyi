from . import penalty as penalty
from .claims.catalogue import verify as verify
from .core.estimate import Estimate as Estimate
from .core.head import Head as Head
from .penalty.gaps import InferenceGap as InferenceGap
from .penalty.gaps import L2Gap as L2Gap
from .penalty.gaps import inference_gap as inference_gap
from .penalty.gaps import l2_gap as l2_gap
