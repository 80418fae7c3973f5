"""Whether a difference between two runs stands out from their noise. benchmarks/noise.py gives the rates."""

import pytest

from support.noise import FALSE_ALARM_LIMITS, share_that_stands_out


@pytest.mark.parametrize(("case", "at_most"), FALSE_ALARM_LIMITS.items(), ids=str)
def test_noise_alone_rarely_stands_out(case, at_most):
    assert share_that_stands_out(*case, trials=200) <= at_most


def test_a_real_change_stands_out():
    assert share_that_stands_out(6, 10, 0.5, change_j=8, trials=200) > 0.9
