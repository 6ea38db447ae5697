"""The report and TensorBoard's dashboards, over real runs, in a real browser."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from balanced.cli import main
from tests.report.folders import MIB, NOT_FINITE, make_run
from tests.support.processes import DEADLINE_S

playwright = pytest.importorskip("playwright.sync_api", reason="needs playwright: pip install playwright")
expect = playwright.expect
expect.set_options(timeout=1000 * DEADLINE_S)

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH")
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
]
NAME = "=1+<img src=x onerror=alert(1)>"
NOTE = "</text><img src=y>$^$中"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    jobs = {
        "0_single": ["parallel=single", "parallel.devices=[cpu]"],
        "1_balanced": ["parallel.gpu0_bsz=2", "parallel.devices=[cpu,cpu,cpu]", f"+data.note='{NOTE}'"],
    }
    for name, overrides in jobs.items():
        short = "model=mlp", "trainer.max_steps=6", "trainer.log_every=2", f"hydra.run.dir='{folder / name}'"
        assert main(["train", *short, *overrides]) == 0
    (folder / NAME).mkdir()
    (folder / NAME / "summary.json").write_text(json.dumps({"format": 1, "status": "failed", "error": NOTE}))
    return folder


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 1280, "height": 1000}) as context:
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), lambda route: route.abort())
        context.set_default_timeout(1000 * DEADLINE_S)
        yield context.new_page()


@pytest.fixture
def tensorboard(runs):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", runs, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/", line)))
        finally:
            server.terminate()


def summary(runs):
    return json.loads((runs / "1_balanced/summary.json").read_text())


def test_the_report(runs, page):
    assert main(["compare", str(runs)]) == 0
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto((runs / "report.html").as_uri())

    assert requests == [page.url] and complaints == []
    assert page.locator("img, script").count() == 0
    row = page.locator("#results tr", has_text="2,31,31 virtual")
    expect(row).to_contain_text(f"{summary(runs)['val_accuracy']:.2%}")
    expect(row).to_contain_text(NOTE)
    expect(page.locator("#results tr.failed")).to_contain_text(NAME)
    expect(page.locator("#problems summary")).to_have_text(f"{NAME} (failed): {NOTE}")
    assert "</text><img" in page.locator("#overview svg").text_content()
    assert page.locator("#results .wide").evaluate("box => box.scrollWidth <= box.clientWidth")

    bars = page.locator("#overview [id^=PolyCollection]").first.locator("path").all()[1:]  # after single's
    widths, peaks = [bar.bounding_box()["width"] for bar in bars], summary(runs)["peak_bytes"]
    assert [width / max(widths) for width in widths] == pytest.approx([peak / max(peaks) for peak in peaks], abs=0.01)

    page.locator("#key1").hover()
    expect(page.locator("#curve1-row0")).to_have_css("opacity", "0.08")
    expect(page.locator("#curve1-row1")).to_have_css("opacity", "1")


def open_report(page, folder):
    assert main(["compare", str(folder)]) == 0
    page.goto((folder / "report.html").as_uri())


def test_diverging_runs_leave_the_healthy_losses_readable(page, tmp_path):
    for lr, losses in {0.01: [2.3, 2.1, 1.9], 0.1: [2.0, 0.9, 0.3], 10: [2e6, 4e9, 3e12]}.items():
        make_run(
            tmp_path / f"{lr:07.2f}",
            settings={"optimizer.lr": lr},
            losses=losses,
            val_loss=losses[-1],
            val_accuracy=None,
        )
    failure = {"status": "failed", "error": NOT_FINITE, "steps": 11, "val_loss": None, "val_accuracy": None}
    make_run(tmp_path / "1000", settings={"optimizer.lr": 1000}, losses=[5e34], **failure)
    open_report(page, tmp_path)

    chart = page.locator("#curves .wide svg").bounding_box()
    slow, fast = (page.locator(f"#curve1-row{i} > path").bounding_box() for i in (0, 1))
    assert fast["height"] > chart["height"] / 2 and slow["y"] < fast["y"]
    assert [page.locator(f"#curve1above-row{i} use").count() for i in range(4)] == [0, 0, 3, 1]
    expect(page.locator("#overview")).to_contain_text("3.00e+12, off the scale")
    expect(page.locator("#results .diverged td:nth-child(2)")).to_have_text(["diverged", "diverged, failed at step 3"])
    expect(page.locator("#problems summary b")).to_have_text([f"balanced optimizer.lr={lr}" for lr in (10, 1000)])
    expect(page.locator("#folders .failed td").last).to_have_text("3")
    assert not re.search(r"\d{8}", page.locator("#results").inner_text() + page.locator("#problems").inner_text())


def test_the_most_even_memory_has_a_card_with_its_ties(page, tmp_path):
    make_run(tmp_path / "0", "single", peak_bytes=[3 * MIB])
    make_run(tmp_path / "1", "dp", peak_bytes=[3 * MIB, MIB])
    for strategy in "balanced", "ddp":
        make_run(tmp_path / strategy, strategy, peak_bytes=[505 * 1024, 757 * 1024], imbalance=1.2)
    open_report(page, tmp_path)

    even, lowest = (page.locator(".card", has_text=title) for title in ("Most even memory", "Lowest peak memory"))
    assert even.inner_text().splitlines() == ["Most even memory (tie)", "imbalance 1.20", "balanced, ddp; dp has 1.50"]
    assert "1.00" not in page.locator("#results tr", has_text="single").last.inner_text()
    expect(lowest.locator("b")).to_have_text("0.739 MiB")
    expect(page.locator("#results tr").last).to_contain_text("0.493 0.739")
    expect(page.locator("#overview text", has_text="0.739")).to_have_count(2)
    assert "KiB" not in page.locator("main").text_content()


def test_verdicts_do_not_credit_a_strategy_with_a_smaller_model(page, tmp_path):
    runs = ("Big", "dp", 1000), ("Big", "ddp", 900), ("Small", "dp", 400), ("Small", "balanced", 300)
    for i, (model, strategy, peak) in enumerate(runs):
        settings = {"model._target_": f"mine.{model}", "parallel.gpu0_bsz": 2 if model == "Big" else None}
        make_run(tmp_path / str(i), strategy, settings=settings, peak_bytes=[peak * MIB, MIB])
    open_report(page, tmp_path)

    expect(page.locator("#warnings")).to_contain_text("differ in their model as well as in their strategy")
    assert page.locator(".card", has_text="Lowest peak").inner_text().splitlines() == [
        *("Lowest peak memory for model=Big", "900.0 MiB", "ddp gpu0_bsz=2, 10% below dp"),
        *("Lowest peak memory for model=Small", "300.0 MiB", "balanced, 25% below dp"),
    ]
    labels = ["dp model=Big", "ddp model=Big gpu0_bsz=2", "dp model=Small", "balanced model=Small"]
    expect(page.locator("#results td:first-child")).to_have_text(labels)


def test_the_dashboards(runs, page, tensorboard):
    def loaded():
        plugins = page.request.get(f"{tensorboard}data/plugins_listing").json()
        found = page.request.get(f"{tensorboard}data/plugin/scalars/tags").json()
        return plugins["hparams"]["enabled"] and sum("val/loss" in tags for tags in found.values()) == 2

    while not loaded():  # it reads the logs after it starts to listen
        page.wait_for_timeout(200)

    page.goto(f"{tensorboard}#custom_scalars")
    chart = page.locator("tf-custom-scalar-multi-line-chart-card", has_text="Peak of each device")
    expect(chart).to_contain_text("Matches (4)")  # one device and three

    page.goto(f"{tensorboard}#hparams")
    table = page.locator("tf-hparams-table-view")
    for text in "[2,31,31]", "single", "largest peak MiB":
        expect(table.get_by_text(text, exact=True)).to_be_visible()
    for value in summary(runs)["imbalance"], summary(runs)["val_accuracy"]:
        expect(table).to_contain_text(str(value)[:4])

    page.goto(f"{tensorboard}#text")
    expect(page.locator("tf-text-loader pre", has_text=NOTE)).to_be_visible()
    expect(page.locator("tf-text-loader pre", has_text="split 2, 31, 31")).to_have_count(1)
    assert page.locator("tf-text-loader img").count() == 0
