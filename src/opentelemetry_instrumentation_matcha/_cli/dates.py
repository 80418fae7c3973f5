"""Reads dates and times as people type them, and refuses those that could mean two things."""

from __future__ import annotations

import argparse
import calendar
import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo

_EXAMPLES = "2026-12-01, 2026-12, 1 Dec 2026, '2026-12-01 14:30', yesterday, '7 days ago' or 'last month'"
_DAYS_AGO = {"": 0, "today": 0, "yesterday": 1, "tomorrow": -1}
_AGO = re.compile(r"([0-9]{1,4}) (day|week)s? ago")
_MONTHS_AGO = {"this month": 0, "last month": 1}
_YEARS = range(1970, 3000)
_DASH = re.compile("[\u2010-\u2015\u2212]")  # that a word processor puts for a hyphen
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_COMPACT_TIME = re.compile(r"(?<=^[0-9]{8})t([0-9]{2})([0-9]{2})([0-9]{2})")
_YEAR_AFTER_TIME = re.compile(r"( [0-9]+:[0-9:]+(?: [a-z]+)?) ([0-9]{4})$")  # as `date` prints it
_ZONE = r"(?P<zone>z|utc|gmt)? ?(?:(?P<sign>[+-])(?P<hours>[0-9]{1,2}):?(?P<minutes>[0-5][0-9])?)?"
_TIME = re.compile(
    r"(?:^|,? (?:at )?|(?<=[0-9])[t_])(?P<hour>[0-9]{1,2})(?=:| ?[ap]\.?m)"
    rf"(?::(?P<minute>[0-9]{{2}})(?::(?P<second>[0-9]{{2}}(?:\.[0-9]+)?))?)? ?(?:(?P<half>[ap])\.?m\.?)? ?{_ZONE}$"
)
_ZONE_ALONE = re.compile(rf"(?:(?= ?(?:z|utc|gmt))|(?= [+-]|\+)) ?{_ZONE}$")


def first_moment(text: str) -> float:
    """Returns the Unix time at which a date begins, as an argparse type."""
    return _period(text)[0]


def last_moment(text: str) -> float:
    """Returns the Unix time at which a day, month or year is over, as an argparse type. A time stands for itself."""
    return _period(text)[1]


def _period(typed: str) -> tuple[float, float]:
    text = _WEEKDAY.sub("", " ".join(_DASH.sub("-", typed).lower().split()))
    text = _YEAR_AFTER_TIME.sub(r" \2\1", _COMPACT_TIME.sub(r"t\1:\2:\3", text))
    try:
        if text == "now":
            return (now := datetime.now().timestamp()), now
        if not text:
            raise ValueError("it is empty")
        clock = _TIME.search(text)
        ending = clock or _ZONE_ALONE.search(text)
        zone = _zone(ending) if ending else None
        first, after = _days(text[: ending.start()] if ending else text, datetime.now(zone).date())
        start, end = (datetime.combine(day, time(), zone) for day in (first, after))
        if not clock:
            return start.timestamp(), end.timestamp()
        if (after - first).days > 1:
            raise ValueError("it has a time but no day")
        return (moment := _unix_time(start + _time_of_day(clock))), moment
    except (ValueError, OverflowError) as error:
        raise argparse.ArgumentTypeError(f"cannot read the date {typed!r:.60}: {error}") from None


def _days(text: str, today: date) -> tuple[date, date]:
    """Returns the first day of a day, month or year, and the first day after it."""
    if text in _DAYS_AGO:
        return (first := today - timedelta(_DAYS_AGO[text])), first + timedelta(1)
    if ago := _AGO.fullmatch(text):
        return _days(str(today - timedelta(**{f"{ago[2]}s": int(ago[1])})), today)
    if text in _MONTHS_AGO:
        years, months = divmod(today.year * 12 + today.month - 1 - _MONTHS_AGO[text], 12)
        return _days(f"{years}-{months + 1}", today)
    year, month, day = _numbers(text)
    if year not in _YEARS:
        raise ValueError(f"the year must be from {_YEARS[0]} to {_YEARS[-1]}")
    if month is None:
        return date(year, 1, 1), date(year + 1, 1, 1)
    if day is None:
        return (first := date(year, month, 1)), first + timedelta(calendar.monthrange(year, month)[1])
    return (first := date(year, month, day)), first + timedelta(1)


def _numbers(text: str) -> tuple[int, int | None, int | None]:
    """Returns the year, and the month and the day if there are any."""
    text = re.sub(r"^([0-9]{4})([0-9]{2})([0-9]{2})$", r"\1-\2-\3", text)
    words = re.findall(r"[0-9]+|[a-z]+|[^-/., ]", re.sub(r"(?<=[0-9])(?:st|nd|rd|th)\b| of\b", "", text))
    named = [_month(word) for word in words if not re.fullmatch("[0-9]{1,2}|[0-9]{4}", word)]
    years = [word for word in words if re.fullmatch("[0-9]{4}", word)]
    small = [int(word) for word in words if re.fullmatch("[0-9]{1,2}", word)]
    if not 0 < len(words) <= 3 or None in named or len(named) > 1 or len(years) > 1 or text.startswith("-"):
        raise ValueError(f"write it as {_EXAMPLES}")
    if not years:
        raise ValueError("it is ambiguous without a year of four digits; write it as 2026-12-01")
    year = int(years[0])
    if len(small) == 2 and words[0] != years[0]:
        low, high = sorted(small)
        if 0 < low < high <= 12:
            readings = f"{year}-{low:02}-{high:02} or {year}-{high:02}-{low:02}"
            raise ValueError(f"it is ambiguous, since the day or the month may come first; write {readings}")
        small = [low, high]
    month, day = [*named, *small, None, None][:2]
    return year, month, day


def _month(word: str) -> int | None:
    names = enumerate(calendar.month_name)
    return next((number for number, name in names if len(word) >= 3 and name.lower().startswith(word)), None)


def _zone(match: re.Match[str]) -> tzinfo | None:
    if not match["sign"]:
        return timezone.utc if match["zone"] else None
    if int(match["hours"]) > 14:
        raise ValueError("an offset from UTC is at most 14 hours")
    offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
    return timezone(offset if match["sign"] == "+" else -offset)


def _time_of_day(clock: re.Match[str]) -> timedelta:
    hour, minute, second = int(clock["hour"]), int(clock["minute"] or 0), float(clock["second"] or 0)
    if minute >= 60 or second >= 60 or (hour, minute, second) > (24, 0, 0) or (clock["half"] and not 1 <= hour <= 12):
        raise ValueError("there is no such time of day")
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "p")
    return timedelta(hours=hour, minutes=minute, seconds=second)


def _unix_time(moment: datetime) -> float:
    if moment.timestamp() != moment.replace(fold=1).timestamp():
        raise ValueError("it is ambiguous, since the clocks change in that hour; add an offset such as +01:00")
    return moment.timestamp()
