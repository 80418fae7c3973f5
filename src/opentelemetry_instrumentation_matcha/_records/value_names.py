"""The names of the values that a job records: one for its spans and run file, and one for its gauge."""

from __future__ import annotations

import functools
import itertools
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator

from .._log import warn_once
from .._semconv import MOST_VALUES

_LONGEST_PLAIN = 64
_LONGEST = 200  # a metric's name may have 255 characters, with its prefix
_MOST_KEYS = 4096  # a job can make up a key for each step
_NOT_PLAIN = re.compile(r"[^a-z0-9_]+")
_MINUS = re.compile(r"^-|-(?![a-z0-9])")  # and not the hyphen of top-1
_GREEK_LETTER = re.compile(r"GREEK SMALL LETTER (?:FINAL )?(\w+)")
_SIGNS = {"+": "plus", "%": "percent"}


class ValueNames:
    """Gives each key that a job records a name of its own, which it keeps for the run.

    That is its plain form, as `train_loss` is of `Train/Loss`, unless that would lose letters or is another key's.
    Then it is the key as written, with a number after it if a back end would still take two gauges for one.

    Args:
        reserved: A name with a meaning of its own. Another key has it only until it comes as a key itself.
    """

    def __init__(self, reserved: str | None = None) -> None:
        self._reserved = reserved
        self._names: dict[str, str] = {}  # by key
        self._keys: dict[str, str] = {}  # by series
        self._lock = threading.RLock()

    def of(self, keys: Collection[str]) -> list[str]:
        """Return the names of the keys of one call."""
        try:
            return [self._names[key] for key in keys]
        except KeyError:
            with self._lock:
                new = self._name_new(keys)
                return [new.get(key) or self._names[key] for key in keys]

    def _name_new(self, keys: Collection[str]) -> dict[str, str]:
        """Name the keys that have no name yet, in a way that does not depend on their order."""
        if self._reserved in keys and self._reserved not in self._names and self._reserved in self._keys:
            del self._names[self._keys.pop(self._reserved)]
        plain = {key: _plain(key) for key in keys if key not in self._names}
        wanted, new = Counter(plain.values()), {}
        for key in sorted(plain, key=lambda key: (key != _series(key), key)):
            is_alone = plain[key] and wanted[plain[key]] == 1
            choices = itertools.chain([plain[key]] if is_alone else [], _as_written(key))
            name = new[key] = next(name for name in choices if _series(name) not in self._keys)
            if name not in (key, plain[key]):
                warn_once("value renamed", f"the value {key!r:.80} is kept as {name!r:.80}, so that it stays apart")
            self._names[key], self._keys[_series(name)] = name, key
        if len(self._keys) - (self._reserved in self._keys) > MOST_VALUES:
            warn_once(
                "value names",
                f"the job records values under more than {MOST_VALUES} names; "
                f"only the first {MOST_VALUES} have gauges, and a step holds at most {MOST_VALUES}",
            )
        while len(self._names) > _MOST_KEYS:
            key, name = self._names.popitem()
            del self._keys[_series(name)]
        return new


@functools.lru_cache(maxsize=4 * MOST_VALUES)
def gauge_name(name: str) -> str:
    """Spell a value's name as a metric's may end. OpenTelemetry allows only ASCII there, and ignores case."""
    if not _NOT_PLAIN.search(name):
        return _shortened(name)
    text = _MINUS.sub("_minus_", unicodedata.normalize("NFKD", name).lower())
    return _shortened("_".join(re.findall("[a-z0-9]+", "".join(map(_spelled, text))))) or "unnamed"


@functools.lru_cache(maxsize=_MOST_KEYS)
def search_form(name: str) -> str:
    """Return what a key has in common with the name that it is kept under, so that either finds the other."""
    return _plain(name) or printable_name(name).casefold()


def printable_name(key: str) -> str:
    """Return a key as written, as far as a terminal, JSON and OTLP can all carry it."""
    return "".join(c if c.isprintable() else "_" for c in _shortened(key.strip())) or "unnamed"


def _plain(key: str) -> str:
    """Return a key in lower case with `_` for punctuation, or nothing if it has letters or digits outside ASCII."""
    text = key.lower()
    if not text.isascii() and any(c.isalnum() and not c.isascii() for c in text):
        return ""
    return _NOT_PLAIN.sub("_", text).strip("_")[:_LONGEST_PLAIN]


def _as_written(key: str) -> Iterator[str]:
    yield (text := printable_name(key))
    yield from (f"{text}_{number}" for number in itertools.count(2))


def _series(name: str) -> str:
    """Return what Prometheus tells gauges apart by. It drops repeated and trailing underscores."""
    return "_".join(filter(None, gauge_name(name).split("_")))


def _spelled(character: str) -> str:
    if character.isascii():
        return f"_{_SIGNS[character]}_" if character in _SIGNS else character
    if greek := _GREEK_LETTER.fullmatch(unicodedata.name(character, "")):
        return f"_{greek[1].lower().replace('lamda', 'lambda')}_"
    return "" if unicodedata.combining(character) else f"_u{ord(character):04x}_"


def _shortened(text: str) -> str:
    """Long names tend to differ at one end or the other."""
    return text if len(text) <= _LONGEST else text[: _LONGEST // 2] + text[-_LONGEST // 2 :]
