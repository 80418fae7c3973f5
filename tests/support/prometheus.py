"""A real Prometheus on loopback, and the dashboard's queries as Grafana would put them to it."""

import json
import re
import shutil
import subprocess
import urllib.error
import urllib.parse
import urllib.request

import pytest

from .jobs import ROOT, eventually, free_port

RULES = ROOT / "collector-config/prometheus/alerts.yaml"
USAGE_RULES = RULES.with_name("usage.yaml")
BOARDS = {file.name: json.loads(file.read_bytes()) for file in sorted(ROOT.glob("collector-config/grafana/*.json"))}
PANELS, USAGE_PANELS = (
    {panel["title"]: panel for panel in board["panels"] if panel["type"] != "row"} for board in BOARDS.values()
)
VARIABLES = {variable["name"]: variable for board in BOARDS.values() for variable in board["templating"]["list"]}

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")), reason="Prometheus is not installed"
)


def documented(page, function):
    """The one query on a page of the manual that uses a function."""
    blocks = re.findall(r"```promql\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    (query,) = (block for block in blocks if function in block)
    return query


class Prometheus:
    def __init__(self, folder, config):
        (folder / "prometheus.yaml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{address}"
        command = ["prometheus", "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]
        with (folder / "prometheus.log").open("w") as log:
            self._process = subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=folder, stderr=log)

    @classmethod
    def holding(cls, folder, samples):
        """One that scrapes nothing, and has these lines of OpenMetrics, each with its time."""
        (folder / "samples.txt").write_text("\n".join([*samples, "# EOF\n"]), encoding="utf-8")
        backfill = ["promtool", "tsdb", "create-blocks-from", "openmetrics", "samples.txt", "data"]
        subprocess.run(backfill, cwd=folder, check=True, capture_output=True)
        return cls(folder, {})

    def __enter__(self):
        eventually(self._is_ready)
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def _is_ready(self):
        assert self._process.poll() is None, "see prometheus.log"
        try:
            return urllib.request.urlopen(f"{self.url}/-/ready", timeout=30).read()
        except urllib.error.URLError:
            return False

    def get(self, path, **parameters):
        try:
            answer = urllib.request.urlopen(
                f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}", timeout=30
            )
        except urllib.error.HTTPError as error:
            pytest.fail(f"{error.read().decode()}\n{parameters}")
        with answer:
            return json.load(answer)["data"]

    def query(self, promql, **options):
        """Each series' labels and value."""
        return [(row["metric"], float(row["value"][1])) for row in self.get("query", query=promql, **options)["result"]]


class View:
    """The dashboard over a time range. A variable that is not given a list of values is All."""

    _panels = PANELS

    def __init__(self, prometheus, start, end, rate_interval_s=120, **chosen):
        self._prometheus, self._start, self._end = prometheus, start, end
        self._values = {name: _pattern(VARIABLES[name], chosen.get(name)) for name in ("run", "host")}
        self._values |= {
            "__range": f"{round(end - start)}s",
            "__rate_interval": f"{rate_interval_s}s",
            "__interval": f"{rate_interval_s * 250}ms",
        }

    def _filled(self, text):
        return re.sub(r"\$([a-z_]\w*)", lambda match: self._values[match[1]], text)

    def options(self, variable):
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", VARIABLES[variable]["query"]).groups()
        return self._prometheus.get(
            f"label/{label}/values", start=self._start, end=self._end, **{"match[]": self._filled(selector)}
        )

    def query(self, promql):
        return self._prometheus.query(promql, time=self._end)

    def panel(self, title):
        """What a panel shows at the end of the range, by legend."""
        (target,) = self._panels[title]["targets"]
        rows = self._prometheus.query(self._filled(target["expr"]), time=self._end)
        return _by_legend(target, rows)

    def lines(self, title):
        """Every value that a panel draws over the range, by legend."""
        (target,) = self._panels[title]["targets"]
        times = {"start": self._start, "end": self._end, "step": self._values["__interval"]}
        result = self._prometheus.get("query_range", query=self._filled(target["expr"]), **times)["result"]
        return _by_legend(target, [(row["metric"], [float(value) for _, value in row["values"]]) for row in result])


class UsageView(View):
    """The usage dashboard over a time range. `source` is the name of one of that variable's options."""

    _panels = USAGE_PANELS

    def __init__(self, prometheus, start, end, source="Counters", **typed):
        super().__init__(prometheus, start, end)
        self._values |= {name: VARIABLES[name]["current"]["value"] for name in ("by", "price", "co2", "pue")} | typed
        self._values["source"] = dict(pair.split(" : ") for pair in VARIABLES["source"]["query"].split(","))[source]

    def labels(self):
        """The options of the variable `by`."""
        names = self._prometheus.get("labels", start=self._start, end=self._end)
        return [name for name in names if re.search(VARIABLES["by"]["regex"].strip("/"), name)]

    def promql(self, title):
        return self._filled(self._panels[title]["targets"][0]["expr"])


def _by_legend(target, rows):
    legend = target["legendFormat"].replace("__auto", "")
    shown = {re.sub(r"{{(\w+)}}", lambda m, of=labels: of.get(m[1], ""), legend): value for labels, value in rows}
    assert len(shown) == len(rows), f"two series have one legend: {rows}"
    return shown


def _pattern(variable, values):
    """Grafana escapes for a regular expression, and then for a PromQL string, if a variable allows several values."""
    if values is None:
        return variable["allValue"]
    if variable["multi"] or variable["includeAll"]:
        values = [re.sub(r"[\\$^*{}\[\]+?.()|]", r"\\\g<0>", value).replace("\\", "\\\\") for value in values]
    return values[0] if len(values) == 1 else f"({'|'.join(values)})"
