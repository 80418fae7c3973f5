"""Attribution on the readings of real cards, replayed."""

import json

import pytest

from support.jobs import ROOT
from support.loads import REPLAY, overall, replay, scores

RECORDINGS = ROOT.parent / "shared/data/power"


@pytest.mark.skipif(not RECORDINGS.exists(), reason="the recordings are not here")
class TestRealCards:
    """Against an external meter, so the sensor's own error is included."""

    def scores(self, make_bench, card):
        with make_bench(REPLAY).running() as bench:
            bench.work(1.213, 58)
            replay(bench, json.loads((RECORDINGS / f"{card}-square.json").read_text()))
        return scores(bench), overall(bench)

    def test_an_a100s_brief_readings_are_unmixed(self, make_bench):
        found, every = self.scores(make_bench, "a100")
        assert (found["step"].error < 0.05, found["a"].error < 0.09, found["b"].error < 0.22) == (True, True, True)
        assert every.covered > 0.9

    def test_an_rtx_3090_that_averages_a_whole_step_is_not(self, make_bench):
        found, every = self.scores(make_bench, "rtx3090")
        assert every.fitted == 0
        assert found["a"].error < 0.12
        assert found["a"].covered > 0.7  # the sensor itself reads 5% low
