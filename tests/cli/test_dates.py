"""The dates of `matcha usage --since` and `--until`."""

import argparse
import time
from datetime import date, datetime, timedelta

import pytest

from opentelemetry_instrumentation_matcha._cli import dates
from opentelemetry_instrumentation_matcha._cli.dates import first_moment, last_moment


@pytest.fixture(autouse=True)
def _berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


def unix(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize(
    "text",
    [
        *("2026-12-25", "2026/12/25", "2026.12.25", "20261225", "25/12/2026", "12/25/2026", "25.12.2026", "25-12-2026"),
        *("25 Dec 2026", "Dec 25 2026", "December 25, 2026", "25th of December 2026", "25-DEC-2026", "25. 12. 2026"),
        *("Fri, 25 Dec 2026", " 2026-12-25\u00a0", "2026 Dec 25", "25Dec2026", "2026-12-25+01:00"),
        "2026\u201312\u201325",
    ],
)
def test_a_day_is_read_however_it_is_typed(text):
    assert (first_moment(text), last_moment(text)) == (unix("2026-12-25T00:00+01:00"), unix("2026-12-26T00:00+01:00"))


@pytest.mark.parametrize(
    ("text", "first", "after"),
    [
        *((text, "2026-12-01T00:00+01:00", "2027-01-01T00:00+01:00") for text in ("2026-12", "Dec 2026", "12/2026")),
        ("2026", "2026-01-01T00:00+01:00", "2027-01-01T00:00+01:00"),
        ("2026/3/4", "2026-03-04T00:00+01:00", "2026-03-05T00:00+01:00"),
        ("Mar 4 2026", "2026-03-04T00:00+01:00", "2026-03-05T00:00+01:00"),
        ("04/04/2026", "2026-04-04T00:00+02:00", "2026-04-05T00:00+02:00"),
        ("Sept 1 2026", "2026-09-01T00:00+02:00", "2026-09-02T00:00+02:00"),
        ("1st August 2026", "2026-08-01T00:00+02:00", "2026-08-02T00:00+02:00"),
        ("2026-10-25", "2026-10-25T00:00+02:00", "2026-10-26T00:00+01:00"),
        ("2026-12-01 UTC", "2026-12-01T00:00+00:00", "2026-12-02T00:00+00:00"),
    ],
)
def test_a_date_stands_for_all_of_its_day_month_or_year(text, first, after):
    assert (first_moment(text), last_moment(text)) == (unix(first), unix(after))


@pytest.mark.parametrize(
    "text",
    [
        *("2026-12-01 14:30", "2026-12-01T14:30:00", "2026-12-01T13:30:00.000Z", "2026-12-01T08:30-05:00"),
        *("1 Dec 2026, 2:30 PM", "Dec 1 2026 at 2:30pm", "2026-12-01 19:00 +0530", "2026-12-01 13:30 UTC"),
        *("2026-12-01 15:30 GMT+2", "Tue Dec  1 13:30:00 UTC 2026", "20261201T133000Z"),
    ],
)
def test_a_time_stands_for_itself(text):
    assert first_moment(text) == last_moment(text) == unix("2026-12-01T13:30+00:00")


@pytest.mark.parametrize(
    ("text", "same"),
    [("7 days ago", "2026-12-27"), ("1 week ago", "2026-12-27"), ("This month", "2027-01"), ("last month", "2026-12")],
)
def test_a_date_may_be_counted_back_from_today(monkeypatch, text, same):
    class Clock(datetime):
        @classmethod
        def now(cls, tz=None):
            return cls(2027, 1, 3, 12, tzinfo=tz)

    monkeypatch.setattr(dates, "datetime", Clock)
    assert (first_moment(text), last_moment(text)) == (first_moment(same), last_moment(same))


def test_today_and_yesterday_are_local_days():
    before = date.today()
    start, end = first_moment("Today"), last_moment("yesterday")
    days = {unix(day.isoformat()) for day in (before, date.today())}  # midnight may pass
    assert {start, end} <= days
    assert date.fromtimestamp(first_moment("yesterday")) + timedelta(1) in (before, date.today())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("03/04/2026", "ambiguous, since the day or the month may come first; write 2026-03-04 or 2026-04-03"),
        ("3.4.2026 10:00", "ambiguous"),
        ("25/12/26", "year of four digits"),
        ("1 Dec", "year of four digits"),
        ("2026-10-25 02:30", "the clocks change"),
        ("2026-02-30", "day"),
        ("2026-13-01", "month"),
        ("2026-12 10:00", "no day"),
        ("2026-12-01 25:00", "no such time"),
        ("2026-12-01 10:00 CST", "write it as"),
        ("0001-01-01", "from 1970"),
        ("last week", "write it as"),
        ("", "empty"),
    ],
)
def test_a_doubtful_date_is_refused_with_the_reason(text, reason):
    with pytest.raises(argparse.ArgumentTypeError, match=reason):
        first_moment(text)
