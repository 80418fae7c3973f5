"""`matcha report --html`, as headless Chromium shows it."""

import gzip
import importlib.util
import json
import re

import pytest

from opentelemetry_instrumentation_matcha._cli import main
from opentelemetry_instrumentation_matcha._views.report.page import MOST_RUNS
from support.browser import CHROMIUM, chromium
from support.reports import job, matcha
from support.runfiles import Recording, write

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("plotly"), reason="needs the extra `report`")

HOSTILE = [
    "</script><script>window.hit=1</script>",
    '"><img src=x onerror=window.hit=1>',
    "<a href='#x'>a</a><b>b</b><br>&amp;%{y}",
]


@pytest.fixture(scope="module")
def browser():
    if not (CHROMIUM and importlib.util.find_spec("playwright")):
        pytest.skip("needs Chromium and playwright")
    with chromium() as browser:
        yield browser


@pytest.fixture
def opened(browser, tmp_path):
    """Opens the page for some runs. The test fails if that logs anything, or asks for anything but the page."""
    page, file, noticed = browser.new_page(viewport={"width": 1200, "height": 800}), tmp_path / "page.html", []
    page.on("console", lambda message: noticed.append(message.text))
    page.on("pageerror", lambda error: noticed.append(str(error)))
    page.on("request", lambda request: noticed.append(request.url))

    def open_page(*runs):
        matcha("report", *(write(tmp_path / f"{at}.jsonl", run) for at, run in enumerate(runs)), "--html", file)
        page.goto(file.as_uri())
        return page

    yield open_page
    page.close()
    assert noticed == [file.as_uri()]


def lines_drawn(page):
    count = "chart => [...chart.querySelectorAll('.js-line')].filter(line => line.getTotalLength() > 100).length"
    return page.eval_on_selector_all(".chart", f"charts => charts.map({count})")


def test_a_run_with_a_straggler(opened):
    run = job(610, gpus=3, watts=lambda gpu, _: 400 if gpu == 1 else 600)  # enough steps for lines of their means
    page = opened(run.end(price_per_kwh=0.2, co2_g_per_kwh=400))
    assert page.locator(".finding h3").all_inner_texts() == ["GPU 1 is a straggler"]
    assert page.locator(".totals .label").all_inner_texts()[-2:] == ["Cost", "Carbon"]
    assert page.locator("tr.marked td:first-child").all_inner_texts() == ["GPU 1straggler"]
    assert lines_drawn(page) == [3, 2, 2]
    page.set_viewport_size({"width": 380, "height": 800})
    page.wait_for_selector(".chart svg.main-svg[width='330']")
    assert page.evaluate("document.documentElement.scrollWidth") == 380


def test_several_runs_whose_text_is_hostile(opened):
    def hostile(text):
        run = job(12, gpus=1, run_id=text, host=text, cmd=[text], labels={"config": text, text: text})
        run.records[0]["gpus"][0]["name"] = text
        run.add("metric", {"name": f"val loss{text[:30]}", "value": 3}).span(text, 9000)
        return run.add(
            "kernels", {"trace": text, "kernels": [{"name": text * 40, "total_us": 5, "apportioned_energy_j": 1}]}
        ).end()

    page = opened(*map(hostile, HOSTILE), Recording(usematcha=True).spend(500, 15).end())
    assert lines_drawn(page)[:3] == [4, 3, 3]
    assert page.locator("#chart1 .legendtext").all_text_contents() == HOSTILE
    assert lines_drawn(page)[3:] == [0] * 10  # until their runs are unfolded
    page.locator("summary").nth(2).click()
    page.wait_for_selector("#chart11 .legendtext")
    assert page.locator("#chart11 .legendtext").all_text_contents() == ["loss", f"val loss{HOSTILE[2][:30]}"]
    page.evaluate("Plotly.Fx.hover('chart1', [{curveNumber: 2, pointNumber: 0}])")
    assert page.locator("#chart1 .hovertext .name").text_content() == HOSTILE[2]
    details = page.locator("details").nth(2)
    assert details.locator(".parts td", has_text="href").inner_text() == HOSTILE[2]
    assert details.locator(".kernels td").first.get_attribute("title") == HOSTILE[2] * 40
    assert "apportioned by time, not measured" in details.inner_text()
    assert page.locator("main img, main b, main script, main br, main a:not(.modebar-btn)").count() == 0
    assert page.evaluate("window.hit") is None


