"""A node's term: the time for which a batch system lets it run."""

import math
from typing import NamedTuple


class Term(NamedTuple):
    end: float = math.inf
    whole_s: float = math.inf
