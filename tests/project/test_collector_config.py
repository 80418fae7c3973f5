"""Structural checks of collector-config/. No collector runs here, so these stand in for `otelcol validate`."""

import posixpath
import re
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / "collector-config"
MANUAL = ROOT / "docs" / "collectors.md"
FILES = sorted(path.name for path in FOLDER.glob("*.yaml"))
VARIABLE = re.compile(r"\$\{env:([A-Z][A-Z0-9_]*)(?::-([^}]*))?\}")
DURATION = re.compile(r"\d+(ms|s|m|h)")
SIZER = re.compile("items|bytes")

# The settings in use, as the collector's source spells them. It refuses to start on an unknown key, so check a new
# one against the component's config.go before adding it. Ways to weaken TLS are left out on purpose.
AUTH = {"authenticator": str}
SERVER = {"endpoint": str, "auth": AUTH, "tls": {"cert_file": str, "key_file": str, "reload_interval": DURATION}}
CLIENT = {
    "endpoint": str,
    "auth": AUTH,
    "tls": {"ca_file": str},
    "headers": (dict, list),
    "retry_on_failure": {"max_elapsed_time": DURATION},
    "sending_queue": {
        "sizer": SIZER,
        "queue_size": int,
        "num_consumers": int,
        "batch": {"sizer": SIZER, "flush_timeout": DURATION, "min_size": int, "max_size": int},
    },
}
COMPONENTS = {
    "extensions": {
        "basicauth": {"client_auth": {"username": str, "password": str}},
        "bearertokenauth": {"token": str},
    },
    "receivers": {"otlp": {"protocols": {"grpc": {**SERVER, "max_recv_msg_size_mib": int}, "http": SERVER}}},
    "processors": {
        "memory_limiter": {
            "check_interval": DURATION,
            "limit_mib": int,
            "limit_percentage": int,
            "spike_limit_percentage": int,
        },
        "resourcedetection": {"detectors": list, "override": bool, "system": {"hostname_sources": list}},
        "cumulativetodelta": {"initial_value": re.compile("auto|keep|drop"), "max_staleness": DURATION},
    },
    "exporters": {
        "debug": {"verbosity": re.compile("basic|normal|detailed")},
        "nop": {},
        "otlp_grpc": CLIENT,
        "otlp_http": CLIENT,
    },
}
PIPELINE = {"receivers": list, "processors": list, "exporters": list}
SERVICE = {
    "extensions": list,
    "telemetry": {"metrics": {"level": str}},
    "pipelines": {"traces": PIPELINE, "metrics": PIPELINE},
}
PUBLIC_HEADERS = {"x-honeycomb-dataset", "dd-otel-metric-config"}

every_file = pytest.mark.parametrize("name", FILES)
every_collector = pytest.mark.parametrize("name", [*FILES, "compose/collector.yaml"])


def read(name):
    return (FOLDER / name).read_text(encoding="utf-8")


def load(name):
    return yaml.safe_load(read(name))


def settings(node):
    """Yield every (key, value) at any depth."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield key, value
            yield from settings(value)
    elif isinstance(node, list):
        for item in node:
            yield from settings(item)


def variables(name):
    return {match[1] for _, value in settings(load(name)) for match in VARIABLE.finditer(str(value))}


def check(value, schema, path):
    if isinstance(schema, dict):
        assert isinstance(value, dict), f"{path} must be a mapping"
        for key, child in value.items():
            assert key in schema, f"{path}.{key} is not a known setting"
            check(child, schema[key], f"{path}.{key}")
    elif isinstance(schema, re.Pattern):
        assert schema.fullmatch(str(value)), f"{path} cannot be {value!r}"
    else:
        assert isinstance(value, schema), f"{path} cannot be {value!r}"


def documented():
    """Read the manual's table as {file: variables}."""
    table = MANUAL.read_text(encoding="utf-8").split("| File |")[1].split("\n\n")[0]
    files = {}
    for row in table.splitlines()[2:]:
        file, _, names, _ = (cell.strip() for cell in row.split("|")[1:-1])
        if file:
            current = files[file.strip("`")] = set()
        current.update(re.findall(r"`(\w+)`", names))
    return files