def charts_of(tmp_path, *recordings):
    matcha("report", write(tmp_path / "run.jsonl", *recordings), "--html", page := tmp_path / "page.html")
    return json.loads(re.search(r'id="charts">(.*?)</script>', page.read_text())[1])


def test_a_long_line_is_thinned_and_keeps_its_spike(tmp_path):
    run = Recording().steps(1716, 600).step(5000).steps(400, 600).end()
    steps = charts_of(tmp_path, run)["chart1"]["data"][0]
    assert len(steps["x"]) <= 2000
    assert max(zip(steps["y"], steps["x"], strict=True)) == (5000, 1717)


def test_the_wait_for_a_restart_is_left_out_of_the_power_chart(tmp_path):
    (line,) = charts_of(tmp_path, job(5, gpus=1), job(5, gpus=1, at=200, attempt=1).end())["chart0"]["data"]
    assert (line["x"][0], line["x"][-1], None in line["y"]) == (0.5, 21.5, False)


def test_the_bars_show_phases_and_give_a_name_one_colour_in_every_run(tmp_path):
    def run(name, *spans):
        recording = Recording(name).steps(2, 100).add("phases", {"phases": [{"name": "data", "energy_j": 50}]})
        for span in spans:
            recording.span(span, 100)
        return write(tmp_path / f"{name}.jsonl", recording.end())

    matcha("report", run("a", "save", "test"), run("b", "test"), "--html", page := tmp_path / "page.html")
    segments = re.findall(r'<i style="width:([\d.]+)%;background:(#\w+)" title="(.+?): [\d.]+ J"', page.read_text())
    assert [(name, float(width)) for width, _, name in segments[:2]] == [("steps: data", 12.5), ("steps", 37.5)]
    pairs = {(name, colour) for _, colour, name in segments}
    assert len(pairs) == len(dict(pairs)) == len({colour for _, colour in pairs}) == 4


class TestWhereItIsWritten:
    @pytest.fixture
    def run(self, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        return write(tmp_path / "run.jsonl", Recording().steps(3, 10).end())

    @pytest.mark.parametrize(
        "target",
        ["run.jsonl", "new.jsonl", "link.html", "hard.html", "packed.html", "train.py", ".", "train.py/a.html"],
    )
    def test_nothing_but_a_page_is_replaced(self, run, tmp_path, capsys, target):
        (tmp_path / "link.html").symlink_to(run)
        (tmp_path / "hard.html").hardlink_to(run)
        (tmp_path / "packed.html").write_bytes(gzip.compress(run.read_bytes()))
        (tmp_path / "train.py").write_text("train()")
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        assert main(["report", "run.jsonl", "--html", target]) == 1
        assert target in capsys.readouterr().err
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before

    def test_a_default_name_a_new_folder_and_an_earlier_page(self, run, tmp_path):
        (tmp_path / "matcha-report.html").write_text("earlier")
        for arguments in (["--html"], ["--html", "new/page"], ["--html", "new/page"]):
            assert "Findings" in matcha("report", run, *arguments)
        pages = [file for file in tmp_path.rglob("*") if file.is_file() and file != run]
        assert sorted(file.name for file in pages) == ["matcha-report.html", "page"]
        assert all(file.read_text().startswith("<!doctype html>") for file in pages)

    def test_too_many_runs(self, run, tmp_path, capsys):
        assert main(["report", *["run.jsonl"] * (MOST_RUNS + 1), "--html"]) == 1
        assert f"at most {MOST_RUNS} runs" in capsys.readouterr().err
        assert list(tmp_path.iterdir()) == [run]
