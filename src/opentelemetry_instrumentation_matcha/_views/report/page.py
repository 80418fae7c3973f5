"""Makes a report into one page that holds its own style, charting library and data, and writes it to a file."""

from __future__ import annotations

import contextlib
import importlib.resources
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..._analysis.report.model import Report
from ..._files import replace_file
from ..._hints import install_extra
from ..._messages import CommandError
from ..._records.reader import RunFileError, read_run_file
from ..._version import __version__
from .. import figures
from ..document import Markup, tag
from .layout import ReportDocument

MOST_RUNS = 40  # more could not be told apart, and would take the page past 10 MB

# With this, the browser itself lets nothing in the page reach a network.
_POLICY = "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval'; style-src 'unsafe-inline'; img-src data: blob:"
_RUN_FILE_ENDINGS = (".jsonl", ".jsonl.gz")
_PAGE_ENDINGS = (".html", ".htm")
_PAGE_OPENING = b"<!doctype html"


def check_page(path: Path) -> None:
    """Raises `CommandError` if plotly is missing, or if a page at `path` would replace anything but an earlier one."""
    with _writing(path):
        problem = _problem_with(path)
    if problem:
        raise CommandError(f"--html will not write to {path}, which {problem}; name a page, as in --html report.html")
    _plotly_script()


def write_page(path: Path, reports: Sequence[Report]) -> None:
    """Writes the page whole or not at all, so that a full disk does not cost the earlier one."""
    if len(reports) > MOST_RUNS:
        raise CommandError(f"a page holds at most {MOST_RUNS} runs, and these are {len(reports)}; name fewer files")
    page = _page(reports).encode()
    check_page(path)
    with _writing(path):
        if path.exists() and not path.is_file():  # a pipe or a device
            path.write_bytes(page)
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_file(target, page)


def _page(reports: Sequence[Report]) -> str:
    document = ReportDocument(reports)
    footer = tag("footer", f"Made by matcha {__version__}. The figures are for the GPUs alone.")
    body = tag("main", document.html(), footer)
    plots = json.dumps(document.charts.plots, separators=(",", ":")).replace("<", "\\u003c")
    title = figures.listed([figures.clip(report.name, 60) for report in reports], 3)
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            '<link rel="icon" href="data:,">',
            tag("title", f"{title}: GPU energy report"),
            tag("style", _resource("page.css")),
            "</head>\n<body>",
            body,
            tag("script", Markup(plots), type="application/json", id="charts"),
            tag("script", _plotly_script()),
            tag("script", _resource("page.js")),
            "</body>\n</html>\n",
        ]
    )


def _plotly_script() -> Markup:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise CommandError(f"--html needs plotly; run `{install_extra('report')}`") from error
    return Markup(get_plotlyjs())


def _resource(name: str) -> Markup:
    return Markup(importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8"))


def _problem_with(path: Path) -> str | None:
    if path.is_dir():
        return "is a folder"
    real = Path(os.path.realpath(path))
    if any(one.name.lower().endswith(_RUN_FILE_ENDINGS) for one in (path, real)):
        return "has the name of a run file"
    if not path.is_file() or not path.stat().st_size:
        return None
    with path.open("rb") as file:
        if file.read(len(_PAGE_OPENING)).lower() == _PAGE_OPENING:
            return None
    with contextlib.suppress(RunFileError):
        if next(read_run_file(path, lambda _: None), None):
            return "is a run file"
    return None if real.name.lower().endswith(_PAGE_ENDINGS) else "exists and is not a page"


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CommandError(f"cannot write {path}: {error.strerror}") from error
