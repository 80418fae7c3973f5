"""Reads long runs of steps, phases and running totals without decoding each, which is most of what reading takes.

A process's lines of one type differ only in their values. So one that has been decoded and checked serves as the
template of a regular expression, which accepts only valid values and picks out those that are used. Any line that does
not match takes the usual way, which alone reports errors.
"""

from __future__ import annotations

import abc
import collections
import json
import re
from typing import Any

from .._analysis.process import EnergyBatch, Process, StepBatch
from . import fields
from .fields import Fields

_FIRST_TEMPLATE = 64  # shorter runs do not repay the compiling
_BATCH_ROWS = 500
_WHOLE = r"(?:[1-9][0-9]{0,14}|0)"
_AMOUNT = r"(?:[1-9][0-9]{0,19}|0)(?:\.[0-9]+|(?:\.[0-9]+|)e-[0-9]+|)"  # the usual form first, which is faster
_NUMBER = f"-?{_AMOUNT}"
_STRING = r'"[ !#-\[\]-~]*"'
_STRINGS = rf"\[(?:{_STRING}(?:, ?{_STRING})*|)\]"
_DAY = r"(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_TIME = rf'"2[0-9]{{3}}-(?:{_DAY})T(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]\.[0-9]{{3}}Z"'
_OF_A_STEP = {"step": _WHOLE, "step_gap": _WHOLE, "duration_s": _AMOUNT, "energy_j": _AMOUNT}
_OF_A_GPU = dict.fromkeys(["energy_j", "power_w", "utilization", "temperature_c"], _AMOUNT) | {"throttled": _STRINGS}
_IDENTITY = ("type", "run_id", "process", "idx", "role")

_Columns = dict[str, dict[Any, tuple[str, ...]]]  # by what they are of, and then by name or GPU index


class Shortcut:
    def __init__(self) -> None:
        self._templates: dict[str, dict[str, _Template]] = {}  # by process id, which usematcha's lack, and type
        self._decoded: collections.Counter[tuple[str, str]] = collections.Counter()
        self._space = ""  # after colons and commas, in a file that another program has written again

    def take(self, line: str) -> bool:
        opening = line.find('"', line.find('"process":') + len('"process":')) + 1
        of_process = self._templates.get(line[opening : line.find('"', opening)]) or self._templates.get("", {})
        for template in of_process.values():
            if found := template.pattern.fullmatch(line):
                template.rows.append(found.groups())
                template.last_line = line
                if len(template.rows) >= _BATCH_ROWS:
                    template.flush()
                return True
        self._space = " " * ('": ' in line[:40])
        return False

    def before_decoded(self, process: Process, record: Fields) -> None:
        """Hand over the lines that must be added before a record that takes the usual way."""
        templates = self._templates.get(process.id or "", {})
        if template := templates.get("energy" if record["type"] == "session_end" else record["type"]):
            template.flush()
        if record["type"] == "metric" and (template := templates.get("step")):  # they may log the same name
            template.flush()

    def learn(self, process: Process, record: Fields) -> None:
        """From a record that has been checked."""
        kind = _KINDS.get(record["type"])
        if kind and record.get("role") != "other":  # such spans must not use up the chances of phases
            self._decoded[key := (process.id or "", record["type"])] += 1
            misses = self._decoded[key]
            # Ever more rarely, so that lines which never repeat cost little.
            if misses >= _FIRST_TEMPLATE and misses.bit_count() == 1 and kind.suits(record):
                self._templates.setdefault(key[0], {})[key[1]] = kind(process, record, self._space)

    def reset(self) -> None:
        """Hand over every line taken so far, and forget who wrote them."""
        for templates in self._templates.values():
            for template in templates.values():
                template.flush()
        self._templates.clear()
        self._decoded.clear()


