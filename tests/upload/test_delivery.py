"""How `matcha upload` takes each answer of the OTLP specification, and keeps to Datadog's documented limits."""

import email.utils
import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from opentelemetry_instrumentation_matcha._upload import channel
from support.flaky import ACCEPT, Reply
from support.uploads import DELTA, SECOND, START_NS, WATTS, a_run, assert_arrived_once, step_numbers, write

BAD_DATA = Reply(400, body=Status(message="bad span").SerializeToString())


def rejecting(count, message="too old"):
    return ExportTraceServiceResponse(partial_success={"rejected_spans": count, "error_message": message})


def answer_in_turn(got, *replies):
    """Gives these replies to the requests of spans, and accepts all others."""
    left = list(replies)
    got.answer = lambda signal, _: left.pop(0) if left and signal == "traces" else ACCEPT


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each wait, which takes no time."""
    waits = []
    monkeypatch.setattr(channel.Channel, "_wait", lambda _, seconds, why: waits.append(seconds))
    return waits


# Refused batches


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("env", [{}, DELTA])
@pytest.mark.parametrize("refused", [{0}, {1, 2}])
def test_a_refused_batch_is_set_aside_until_it_is_asked_for(upload, got, path, env, refused):
    got.answer = lambda signal, number: BAD_DATA if number in refused else ACCEPT
    error = upload(write(path, a_run(150)), status=1, **env).err
    assert "HTTP 400 Bad Request: bad span" in error
    assert f"set aside {10 * len(refused)} spans" in error
    assert len(got.all_spans) == 151 - 10 * len(refused)
    again = upload(path, **env)
    assert again.out.startswith("Nothing new")
    assert "--retry" in again.err
    upload(path, "--retry", **env)
    assert_arrived_once(got, 150, delta=bool(env))
    assert "--retry" not in upload(path, **env).err


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("steps", [5, 25])
def test_a_refused_last_batch_is_set_aside_and_the_file_may_grow(upload, got, path, steps):
    answer_in_turn(got, *[ACCEPT] * (steps // 10), BAD_DATA)
    assert "set aside 5 spans" in upload(write(path, a_run(40)[: 1 + 2 * steps]), status=1).err
    upload(write(path, a_run(40)))
    assert step_numbers(got) == [*range(1, steps - 4), *range(steps + 1, 41)]


def test_a_later_uploads_only_batch_is_set_aside_and_takes_no_newer_step_with_it(upload, got, path):
    upload(write(path, a_run(9)[:7]), OTEL_METRICS_EXPORTER="none")
    for options in [], ["--retry"]:
        answer_in_turn(got, BAD_DATA)
        error = upload(write(path, a_run(9)[:13]), *options, status=1, OTEL_METRICS_EXPORTER="none").err
        assert "set aside 3 spans" in error
    upload(write(path, a_run(9)), OTEL_METRICS_EXPORTER="none")
    assert step_numbers(got) == [1, 2, 3, 7, 8, 9]


@pytest.mark.usefixtures("small_batches")
def test_a_refused_file_is_set_aside_when_the_next_is_accepted(upload, got, tmp_path):
    files = [write(tmp_path / f"{host}.jsonl", a_run(15, hostname=host)) for host in "ab"]
    answer_in_turn(got, BAD_DATA, BAD_DATA)
    assert "set aside 16 spans" in upload(*files, status=1).err
    assert upload(*files).out.startswith("Nothing new")


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("status", [400, 401, 403, 404, 413])
@pytest.mark.parametrize(("steps", "signals"), [(1, ["traces", "metrics"]), (60, ["traces"]), (60, ["metrics"])])
def test_an_endpoint_that_refuses_everything_sets_nothing_aside(upload, got, path, status, steps, signals):
    got.fail(Reply(status), signals)
    error = upload(write(path, a_run(steps)), status=1).err
    assert "set aside" not in error
    assert error.endswith("run it again to resume\n")
    got.recover()
    upload(path)
    assert_arrived_once(got, steps)


@pytest.mark.usefixtures("small_batches")
def test_an_endpoint_that_begins_to_refuse_everything_sets_nothing_aside(upload, got, path):
    got.fail(BAD_DATA, ["traces"], after=1)
    assert "refused 31 spans and accepted none after them" in upload(write(path, a_run(40)), status=1).err
    got.recover()
    upload(path)
    assert_arrived_once(got, 40)


@pytest.mark.parametrize("env", [{}, DELTA])
def test_a_request_that_is_too_large_is_split_and_the_limit_is_learnt(upload, got, path, env):
    got.answer = lambda *_: Reply(413) if len(got.body) > 20_000 else ACCEPT
    upload(write(path, a_run(700)), **env)
    assert_arrived_once(got, 700, delta=bool(env))
    assert all(0 < sum(size > 20_000 for size in sizes) < 7 for sizes in got.sizes.values())


def test_a_span_that_is_too_large_by_itself_holds_up_no_other(upload, got, path):
    records = a_run(9)
    records[3]["attribution"] = "x" * 30_000
    got.answer = lambda *_: Reply(413) if len(got.body) > 20_000 else ACCEPT
    assert "set aside 1 span that" in upload(write(path, records), status=1).err
    assert step_numbers(got) == [1, *range(3, 10)]


# Acknowledgements


@pytest.mark.parametrize(
    "reply",
    [
        Reply(body=rejecting(2, "too\x1b[2J old").SerializeToString()),
        Reply(
            200,
            "application/json",
            rb'{"partialSuccess": {"rejectedSpans": "2", "errorMessage": "too\u001b[2J old", "new": 1}, "id": []}',
        ),
    ],
)
def test_a_partial_success_is_told_and_never_retried(upload, got, path, reply):
    answer_in_turn(got, reply)
    error = upload(write(path, a_run(9)), status=1).err
    assert r"too\x1b[2J old" in error
    assert "rejected 2 spans" in error
    assert "Sent 8 spans" in error
    assert upload(path, "--retry").out.startswith("Nothing new")


def test_a_batch_that_is_rejected_whole_is_sent_again_only_on_request(upload, got, path):
    answer_in_turn(got, Reply(body=rejecting(99).SerializeToString()))
    assert "set aside 4 spans" in upload(write(path, a_run(3)), status=1).err
    assert upload(path).out.startswith("Nothing new")
    upload(path, "--retry")
    assert_arrived_once(got, 3)


@pytest.mark.usefixtures("small_batches")
def test_a_warning_is_told_once_and_is_a_success(upload, got, path):
    warning = Reply(body=rejecting(0, "use gzip").SerializeToString(), keeps=True)
    answer_in_turn(got, ACCEPT, warning, warning)
    assert upload(write(path, a_run(30))).err.count("warns: use gzip") == 1
    assert_arrived_once(got, 30)


@pytest.mark.parametrize(
    "reply",
    [
        Reply(204, ""),
        Reply(202, "application/json", b'{"errors": []}'),
        Reply(200, "application/json; charset=utf-8", b'{"partialSuccess": {}, "requestId": "1"}'),
        Reply(200, "application/json", b'{"partialSuccess": null, "status": {"code": 0}}'),
        Reply(body=b"\x78\x01"),  # an unknown field
    ],
)
def test_other_forms_of_acknowledgement_count(upload, got, path, reply):
    got.fail(reply)
    upload(write(path, a_run(3)))
    assert upload(path).out.startswith("Nothing new")


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_the_exporters_settings_apply(upload, jobs, path, compression):
    env = {"OTEL_EXPORTER_OTLP_COMPRESSION": compression, "OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b"}
    upload(write(path, a_run(3)), to=jobs.got.endpoint, **env)
    assert {(sent["x-key"], sent.get("Content-Encoding", "none")) for sent in jobs.got.headers} == {
        ("a b", compression)
    }
    assert_arrived_once(jobs.got, 3)


# Waiting


@pytest.mark.parametrize("status", [429, 502, 503, 504])
def test_retry_after_is_honoured_past_the_timeout(upload, got, path, waits, status):
    answer_in_turn(got, Reply(status, retry_after="45"), Reply(status, retry_after="60"), Reply(status))
    upload(write(path, a_run(3)))
    assert waits == [45, 60, pytest.approx(4, rel=0.21)]
    assert_arrived_once(got, 3)


def test_retry_after_may_be_a_date_by_the_servers_clock(upload, got, path, waits, monkeypatch):
    monkeypatch.setattr(got.RequestHandlerClass, "date_time_string", lambda _: "Sun, 06 Nov 1994 08:49:00 GMT")
    dates = "Sun, 06 Nov 1994 08:49:37 GMT", "Sunday, 06-Nov-94 08:49:10 GMT", email.utils.formatdate(0, usegmt=True)
    answer_in_turn(got, *(Reply(429, retry_after=date) for date in (*dates, "soon")))
    upload(write(path, a_run(3)))
    assert waits == pytest.approx([37, 10, 0.3, 8], rel=0.21)


@pytest.mark.parametrize(("retry_after", "waited"), [("3600", []), ("9" * 400, []), ("50", [50, 50]), ("2", [2] * 9)])
def test_waiting_is_bounded_and_loses_nothing(upload, got, path, waits, retry_after, waited):
    got.fail(Reply(429, retry_after=retry_after), ["traces"])
    assert "HTTP 429" in upload(write(path, a_run(3)), status=1).err
    assert waits == waited
    got.recover()
    upload(path)
    assert_arrived_once(got, 3)


def test_a_wait_takes_the_time_that_was_asked_for(upload, got, path):
    times = []

    def answer(*_):
        times.append(time.monotonic())
        return ACCEPT if times[1:] else Reply(503, retry_after="1")

    got.answer = answer
    upload(write(path, a_run(3)))
    assert times[1] - times[0] >= 1


def test_a_long_wait_is_announced_and_can_be_interrupted(upload, got, path):
    def answer(*_):
        os.kill(os.getpid(), signal.SIGINT)
        return Reply(429, retry_after="100")

    got.answer = answer
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert "waiting 100 s" in upload(write(path, a_run(3)), status=130).err
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(got.headers) == 1


# gRPC


@pytest.fixture(scope="module")
def grpc_server():
    """Takes spans in messages of up to 20 kB, once it has given its `replies`."""
    state = SimpleNamespace()

    def export(request, context):
        if not state.replies:
            state.got.take_traces(request.SerializeToString())
            return ExportTraceServiceResponse()
        if isinstance(reply := state.replies.pop(0), ExportTraceServiceResponse):
            return reply
        code, *trailers = reply
        context.set_trailing_metadata(trailers)
        return context.abort(grpc.StatusCode[code], "no")

    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.max_receive_message_length", 20_000)])
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(SimpleNamespace(Export=export), server)
    state.endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield state
    server.stop(None).wait()


@pytest.fixture
def upload_grpc(upload, got, grpc_server, path):
    def upload_grpc(*replies, status=0):
        grpc_server.replies, grpc_server.got = list(replies), got
        return upload(path, to=None, status=status, OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=grpc_server.endpoint)

    return upload_grpc


def test_grpcs_retry_info_is_honoured(upload_grpc, got, path, waits):
    delay, status = RetryInfo(retry_delay={"seconds": 40, "nanos": SECOND // 2}), Status(code=8, message="no")
    status.details.add().Pack(delay)
    write(path, a_run(3))
    upload_grpc(
        ("RESOURCE_EXHAUSTED", ("grpc-status-details-bin", status.SerializeToString())),
        ("UNAVAILABLE", ("google.rpc.retryinfo-bin", delay.SerializeToString())),
        ("UNAVAILABLE",),
    )
    assert waits == [40.5, 40.5, pytest.approx(4, rel=0.21)]
    assert step_numbers(got) == [1, 2, 3]


@pytest.mark.parametrize("code", ["UNAUTHENTICATED", "PERMISSION_DENIED", "UNIMPLEMENTED", "RESOURCE_EXHAUSTED"])
def test_grpcs_other_errors_stop_the_upload(upload_grpc, path, code):
    write(path, a_run(3))
    assert f"gRPC {code}: no" in upload_grpc((code,), status=1).err
    assert upload_grpc().out.startswith("Sent 4 spans from")


@pytest.mark.usefixtures("small_batches")
def test_grpcs_refusals_and_rejections_are_not_retried(upload_grpc, path):
    write(path, a_run(30))
    error = upload_grpc(("INVALID_ARGUMENT",), rejecting(2), status=1).err
    assert "set aside 10 spans" in error
    assert "rejected 2 spans" in error
    assert upload_grpc().out.startswith("Nothing new")


def test_a_grpc_message_that_is_too_large_is_split(upload_grpc, got, path):
    write(path, a_run(200))
    upload_grpc()
    assert step_numbers(got) == list(range(1, 201))


# Datadog


def hurried(records, steps_per_s):
    """Has the steps of `a_run` take less than a second each."""
    for line in records[1:]:
        seconds = line.get("step") or line["gpus"][0]["energy_j"] / WATTS
        if line["type"] == "step":
            line["start_ns"] = START_NS + round((seconds - 1) / steps_per_s * SECOND)
        line["end_ns"] = START_NS + round(seconds / steps_per_s * SECOND)
        line["ts"] = time.strftime("%FT%T", time.gmtime(line["end_ns"] // SECOND)) + f".{line['end_ns'] % SECOND:09}Z"
    return records


def as_datadog_keeps(got, name):
    """Adds up a metric's deltas, of which a series keeps the last in each second."""
    return sum(sum({point.time // SECOND: point.value for point in points}.values()) for points in got.series(name))


@pytest.mark.parametrize(("ranks", "label_length"), [(12, 300), (1, 9000)])
def test_a_large_jobs_metrics_keep_within_datadogs_limits(upload, got, path, ranks, label_length):
    records = hurried(a_run(44, labels={"note": "x" * label_length}), steps_per_s=4)
    for step in records[1:-1:2]:
        step["train_metrics"] = {f"value_{number}": 1.0 for number in range(64)}
    resources = [{"service.instance.id": str(rank)} for rank in range(ranks)]
    lines = (line | {"process": str(n), "resource": resources[n]} for line in records for n in range(ranks))
    upload(write(path, lines), OTEL_TRACES_EXPORTER="none", **DELTA)
    assert sum(got.sizes["metrics"]) > 2 * 500_000 > 2 * max(got.sizes["metrics"])
    assert as_datadog_keeps(got, "hw.energy") == pytest.approx(ranks * 44.5 * WATTS)
    assert as_datadog_keeps(got, "matcha.train.step.energy") == pytest.approx(ranks * 44 * WATTS)
    assert max(point.time for point in got.all_points) < records[-1]["end_ns"] + 2 * SECOND


@pytest.mark.parametrize("cuts", [[], [5], [195, 199, 201, 203, 207, 211]])
def test_no_two_deltas_share_a_second_however_the_file_grows(upload, got, path, cuts):
    records = hurried(a_run(106), steps_per_s=10)
    for end in (*cuts, None):
        upload(write(path, records[:end]), **DELTA)
    assert as_datadog_keeps(got, "hw.energy") == pytest.approx(106.5 * WATTS)
    assert as_datadog_keeps(got, "matcha.train.step.energy") == pytest.approx(106 * WATTS)
    for earlier, later in itertools.pairwise(*got.series("hw.energy")):
        assert later.time - earlier.time >= SECOND


@pytest.mark.parametrize(
    ("env", "age_s", "is_told"),
    [
        (DELTA, 3700, True),
        ({"OTEL_EXPORTER_OTLP_HEADERS": "DD-API-KEY=k"}, 3700, True),
        (DELTA, 3500, False),
        ({}, 3700, False),
    ],
)
def test_points_that_are_too_old_for_datadog_are_told_of_first(upload, got, path, monkeypatch, env, age_s, is_told):
    monkeypatch.setattr(time, "time_ns", lambda: START_NS + age_s * SECOND)
    got.fail(Reply(body=rejecting(0, "first answer").SerializeToString()))
    before_sending = upload(write(path, a_run(3)), **env).err.partition("first answer")[0]
    assert before_sending.count("Datadog drops those older than an hour") == is_told
