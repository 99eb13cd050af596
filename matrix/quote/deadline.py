"""Finds the fewest nodes whose upper bound meets a deadline."""

import math
from typing import NamedTuple

from matrix.quote.quoter import Quote, Quoter

MOST_TRIES, MOST_MOLDABLE_TRIES = 8, 3
"""Each size of a large job takes a second or so, and more if its widths are planned anew."""


class DeadlineAnswer(NamedTuple):
    enough: Quote | None
    """The fewest nodes found that meet the deadline."""
    too_few: Quote | None
    """The most below those that miss it: one fewer, unless the search was cut short."""


def fewest_for(quoter: Quoter, deadline_s: float) -> DeadlineAnswer:
    """Starts where the work alone would fill the time."""
    most_tries = MOST_MOLDABLE_TRIES if quoter.is_moldable else MOST_TRIES
    enough = too_few = None
    nodes, tries = math.ceil(quoter.upper_node_s / deadline_s), 0
    while not (enough and tries >= most_tries and quoter.is_large):
        low = too_few.nodes + 1 if too_few else quoter.fewest
        high = enough.nodes - 1 if enough else quoter.most
        if low > high:
            break
        quote, tries = quoter.quote(min(max(low, nodes), high)), tries + 1
        if quote.upper_makespan_s <= deadline_s:
            enough = quote
        else:
            too_few = quote
        nodes = _next(quoter, deadline_s, DeadlineAnswer(enough, too_few), tries)
    return DeadlineAnswer(enough, too_few)


def _next(quoter: Quoter, deadline_s: float, found: DeadlineAnswer, tries: int) -> int:
    match found:
        case Quote() as enough, Quote() as too_few:
            if tries % 3 == 0:  # Interpolation alone can creep.
                return math.isqrt(enough.nodes * too_few.nodes)
            slow_s, quick_s = too_few.upper_makespan_s, enough.upper_makespan_s
            part = (slow_s - deadline_s) / (slow_s - quick_s)
            return math.ceil(1 / ((1 - part) / too_few.nodes + part / enough.nodes))
        case Quote() as enough, None:
            return enough.nodes - (1 << tries - 1)
        case None, Quote() as too_few if deadline_s > quoter.floor_s:
            times = too_few.upper_makespan_s / deadline_s
            return math.ceil(too_few.nodes * math.pow(times, tries) * max(1, tries - 1))
    return quoter.most
