"""The manual names everything, its links lead somewhere, and its examples run."""

import re

import pytest

import opentelemetry_instrumentation_matcha as matcha
from opentelemetry_instrumentation_matcha import _semconv as names
from opentelemetry_instrumentation_matcha import callbacks, environment_variables, testing
from support.jobs import MATCHA, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
REFERENCE = (ROOT / "docs/reference.md").read_text()


def constants(module):
    named = (value for name, value in vars(module).items() if name.isupper() and name not in ("SCOPE", "OTHER_PHASES"))
    return [value for value in named if isinstance(value, str)]


def test_the_reference_has_every_name():
    settings = [variable.removeprefix("OTEL_PYTHON_MATCHA_") for variable in constants(environment_variables)]
    telemetry = [name + "<key>" if name.endswith(".") else name for name in constants(names)]
    assert [name for name in settings + telemetry if f"`{name}`" not in REFERENCE] == []
    assert [
        name
        for name in [*matcha.__all__, *callbacks.__all__, *testing.__all__]
        if not re.search(rf"[`.]{name}\b", REFERENCE)
    ] == []


@pytest.mark.parametrize(
    ("verb", "page"),
    [
        ("run", "command"),
        ("wrap", "command"),
        *((verb, verb) for verb in ("diff", "report", "upload", "doctor", "monitor")),
        ("kernels summary", "kernels"),
        ("kernels inspect", "kernel-binaries"),
        ("kernels counters", "kernel-counters"),
    ],
)
def test_every_flag_is_documented(jobs, verb, page):
    flags = set(re.findall(r"^  (--[a-z-]+)", jobs.run(MATCHA, *verb.split(), "--help").stdout, re.MULTILINE))
    assert flags
    assert flags <= set(re.findall(r"--[a-z-]+", (ROOT / f"docs/{page}.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_testing_example_runs():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/getting-started.md").read_text(), re.DOTALL)
    (example,) = [block for block in blocks if "simulate(" in block]
    assert "assert " in example
    exec(example, {})
