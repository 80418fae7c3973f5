"""This module demangles kernels' names, and matches the different spellings that tools give them.

For one kernel, Nsight Compute and a torch.profiler trace may have:

    void fill<4, Functor<float>, 1>(int, T2)
    void at::native::fill<4u, at::native::Functor<float>, true>(int, at::native::Functor<float>)
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import re
from collections.abc import Callable, Iterable

ANONYMOUS_NAMESPACE = r"\(anonymous namespace\)::|<?unnamed>::"

_CXX_RUNTIMES = ("libstdc++.so.6", "libc++abi.so.1", "libc++abi.dylib")
_TO_COMMON_SPELLING = (
    (ANONYMOUS_NAMESPACE, ""),
    (r"\bvoid (?=\w)", ""),  # a trace leaves out the return type of a lambda's function
    (r"(?<![\w>)\]}])(?:\w+::)+", ""),  # ncu drops some namespaces, or all
    (r"(?<=[<,]) ?\([\w ]+\)(?=-?\d)", ""),  # a cast
    (r"\b(\d+)[ul]+\b", r"\1"),
    (r"\btrue\b", "1"),
    (r"\bfalse\b", "0"),
    (r"\(instance (\d+)\)", r"#\1"),
    (r"\bconst\b|\s", ""),
    (r"\{", "["),
    (r"\}", "]"),
)


def demangle(symbol: str) -> str:
    """Return a C++ symbol as a trace spells it. It stays as it is if it is no C++, or there is no C++ runtime."""
    # Without the check, the runtime would take a kernel called `f` or `i` for the name of a type.
    if not (symbol.startswith("_Z") and (runtime := _cxx_runtime())):
        return symbol
    cxa_demangle, free = runtime
    if not (address := cxa_demangle(symbol.encode(errors="replace"), None, None, None)):
        return symbol
    name = ctypes.string_at(address).decode(errors="replace")
    free(ctypes.c_void_p(address))
    return name


@functools.cache
def _cxx_runtime() -> tuple[Callable[..., int | None], Callable[..., object]] | None:
    """Load `__cxa_demangle`, and the `free` that releases its results."""
    for library in _CXX_RUNTIMES:
        with contextlib.suppress(OSError, AttributeError):
            cxa_demangle = ctypes.CDLL(library)["__cxa_demangle"]
            cxa_demangle.restype = ctypes.c_void_p
            return cxa_demangle, ctypes.CDLL(None).free
    return None


class NameIndex:
    """An index finds a kernel's name among known ones, even if another tool has spelt it."""

    def __init__(self, known: Iterable[str]) -> None:
        self._by_spelling: dict[tuple[int, str], list[str]] = collections.defaultdict(list)
        for name in known:
            for spelling in enumerate(_spellings(name)):
                self._by_spelling[spelling].append(name)

    def find(self, name: str) -> str | None:
        """Return the known name that matches most exactly, or None if none does or several do."""
        *spellings, function = _spellings(name)
        if function == name:  # ncu was asked for bare function names
            spellings.append(function)
        for spelling in enumerate(spellings):
            if matches := self._by_spelling.get(spelling):
                return matches[0] if len(matches) == 1 else None
        return None


def _spellings(name: str) -> list[str]:
    """Spell a name ever less exactly: as it is, in a common way, without parameters, without template arguments."""
    common = name = demangle(name)
    for pattern, replacement in _TO_COMMON_SPELLING:
        common = re.sub(pattern, replacement, common)
    instance = common
    while (shorter := re.sub(r"\([^()]*\)", "", instance)) != instance:  # where ncu has T2, a trace has the type
        instance = shorter
    return [name, common, instance, instance.partition("<")[0]]
