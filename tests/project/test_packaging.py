"""What is declared, what is locked, and how users are told to install more."""

import ast
import re
import shlex
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from opentelemetry_instrumentation_matcha._hints import OURS, install_extra
from support.jobs import ROOT

PYPROJECT = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())
CORE, EXTRAS = PYPROJECT["project"]["dependencies"], PYPROJECT["project"]["optional-dependencies"]
DECLARED = [Requirement(line) for lines in (CORE, *EXTRAS.values()) for line in lines]
USED_IF_PRESENT = ("amdsmi", "pytorch_lightning")  # ROCm brings the first, and the second stands in for lightning


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level=0):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(ast.Attribute(attr="import_module"), [ast.Constant(module)]):
                yield module


def modules_of(name):
    """By file, since several packages share the namespaces `opentelemetry` and `google`."""
    try:
        files = metadata.files(name)
    except metadata.PackageNotFoundError:  # it is for another platform
        return {name.replace("-", "_")}
    return {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files if file.suffix == ".py"}


def test_every_import_is_declared():
    provided = {"", *sys.stdlib_module_names, *USED_IF_PRESENT}.union(*(modules_of(each.name) for each in DECLARED))
    undeclared = {
        name
        for path in (ROOT / "src").rglob("*.py")
        for name in imports_in(path)
        if provided.isdisjoint(name.rsplit(".", cuts)[0] for cuts in range(name.count(".") + 1))
    }
    assert undeclared == set()


def test_the_lock_has_only_versions_and_meets_every_requirement():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    assert [line for line in lines if not re.fullmatch(r"[\w-]+==[\w.]+( ; [^/@]+)?", line)] == []
    locked = [re.split("==| ", line)[:2] for line in lines]
    groups = [line for group in PYPROJECT["dependency-groups"].values() for line in group if isinstance(line, str)]
    for wanted in [*DECLARED, *map(Requirement, groups)]:
        versions = [version for name, version in locked if name == canonicalize_name(wanted.name)]
        assert any(wanted.specifier.contains(version, True) for version in versions), f"{wanted}: run `make lock`"


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_hint_installs_the_extras_packages_into_this_python(extra):
    command = shlex.split(install_extra(extra))
    assert sys.executable in command
    hinted = {Requirement(word) for word in command[max(command.index("install"), command.index(sys.executable)) + 1 :]}
    assert hinted >= {Requirement(line.partition(";")[0]) for line in EXTRAS[extra]}


def test_nothing_asks_an_index_for_this_project():
    """It is not on PyPI, so the name could fetch a stranger's package."""
    paths = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("src/**/*.md"), *ROOT.glob("src/**/*.py")]
    by_name = re.compile(rf"(install [^`\n/]*({OURS}|{{OURS}})|{OURS}\[)(?!.* @ git)")
    assert [path for path in paths if by_name.search(path.read_text())] == []
