"""One warning for each cause, and no cause that hides another."""

import ast
from collections import Counter

from opentelemetry_instrumentation_matcha._log import Contained, captured_warnings
from support.jobs import ROOT


def test_no_two_warnings_share_a_cause():
    calls = [
        node.args
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "warn_once"
    ]
    fixed = [(cause.value, message) for cause, message in calls if isinstance(cause, ast.Constant)]
    assert len(fixed) > 20
    assert [cause for cause, count in Counter(cause for cause, _ in fixed).items() if count > 1] == []
    assert [cause for cause, message in fixed if isinstance(message, ast.Name)] == []  # it could be one of several


def test_each_kind_of_failure_is_reported_once():
    with captured_warnings() as messages:
        for error in (KeyError(1), KeyError(2), OSError("disk full")):
            with Contained("testing"):
                raise error
    assert messages == [
        "failed while testing (KeyError: 1); the job is not affected",
        "failed while testing (OSError: disk full); the job is not affected",
    ]
