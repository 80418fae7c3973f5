"""`matcha skills install`: copies the packaged skill to where coding agents look for one."""

from __future__ import annotations

import argparse
import codecs
import contextlib
import hashlib
import os
import re
from pathlib import Path

from .._messages import CommandError, say

_SKILL = Path("matcha-energy", "SKILL.md")
_TARGETS = (Path(".agents", "skills"), Path(".claude", "skills"))
_PACKAGED = Path(__file__).parents[1] / _TARGETS[0] / _SKILL
_MOST_BYTES = 2**20
# A copy ends with a digest of the rest, so that any release can tell whether any other's has been edited.
_SEAL = b"\n<!-- matcha skills install keeps this file current until it is edited. sha256:%s -->\n"
_SEALED = re.compile(rb"(.*)\n<!-- matcha [^\n]* sha256:([0-9a-f]{64}) -->\s*", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    summary = f"Put the skill in {' and '.join(map(str, _TARGETS))}, overwriting no edited file"
    actions = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    install = actions.add_parser("install", help=summary, description=summary)
    install.add_argument(
        "project",
        nargs="?",
        type=Path,
        default=Path(),
        metavar="FOLDER",
        help="the project (default: the current folder), or your home folder for all projects",
    )


def run(arguments: argparse.Namespace) -> int:
    project = os.path.expanduser(arguments.project)  # noqa: PTH111  Path's raises for an unknown user
    if not os.path.isdir(project):  # noqa: PTH112
        raise CommandError(f"{project} is not a folder")
    try:
        skill = _plain(_PACKAGED.read_bytes())
    except OSError as error:
        raise CommandError(f"cannot read {_PACKAGED} ({error.strerror}); install the package again") from error
    status = 0
    for path in (Path(project, target, _SKILL) for target in _TARGETS):
        try:
            say(f"{path} {_install(skill, path)}")
        except OSError as error:
            say(f"cannot install {path}: {error.strerror}")
            status = 1
    return status


def _install(skill: bytes, path: Path) -> str:
    """Says what became of it."""
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _write_sealed(skill, path)
        return "is installed"
    found = _plain(path.read_bytes()) if path.is_file() and path.stat().st_size <= _MOST_BYTES else b""
    sealed = _SEALED.fullmatch(found)
    is_unedited = sealed and sealed[2] == _digest(sealed[1])
    if skill == (sealed[1] if sealed and is_unedited else found):  # a link to the packaged file has no seal
        return "is up to date"
    if not is_unedited:
        return "has been edited, so it is left as it is; to get this version, move it away and run this again"
    _write_sealed(skill, path.resolve())
    return "is updated"


def _write_sealed(skill: bytes, path: Path) -> None:
    """All or nothing, since a part would pass for an edit."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        unfinished.write_bytes(skill + _SEAL % _digest(skill))
        unfinished.replace(path)
    finally:
        with contextlib.suppress(OSError):
            unfinished.unlink()


def _plain(text: bytes) -> bytes:
    """Without what git or an editor does to a file that no one has changed."""
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    return text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def _digest(text: bytes) -> bytes:
    return hashlib.sha256(text).hexdigest().encode()