def test_manual_lists_exactly_the_files_and_their_variables():
    assert documented() == {name: variables(name) for name in FILES}


@every_file
def test_header_names_the_variables_and_the_command(name):
    header = read(name).split("\n\n")[0]
    assert set(re.findall(r"\b[A-Z]+(?:_[A-Z]+)+\b", header)) == variables(name)
    assert f"--config collector-config/{name}" in header


@every_collector
def test_components_and_settings_are_known(name):
    config = load(name)
    check(config.pop("service"), SERVICE, "service")
    for section, components in config.items():
        for component, body in components.items():
            check({component.split("/")[0]: body}, COMPONENTS[section], section)


@every_file
def test_references_to_variables_are_well_formed(name):
    assert "$" not in VARIABLE.sub("", read(name))


@every_collector
@pytest.mark.parametrize("section", PIPELINE)
def test_pipelines_use_exactly_the_defined_components(name, section):
    config = load(name)
    used = {item for pipeline in config["service"]["pipelines"].values() for item in pipeline.get(section, [])}
    assert used == set(config.get(section, {}))


@every_file
@pytest.mark.parametrize("signal", ["traces", "metrics"])
def test_signal_is_carried_and_memory_is_limited_first(name, signal):
    pipeline = load(name)["service"]["pipelines"][signal]
    assert pipeline["receivers"]
    assert pipeline["exporters"]
    if name != "debug.yaml":
        assert pipeline["processors"][0] == "memory_limiter"


@every_file
def test_extensions_are_defined_listed_and_used(name):
    config = load(name)
    used = {value for key, value in settings(config) if key == "authenticator"}
    assert used == set(config.get("extensions", {})) == set(config["service"].get("extensions", []))


@pytest.mark.parametrize("name", [name for name in FILES if name != "gateway.yaml"])
def test_receivers_listen_on_loopback_at_the_sdk_defaults(name):
    for receiver in load(name)["receivers"].values():
        assert receiver["protocols"] == {"grpc": {"endpoint": "127.0.0.1:4317"}, "http": {"endpoint": "127.0.0.1:4318"}}


@every_collector
def test_own_metrics_port_stays_closed(name):
    assert load(name)["service"]["telemetry"]["metrics"]["level"] == "none"


@every_file
def test_secrets_come_from_the_environment_without_a_default(name):
    secrets = []
    for key, value in settings(load(name)):
        if key in {"username", "password", "token"}:
            secrets.append(value)
        elif key == "headers":
            headers = value if isinstance(value, dict) else {pair["name"]: pair["value"] for pair in value}
            secrets += [text for header, text in headers.items() if header not in PUBLIC_HEADERS]
    assert secrets or name == "debug.yaml"
    for secret in secrets:
        assert re.fullmatch(r"\$\{env:\w+\}", secret)


@every_file
def test_no_endpoint_is_plain_http(name):
    assert "http://" not in read(name)


@every_file
def test_batches_fit_their_queue(name):
    for exporter in load(name)["exporters"].values():
        queue = exporter.get("sending_queue", {})
        batch = queue.get("batch")
        if batch:
            assert batch["min_size"] <= batch["max_size"] <= queue.get("queue_size", batch["max_size"])


@pytest.mark.parametrize("name", [name for name in FILES if name != "debug.yaml"])
def test_metrics_leave_in_order(name):
    """The default is ten senders, with a batcher or without, and each retries by itself."""
    config = load(name)
    for exporter in config["service"]["pipelines"]["metrics"]["exporters"]:
        assert config["exporters"][exporter]["sending_queue"]["num_consumers"] == 1


