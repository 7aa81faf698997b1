"""The catalogue. To add a claim, declare it in a module here and write theory/NAME.md."""

import dataclasses

from dropreg.claims.theorems import (
    deep,
    descent,
    factorised,
    gaussian,
    glm,
    inference,
    linear,
    nonlinear,
    normalisation,
    rectified,
    shape,
    updates,
)
from dropreg.claims.theorems.algebra import IDENTITIES

_GROUPS = {
    "Linear heads": (linear,),
    "Nonlinear heads": (nonlinear, glm, shape, gaussian),
    "The single network and the ensemble": (inference,),
    "Networks": (factorised, deep, rectified, normalisation),
    "Training": (descent, updates),
}
CLAIMS = {
    claim.name: dataclasses.replace(claim, group=group, identity=IDENTITIES.get(claim.name))
    for group, modules in _GROUPS.items()
    for module in modules
    for claim in module.CLAIMS
}
