"""The manual's queries and the dashboard, on a real Prometheus that holds the product's metrics of restarted jobs."""

import re
import time

import pytest
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import generate_latest

from support.prometheus import Prometheus, View, documented, needs_prometheus

pytestmark = needs_prometheus

BEGAN = (time.time() // 86400 - 1) * 86400
SCRAPE_S = 15
ATTEMPTS = [(45, 600), (30, 300), (75, 500)]  # seconds and watts
JOULES = [seconds * watts for seconds, watts in ATTEMPTS]


class Scraper:
    def __init__(self, bench):
        self.bench, self.lines, self.provider = bench, [], None
        self._offset_s = BEGAN - bench.clock.now()

    @property
    def now(self):
        return self.bench.clock.now() + self._offset_s

    def new_process(self):
        self.close()
        self._reader = PrometheusMetricReader()
        self.provider = self.bench.meter_provider = MeterProvider([self._reader], shutdown_on_exit=False)

    def close(self):
        if self.provider:
            self.provider.shutdown()

    def attempt(self, run_id, seconds, watts, *instances):
        with self.bench.running(run_id=run_id):
            for _ in range(seconds // SCRAPE_S - 1):
                self.bench.work(SCRAPE_S, watts)
                self._scrape(instances)
            self.bench.work(SCRAPE_S)
        self._scrape(instances)

    def _scrape(self, instances):
        for line in re.findall(r"^hw_.*", generate_latest(self._reader._collector).decode(), re.MULTILINE):
            self.lines += [line.replace("{", f'{{instance="{name}",', 1) + f" {self.now:.3f}" for name in instances]


def test_the_attempts_add_up_and_are_each_shown(bench, monkeypatch, tmp_path):
    scraper = Scraper(bench)
    for number, attempt in enumerate(ATTEMPTS):
        scraper.new_process()
        scraper.attempt("pod, scraped twice", *attempt, "a:9400", "again")
        scraper.new_process()
        scraper.attempt("pod, pushed", *attempt, number)
        scraper.new_process()
        with monkeypatch.context() as environment:
            environment.setenv("SLURM_RESTART_COUNT", str(number))
            scraper.attempt("requeued", *attempt, "a:9400")
    scraper.new_process()
    for attempt in ATTEMPTS:
        scraper.attempt("session", *attempt, "notebook")
    scraper.close()

    unnumbered = ["pod, scraped twice", "pod, pushed", "session"]
    runs = dict.fromkeys([*unnumbered, "requeued"], sum(JOULES))
    attempts = {f"{run} ": sum(JOULES) for run in unnumbered} | {f"requeued {n}": j for n, j in enumerate(JOULES)}
    with Prometheus.holding(tmp_path, scraper.lines) as prometheus:
        rows = prometheus.query(documented("collectors.md", "max_over_time"), time=scraper.now)
        assert {labels["matcha_run_id"]: joules for labels, joules in rows} == pytest.approx(runs, rel=0.01)
        rows = prometheus.query(documented("dashboards.md", "max_over_time"), time=scraper.now)
        found = {f"{labels['matcha_run_id']} {labels.get('matcha_attempt', '')}": joules for labels, joules in rows}
        assert found == pytest.approx(attempts, rel=0.01)

        view = View(prometheus, BEGAN, scraper.now)
        assert view.panel("Energy by attempt") == pytest.approx({k: j / 3600 for k, j in attempts.items()}, rel=0.01)
        assert list(view.panel("Energy by run").values()) == pytest.approx([sum(JOULES) / 3600] * 4, rel=0.01)
        assert view.panel("Energy") == {"": pytest.approx(sum(runs.values()) / 3600, rel=0.01)}
        assert view.panel("Power") == {"": pytest.approx(500, rel=0.01)}