def test_gateway_demands_tls_and_a_token_on_every_port():
    for receiver in load("gateway.yaml")["receivers"].values():
        for server in receiver["protocols"].values():
            assert {"cert_file", "key_file"} <= set(server["tls"])
            assert server["auth"] == {"authenticator": "bearertokenauth"}


def test_agent_and_gateway_agree():
    agent, gateway = load("agent.yaml"), load("gateway.yaml")
    client = agent["exporters"]["otlp_grpc"]
    server = gateway["receivers"]["otlp"]["protocols"]["grpc"]
    assert agent["extensions"][client["auth"]["authenticator"]] == gateway["extensions"]["bearertokenauth"]
    assert client["auth"] == server["auth"]
    batch = client["sending_queue"]["batch"]
    assert batch["sizer"] == "bytes"
    assert batch["max_size"] < server["max_recv_msg_size_mib"] * 2**20
    # Of a request that the gateway cuts in three, its timer can send the last piece before the second.
    assert batch["max_size"] <= gateway["exporters"]["otlp_http"]["sending_queue"]["batch"]["max_size"]


def test_host_name_is_the_nodes_and_never_the_gateways():
    agent = load("agent.yaml")
    assert agent["processors"]["resourcedetection"]["detectors"] == ["system"]
    for pipeline in agent["service"]["pipelines"].values():
        assert "resourcedetection" in pipeline["processors"]
    assert "resourcedetection" not in load("gateway.yaml")["processors"]


@every_file
def test_only_datadog_metrics_become_deltas(name):
    pipelines = load(name)["service"]["pipelines"]
    converted = [signal for signal, body in pipelines.items() if "cumulativetodelta" in body.get("processors", [])]
    assert converted == (["metrics"] if name == "datadog.yaml" else [])


def test_datadog_counts_a_jobs_first_point_once():
    # drop loses it; keep repeats the job's total after every restart of the collector.
    assert load("datadog.yaml")["processors"]["cumulativetodelta"]["initial_value"] == "auto"


def services():
    return load("compose/compose.yaml")["services"]


def inside(service, path):
    """Our file that a container sees at this path."""
    mounts = dict(reversed(volume.split(":")[:2]) for volume in services()[service]["volumes"])
    return (FOLDER / "compose" / mounts[posixpath.normpath(path)]).resolve(strict=True)


def flag(service, name):
    (value,) = [word.partition("=")[2] for word in services()[service]["command"] if word.partition("=")[0] == name]
    return value


def test_compose_publishes_every_port_on_loopback_only():
    ports = [port for service in services().values() for port in service["ports"]]
    assert sorted(ports) == [f"127.0.0.1:{port}:{port}" for port in (3000, 4317, 4318, 9090)]


def test_compose_takes_metrics_from_the_collector_to_prometheus_and_its_rules():
    collector = load(inside("collector", flag("collector", "--config")))
    assert collector["exporters"]["otlp_http"]["endpoint"] == "http://prometheus:9090/api/v1/otlp"
    assert "--web.enable-otlp-receiver" in services()["prometheus"]["command"]
    config = flag("prometheus", "--config.file")
    names = load(inside("prometheus", config))["rule_files"]
    files = {inside("prometheus", posixpath.join(config, "..", name)) for name in names}
    assert files == set(FOLDER.resolve().glob("prometheus/*.yaml"))


def test_compose_provisions_grafana():
    (source,) = load(inside("grafana", "/etc/grafana/provisioning/datasources/matcha.yaml"))["datasources"]
    assert (source["type"], source["url"]) == ("prometheus", "http://prometheus:9090")
    (provider,) = load(inside("grafana", "/etc/grafana/provisioning/dashboards/matcha.yaml"))["providers"]
    home = services()["grafana"]["environment"]["GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH"]
    assert posixpath.dirname(home) == provider["options"]["path"]
    assert inside("grafana", home) == (FOLDER / "grafana/dashboard.json").resolve()
