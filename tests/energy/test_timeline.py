"""Properties of the books that hold for any readings, however wild."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from opentelemetry_instrumentation_matcha._energy import Timeline

events = st.lists(
    st.tuples(
        st.one_of(st.floats(0.001, 0.3), st.floats(0.3, 6)),
        st.sampled_from(["power"] * 6 + ["counter"] * 3 + ["freeze", "reset", "leap", "flush"]),
        st.floats(1, 1000),
    ),
    min_size=20,
    max_size=150,
)
fractions = st.lists(st.floats(0, 1), min_size=2, max_size=20)


def play(history):
    """Yield the timeline after each event, and once more when all is settled."""
    timeline, now, counter, watts = Timeline(counter_age_s=0.1), 100.0, 5e6, 100.0
    timeline.add_power(now, watts)
    for seconds, kind, value in history:
        now += seconds
        counter = {"reset": 0.0, "leap": counter + 1e9, "freeze": counter}.get(kind, counter + watts * seconds)
        if kind == "power":
            timeline.add_power(now, watts := value)
        elif kind == "flush":
            timeline.settle_now(now)
        else:
            timeline.add_counter(now, counter)
        timeline.settle(now)
        yield timeline
    timeline.settle_now(now)
    yield timeline


def cuts(timeline, parts):
    return sorted(timeline.began + part * (timeline.settled_until - timeline.began) for part in parts)


@given(events, fractions)
def test_adjoining_windows_add_up_to_the_whole(history, parts):
    *_, timeline = play(history)
    times = cuts(timeline, parts)
    pieces = [timeline.tally(a, b).joules for a, b in pairwise(times)]
    whole = timeline.tally(times[0], times[-1]).joules
    assert sum(pieces) == pytest.approx(whole, abs=1e-6)
    assert all(0 <= piece <= whole for piece in pieces)


@given(events, fractions)
def test_a_window_is_consistent_with_itself(history, parts):
    *_, timeline = play(history)
    for a, b in pairwise(cuts(timeline, parts)):
        tally = timeline.tally(a, b)
        assert -1e-9 <= tally.known_s <= b - a + 1e-9
        assert tally.joules <= tally.peak_w * (b - a) + 1e-6
        assert tally.peak_w < 50_000


@given(events)
def test_the_total_never_falls_and_what_is_settled_never_changes(history):
    settled = []
    for timeline in play(history):
        settled.append((timeline.settled_until, timeline.tally(0, timeline.settled_until).joules))
    assert settled == sorted(settled)
    assert all(a <= b for (_, a), (_, b) in pairwise(settled))
    assert [timeline.tally(0, until).joules for until, _ in settled] == pytest.approx([j for _, j in settled])


def test_forgetting_the_past_leaves_the_present():
    timeline = Timeline(0.1)
    for tick in range(1000):
        timeline.add_power(tick / 10, 100 + tick % 7)
    timeline.settle(100)
    recent = timeline.tally(80, 90)
    timeline.forget(70)
    assert timeline.tally(80, 90) == recent
    assert timeline.tally(10, 20).known_s == 0
