"""What opentelemetry-instrument does with this package installed: who sets up the SDK, and whose flags are whose."""

import json
import os
import re
import shlex
import sys
from importlib import metadata

import pytest

from support.jobs import BIN, INSTRUMENT, ROOT

JOB = """
    import json, os
    from opentelemetry import trace

    provider = trace.get_tracer_provider()
    with provider.get_tracer("job").start_as_current_span("work"):
        pass
    resource = dict(provider.resource.attributes) if hasattr(provider, "resource") else None
    print(json.dumps([resource, dict(os.environ)]))
"""
VENDOR = """
import os
from opentelemetry import trace
from opentelemetry.instrumentation.distro import BaseDistro
from opentelemetry.sdk._configuration import _OTelSDKConfigurator
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

class Distro(BaseDistro):
    def _configure(self, **kwargs):
        os.environ.setdefault("OTEL_TRACES_EXPORTER", "otlp_proto_http")

class Whole(BaseDistro):
    def _configure(self, **kwargs):
        trace.set_tracer_provider(TracerProvider(resource=Resource({"vendor": True})))

def hook():
    trace.get_tracer_provider().add_span_processor(SpanProcessor())

class Configurator(_OTelSDKConfigurator):
    def _configure(self, **kwargs):
        super()._configure(resource_attributes={"vendor": True}, **kwargs)
"""
DISTRO = "[opentelemetry_distro]\nacme = acme:Distro\n"
CONFIGURATOR = "[opentelemetry_configurator]\nacme = acme:Configurator\n"


@pytest.fixture(autouse=True)
def _gpu(jobs):
    jobs.with_gpus(300)


def install_vendor(jobs, entry_points, is_found_first=False):
    """Distributions are found folder by folder, so ours gets a folder too."""
    ours = metadata.distribution("opentelemetry-instrumentation-matcha")
    folders = []
    for name, entries in [(ours.name.replace("-", "_"), ours.read_text("entry_points.txt")), ("acme", entry_points)]:
        (info := jobs.folder / "site" / name / f"{name}-1.dist-info").mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(entries)
        folders.insert(0 if is_found_first else len(folders), str(info.parent))
    (info.parent / "acme.py").write_text(VENDOR)
    jobs.env["PYTHONPATH"] = os.pathsep.join(folders)


def launch(jobs, **env):
    job = jobs.instrumented(JOB, **env)
    assert job.stderr == ""
    return json.loads(job.stdout)


@pytest.mark.parametrize("names", [{}, {"OTEL_PYTHON_DISTRO": "distro", "OTEL_PYTHON_CONFIGURATOR": "configurator"}])
def test_alone_it_exports_over_otlp(jobs, names):
    resource, environment = launch(jobs, **names)
    assert resource["telemetry.auto.version"] == metadata.version("opentelemetry-instrumentation")
    assert [environment[f"OTEL_{signal}_EXPORTER"] for signal in ("TRACES", "METRICS", "LOGS")] == ["otlp"] * 3
    assert "matcha.energy_j" in jobs.got.spans("work")[0].attributes
    assert jobs.got.series("hw.energy")


@pytest.mark.parametrize(
    ("entry_points", "is_found_first", "exporter", "is_vendors_sdk"),
    [
        (DISTRO + CONFIGURATOR, True, "otlp_proto_http", True),
        (DISTRO + CONFIGURATOR, False, "otlp_proto_http", True),
        (DISTRO.replace("acme =", "distro ="), False, "otlp_proto_http", False),
        (CONFIGURATOR, False, "otlp", True),
    ],
    ids=["both, found first", "both, found last", "a distro of the same name", "a configurator"],
)
def test_a_vendor_wins_in_silence_and_we_supply_what_it_lacks(
    jobs, entry_points, is_found_first, exporter, is_vendors_sdk
):
    install_vendor(jobs, entry_points, is_found_first)
    resource, environment = launch(jobs)
    assert (environment["OTEL_TRACES_EXPORTER"], "vendor" in resource) == (exporter, is_vendors_sdk)
    assert ("OTEL_LOGS_EXPORTER" in environment) == (exporter == "otlp")
    assert "matcha.energy_j" in jobs.got.spans("work")[0].attributes


def test_another_packages_hook_finds_the_sdk_set_up(jobs):
    install_vendor(jobs, "[opentelemetry_pre_instrument]\nacme = acme:hook\n", is_found_first=True)
    launch(jobs)
    assert jobs.got.spans("work")


def test_a_distro_that_sets_up_the_sdk_itself_is_left_alone(jobs):
    install_vendor(jobs, DISTRO.replace(":Distro", ":Whole"))
    assert launch(jobs)[0] == {"vendor": True}


@pytest.mark.parametrize("distro", ["acme", "distro"])
@pytest.mark.parametrize("configurator", ["acme", "configurator"])
def test_the_variables_choose(jobs, distro, configurator):
    install_vendor(jobs, DISTRO + CONFIGURATOR, is_found_first=distro != "acme")
    job = jobs.instrumented(JOB, OTEL_PYTHON_DISTRO=distro, OTEL_PYTHON_CONFIGURATOR=configurator)
    resource, environment = json.loads(job.stdout)
    assert (environment["OTEL_TRACES_EXPORTER"] != "otlp") == (distro == "acme")
    assert ("vendor" in resource) == (configurator == "acme")
    assert jobs.got.spans("work")


def test_a_configurator_that_is_not_installed_is_not_replaced(jobs):
    job = jobs.instrumented(JOB, OTEL_PYTHON_CONFIGURATOR="acme")
    assert json.loads(job.stdout)[0] is None
    assert "OTEL_PYTHON_CONFIGURATOR='acme' is not installed" in job.stderr


ECHO = "import os, sys; print(sys.argv[1:], os.environ.get('OTEL_PYTHON_MATCHA_RUN_ID'))"
NO_EXPORTERS = {f"OTEL_{signal}_EXPORTER": "none" for signal in ("TRACES", "METRICS", "LOGS")}


def test_the_first_example_of_the_readme_passes_a_script_its_flags(jobs):
    example = re.search(r"^opentelemetry-instrument .*", (ROOT / "README.md").read_text(), re.MULTILINE)[0]
    (jobs.folder / "train.py").write_text(ECHO)
    job = jobs.run(*shlex.split(example, comments=True), PATH=str(BIN), **NO_EXPORTERS)
    assert job.stdout == "['--bs', '8'] None\n"


@pytest.mark.parametrize("before", ["--matcha_run_id a", "--service_name=x --matcha_run=a", "--matcha_run_id a --"])
def test_flags_before_the_command_are_the_launchers_and_those_after_it_the_jobs(jobs, before):
    after = ["--match", "x", "--log=1", "--matcha_run_id", "b", "--", "-h"]
    job = jobs.run(INSTRUMENT, *before.split(), sys.executable, "-S", "-c", ECHO, *after)  # -S: only the launcher runs
    assert job.stdout == f"{after} a\n"
