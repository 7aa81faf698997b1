"""Types that several folders share."""

import os
from typing import Any

# Arrays in any nest of containers that JAX can flatten, which no static type describes.
type PyTree = Any

PathLike = str | os.PathLike[str]
