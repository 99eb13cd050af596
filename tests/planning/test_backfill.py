import math

from matrix.model.resources import Amount
from matrix.planning.backfill import Shadow, Usage, shadow


def cores(count):
    return Amount({"cores": count})


def test_the_shadow_falls_when_enough_holds_have_ended():
    holds = [Usage(50, cores(1)), Usage(20, cores(3)), Usage(10, cores(2))]
    assert shadow(0, cores(2), holds, cores(6)) == Shadow(20, cores(1))


def test_no_task_is_short_enough_behind_a_hold_of_unknown_length():
    holds = [Usage(10, cores(1)), Usage(math.inf, cores(1))]
    assert shadow(5, cores(2), holds, cores(4)) == Shadow(5, cores(0))


def test_of_unknown_holds_the_small_ones_are_assumed_to_end_first():
    holds = [Usage(math.inf, cores(4)), Usage(math.inf, cores(1))]
    assert shadow(0, cores(3), holds, cores(4)).extra == cores(0)
