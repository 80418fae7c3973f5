"""Takes secrets out of a command line before it is stored. When in doubt it hides."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

HIDDEN = "***"

# These bound the time that the patterns take, and the size of a process's first record.
_LONGEST_ARGUMENT = 4096
_MOST_ARGUMENTS = 1024
_SHORTEST_KNOWN_SECRET = 8  # a shorter value, such as 1 or true, would match harmless arguments
# Searched for in a name's words, in lower case with spaces between them.
_SECRET_NAME = re.compile(
    r"secret|passw(or)?d|passphrase|credential|authorization|webhook|honeycomb team"
    r"|token\b|\b(jwt|creds)\b|(api|access|account|auth|private|license) ?keys?\b"
    r"|\b(key( id)?|pass|pwd|pw|pat|auth|bearer|headers?|cookie|dsn|sig(nature)?)$"
)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_SHAPES = re.compile(
    r"(?<=://)([^/\s]+|[^/\s:]+:(?![0-9]+/)[^\s@]+)(?=@)"  # a URL's user and password
    r"|(?<=hooks.slack.com/services/)[^\s\"']+|(?<=/api/webhooks/)[^\s\"']+|(?<= -u )[^\s:\"']+:[^\s\"']+"
    r"|(?<=\bBearer )[^\s\"']+|(?<=\bBasic )[^\s\"']+|(?<=\bwandb login )[^\s\"';&|-][^\s\"';&|]*"
    r"|\b(hf_|gh[pousr]_|github_pat_|glpat-|glc_|sk-|xox[abprs]-|wandb_v1_|AKIA|ASIA|AIza|eyJ)[\w.-]{16,}"
)
_NAME = re.compile(r"""([\w.-]+)(["']?\s*[=:]\s*|\s+)?""")
_VALUE = re.compile(r""""[^"]*"|'[^']*'|((Bearer|Basic|Token) +)?[^\s"';&|}]+""")


def redact_command(command: Sequence[str], environ: Mapping[str, str]) -> list[str]:
    """Hide the values of options with secret names, well-known kinds of token, and the environment's secrets."""
    known = [
        value for name, value in environ.items() if len(value) >= _SHORTEST_KNOWN_SECRET and _is_secret_variable(name)
    ]
    redacted: list[str] = []
    for position, argument in enumerate(command[:_MOST_ARGUMENTS]):
        name, equals, _ = argument.partition("=")
        if _follows_secret_option(argument, command[max(0, position - 2) : position]):
            redacted.append(HIDDEN)
        elif equals and re.fullmatch(r"[\w.+-]+", name) and _is_secret_name(name):  # the shell has unquoted its value
            redacted.append(f"{name}={HIDDEN}")
        else:
            redacted.append(redact_text(argument, known))
    return redacted


def redact_text(text: str, known_secrets: Sequence[str] = ()) -> str:
    """Hide the secrets in a URL, a shell script, JSON or a message."""
    for secret in sorted(known_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    text = _SECRET_SHAPES.sub(HIDDEN, text[: 2 * _LONGEST_ARGUMENT])
    kept, position = [], 0
    while name := _NAME.search(text, position):
        kept.append(text[position : name.end()])
        position = name.end()
        takes_value = name[2] and (name[2].strip() or name[1].startswith("-"))
        if takes_value and _is_secret_name(name[1]) and (value := _VALUE.match(text, position)):
            kept.append(HIDDEN)
            position = value.end()
    text = "".join([*kept, text[position:]])
    return text if len(text) <= _LONGEST_ARGUMENT else text[:_LONGEST_ARGUMENT] + "..."


def _follows_secret_option(argument: str, before: Sequence[str]) -> bool:
    if not before or argument.startswith("--"):
        return False
    option = before[-1]
    if option in ("-u", "--user"):
        return ":" in argument
    if option == "-H" or list(before) == ["wandb", "login"]:
        return True
    return bool(re.fullmatch(r"-[\w.-]+|[A-Z][A-Z0-9_.]+", option)) and _is_secret_name(option)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(" ".join(_WORD.findall(name)).lower()))


def _is_secret_variable(name: str) -> bool:
    return name not in ("PWD", "OLDPWD") and _is_secret_name(name)
