import math

from matrix.model.resources import Amount
from matrix.planning.backfill import Shadow, Usage, shadow


def cores(count):
    return Amount({"cores": count})


def test_the_shadow_falls_when_enough_usages_have_ended():
    usages = [Usage(50, cores(1)), Usage(20, cores(3)), Usage(10, cores(2))]
    assert shadow(0, cores(2), usages, cores(6)) == Shadow(20, cores(1))


def test_no_task_is_short_enough_behind_a_usage_of_unknown_length():
    usages = [Usage(10, cores(1)), Usage(math.inf, cores(1))]
    assert shadow(5, cores(2), usages, cores(4)) == Shadow(5, cores(0))


def test_of_unknown_usages_the_small_ones_are_assumed_to_end_first():
    usages = [Usage(math.inf, cores(4)), Usage(math.inf, cores(1))]
    assert shadow(0, cores(3), usages, cores(4)).extra == cores(0)