class _Template(abc.ABC):
    def __init__(self, process: Process, record: Fields, space: str) -> None:
        self._process = process
        self._colon, self._comma = f":{space}", f",{space}"
        self._groups: list[tuple[str, Any]] = []  # where in the columns each belongs
        self.pattern = re.compile(self._object(record, "record"))
        self.rows: list[tuple[str, ...]] = []
        self.last_line = ""

    @classmethod
    def suits(cls, record: Fields) -> bool:
        indices = [index for index, _ in fields.gpus(record)]
        return record.get("duration_s") is not None and len(set(indices)) == len(indices)

    @abc.abstractmethod
    def flush(self) -> None: ...

    @abc.abstractmethod
    def _used(self, members: Fields, name: str, place: str) -> str | None:
        """The pattern of a value that the reader looks at."""

    def _take_columns(self) -> _Columns:
        columns: _Columns = collections.defaultdict(dict)
        for (place, name), column in zip(self._groups, zip(*self.rows, strict=True), strict=True):
            columns[place][name] = column
        self.rows.clear()
        return columns

    def _object(self, members: Fields, place: str) -> str:
        patterns = (f"{_literal(name)}{self._colon}{self._value(members, name, place)}" for name in members)
        return rf"\{{{self._comma.join(patterns)}\}}"

    def _value(self, members: Fields, name: str, place: str) -> str:
        value = members[name]
        if value is None:
            return "null"
        if (place, name) == ("record", "gpus"):
            return rf"\[{self._comma.join(self._object(gpu, name) for gpu in value)}\]"
        if pattern := self._used(members, name, place):
            return pattern
        if name in _IDENTITY or type(value) is bool:
            return _literal(value)
        # A list or an object that we do not know never matches, which is only slower.
        return _STRING if type(value) is str else _AMOUNT

    def _capture(self, place: str, name: str | int, pattern: str) -> str:
        self._groups.append((place, name))
        return f"({pattern})"


class _StepTemplate(_Template):
    @classmethod
    def suits(cls, record: Fields) -> bool:
        has_all = all(record.get(name) is not None for name in _OF_A_STEP)
        return has_all and not record.get("warmup") and super().suits(record)

    def flush(self) -> None:
        if self.rows:
            columns = self._take_columns()
            times = {
                name: json.loads(column[-1]) for name, column in columns["record"].items() if name in ("ts", "end_ns")
            }
            end = fields.moment(times, "end_ns")
            self._process.add_steps(StepBatch(columns["record"], columns["gpus"], columns["train_metrics"], end))

    def _used(self, members: Fields, name: str, place: str) -> str | None:
        if place == "train_metrics":
            return self._capture(place, name, _NUMBER)
        if place == "gpus":
            return self._capture(place, int(members["idx"]), _AMOUNT) if name == "energy_j" else None
        if name in _OF_A_STEP:
            return self._capture(place, name, _OF_A_STEP[name])
        if name == ("ts" if members.get("end_ns") is None else "end_ns"):
            return self._capture(place, name, _TIME if name == "ts" else _AMOUNT)
        return self._object(members[name], name) if name == "train_metrics" else None


class _EnergyTemplate(_Template):
    def flush(self) -> None:
        if not self.rows:
            return
        self.rows.pop()  # the last replaces the process's total, for which all of it is needed
        if self.rows:
            columns = self._take_columns()
            self._process.add_energies(EnergyBatch(columns.pop("record")["duration_s"], columns))
        self._process.add_energy(json.loads(self.last_line))

    def _used(self, members: Fields, name: str, place: str) -> str | None:
        if place == "gpus":
            return self._capture(name, int(members["idx"]), _OF_A_GPU[name]) if name in _OF_A_GPU else None
        return self._capture(place, name, _AMOUNT) if name == "duration_s" else None


class _PhaseTemplate(_Template):
    """Their lines are only passed over, since the running totals hold them."""

    @classmethod
    def suits(cls, record: Fields) -> bool:
        return record.get("role") == "phase" and super().suits(record)

    def flush(self) -> None:
        self.rows.clear()

    def _used(self, members: Fields, name: str, place: str) -> str | None:
        return None


_KINDS: dict[str, type[_Template]] = {"step": _StepTemplate, "energy": _EnergyTemplate, "span": _PhaseTemplate}


def _literal(value: object) -> str:
    return re.escape(json.dumps(value))
