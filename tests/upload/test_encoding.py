"""What is packed by hand reads back as the library would have written it."""

import math

from hypothesis import example, given
from hypothesis import strategies as st
from opentelemetry.proto.trace.v1.trace_pb2 import Span

from opentelemetry_instrumentation_matcha._upload import encoding
from support.uploads import a_run, write

NAMES = st.text(st.characters(codec="utf-8"), max_size=150)


@given(NAMES, st.integers(-(2**63), 2**63 - 1), st.lists(st.floats(), min_size=1, max_size=20))
@example("n" * 120, 2**56, [math.inf] * 12)
def test_numbers_of_any_size_under_any_name(name, integer, doubles):
    assert encoding.span_integer(name, integer) == encoding.encode_attributes(Span, {name: integer})
    assert encoding.span_doubles({name: doubles[0]}) == encoding.encode_attributes(Span, {name: doubles[0]})
    assert encoding.span_array(name, doubles) == encoding.encode_attributes(Span, {name: tuple(doubles)})


def test_steps_that_differ_in_one_field_do_not_share_a_description(upload, got, path, monkeypatch):
    changes = [
        *({}, {"name": "other"}, {"kind": "CLIENT"}, {"scope": "job"}, {"step_gap": 2}, {"step_source": "span"}),
        *({flag: True} for flag in ("warmup", "shared", "incomplete", "covers_cpu")),
        *({"attribution": "fitted"}, {"energy_source": "polled"}, {"gpus": []}, {"gpus": [], "energy_j": None}),
        *({"type": "span"}, {"type": "span", "role": "eval"}, {"type": "span", "parent_span_id": "12" * 8}),
        *({}, {"rank": 1}),
    ]
    records = a_run(len(changes))
    for step, change in zip(records[1:-1:2], changes, strict=True):
        step |= {"name": "a"} | change
    records.insert(-5, records[0] | {"type": "gpus", "backend": "rocm"})
    upload(write(path, records))
    together = sorted(got.all_spans, key=lambda span: span.span_id)
    got.all_spans.clear()
    monkeypatch.setattr("opentelemetry_instrumentation_matcha._upload.spans._MAX_SPANS", 1)
    upload(path, "--force")
    assert sorted(got.all_spans, key=lambda span: span.span_id) == together
