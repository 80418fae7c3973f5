"""The run file's first record, however slowly the wrapper starts."""


def test_it_names_the_run_span_and_the_resource_that_were_exported(jobs, preloaded_sdk):
    jobs.with_gpus(300)
    script = jobs.script("""
        import time
        from opentelemetry_instrumentation_matcha._cli import main
        from opentelemetry_instrumentation_matcha._runtime.runtime import Runtime

        start = Runtime.start
        Runtime.start = lambda *arguments: time.sleep(1) or start(*arguments)
        main(["wrap", "--output", "run.jsonl", "true"])
    """)
    jobs.run(jobs.python, script, OTEL_EXPORTER_OTLP_ENDPOINT=jobs.got.endpoint)
    (first,), (run,) = jobs.records("session_start"), jobs.got.spans("train.run")
    assert (first["span_id"], first["resource"]["service.instance.id"]) == (run.span_id, run.process)
