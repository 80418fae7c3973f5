"""Copies the packaged skill to where coding agents look for one, and keeps the copies current until they are edited."""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from ._files import FileError, open_text, replace_file
from ._messages import CommandError, say

_SKILL = Path("matcha-energy", "SKILL.md")
FOLDERS = (Path(".agents", "skills"), Path(".claude", "skills"))
PACKAGED = Path(__file__).parent / FOLDERS[0] / _SKILL
_MOST_BYTES = 2**20  # far more than any copy of ours, so that a larger file need not be read
# A copy ends with a digest of the rest, so that any release can tell whether any other's has been edited.
_FOOTER = "\n<!-- matcha skills install keeps this file current until it is edited. sha256:{} -->\n"
_WITH_FOOTER = re.compile(r"(.*)\n<!-- matcha [^\n]* sha256:([0-9a-f]{64}) -->\s*", re.DOTALL)


def install_skill(project: Path) -> bool:
    """Installs a copy for each kind of agent, says what became of it, and returns whether none failed."""
    try:
        skill = PACKAGED.read_text(encoding="utf-8")
    except OSError as error:
        raise CommandError(f"cannot read {PACKAGED} ({error.strerror}); install the package again") from error
    succeeded = True
    for path in (project / folder / _SKILL for folder in FOLDERS):
        try:
            say(f"{path} {_install_copy(skill, path)}")
        except (OSError, FileError) as error:
            say(f"cannot install {path}: {error.strerror}" if isinstance(error, OSError) else f"cannot install {error}")
            succeeded = False
    return succeeded


def _install_copy(skill: str, path: Path) -> str:
    """Installs or updates one copy, and says what became of it."""
    copy = (skill + _FOOTER.format(_digest(skill))).encode()
    if not os.path.lexists(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, copy)
        return "is installed"
    found = _text_of(path)
    parts = _WITH_FOOTER.fullmatch(found)
    unedited = parts[1] if parts and parts[2] == _digest(parts[1]) else None
    if skill in (unedited, found):  # a link to the packaged file has no footer
        return "is up to date"
    if unedited is None:
        return "has been edited, so it is left as it is; to get this version, move it away and run this again"
    replace_file(path.resolve(), copy)
    return "is updated"


def _text_of(path: Path) -> str:
    """Reads a copy as text, so that the encoding and line endings that git or an editor gave it are no edit."""
    if not path.is_file() or path.stat().st_size > _MOST_BYTES:
        return ""
    with open_text(path) as text:
        return text.read()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
