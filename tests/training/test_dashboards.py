"""A sweep at first look in a real TensorBoard, in a real browser."""

import io
import json
import re
import subprocess
import sys
import time
from urllib.parse import urljoin
from urllib.request import ProxyHandler, build_opener

import numpy as np
import pytest
from PIL import Image

from balanced.cli import main
from tests.report.test_browser import browser, expect, page, pytestmark  # noqa: F401

FINISHED = "0_dp_lr-0.01", "2_balanced_even_lr-0.01"
REFUSED = "1_dp_lr-b-fast", "3_balanced_even_lr-b-fast"


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    short = "model=mlp", "parallel.devices=[cpu,cpu,cpu]", "trainer.max_steps=12", "trainer.log_every=2"
    swept = "parallel=dp,balanced", "optimizer.lr=0.01,'<b>fast'"
    assert main(["train", "-m", *swept, *short, f"hydra.sweep.dir='{folder}'"]) == 1
    return folder


def summary(sweep, name):
    return json.loads((sweep / name / "summary.json").read_text())


def fetch(url):
    with build_opener(ProxyHandler({})).open(url) as response:
        return response.read()


@pytest.fixture(scope="module")
def tensorboard(sweep):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", sweep, "--host", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+/", line)))
            for plugin, tag in ("images", b"memory/by_device"), ("text", b"problem"):
                while fetch(f"{url}data/plugin/{plugin}/tags").count(tag) < 2:  # it listens before it has read
                    time.sleep(0.2)
            yield url
        finally:
            server.terminate()


def bar_lengths(png):
    """From the top, in pixels. Text is grey, and bars are coloured."""
    coloured = np.ptp(np.asarray(Image.open(io.BytesIO(png)).convert("RGB")), axis=2) > 0
    rows = coloured.sum(axis=1)
    return rows[1:][(rows[1:] > 0) & (rows[:-1] == 0)]


@pytest.mark.slow
def test_the_first_page_shows_each_devices_memory(sweep, tensorboard, page):  # noqa: F811
    page.goto(tensorboard)
    longest = []
    for name in FINISHED:
        picture = page.locator("image-card", has_text=name).locator("img")
        expect(picture).to_be_in_viewport()
        bars = bar_lengths(fetch(urljoin(tensorboard, picture.get_attribute("src"))))
        peaks = np.array(summary(sweep, name)["peak_bytes"])
        assert bars / bars.max() == pytest.approx(peaks / peaks.max(), abs=0.02)
        longest.append(bars.max())
    assert longest[0] > longest[1]  # dp's device 0

    page.goto(f"{tensorboard}#custom_scalars")
    charts = page.locator("tf-custom-scalar-multi-line-chart-card")
    expect(charts.first).to_contain_text("Largest peak of each run")
    expect(charts.first).to_contain_text("Matches (2)")
    expect(charts.filter(has_text="Peak of each device")).to_contain_text('Untick "Ignore outliers"')


def test_hparams_has_every_run_with_its_swept_settings_speed_and_problem(sweep, tensorboard, page):  # noqa: F811
    page.goto(f"{tensorboard}#hparams")
    table = page.locator("tf-hparams-table-view")
    for text in *FINISHED, *REFUSED, "optimizer.lr", "strategy", "problem":
        expect(table.get_by_text(text, exact=True)).to_be_visible()
    expect(table.get_by_text("0.010000", exact=True)).to_have_count(2)
    expect(table.get_by_text("failed: optimizer")).to_have_count(2)
    expect(table.get_by_text("parallel=dp lr=<b>fast")).to_have_count(1)
    cells = [float(text) for text in table.get_by_text(re.compile(r"^\s*[\d.]+(e\+\d+)?\s*$")).all_text_contents()]
    for name in FINISHED:
        assert pytest.approx(summary(sweep, name)["samples_per_s"], rel=1e-4) in cells

    page.goto(f"{tensorboard}#text")
    expect(page.locator("tf-text-loader pre", has_text=summary(sweep, REFUSED[0])["error"])).to_have_count(2)
