"""The page in headless Chromium, offline. The screenshots are left in scratch/screenshots to look at."""

import io
import json
import os
import shutil
from contextlib import ExitStack

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright
from ports import GOLDEN, GOLDENS, MARKUP, clearest_rows, large_pair, port, with_markup
from support import ROOT, Dump, compare, probe

pytestmark = pytest.mark.real

GUTTER = 96  # the labels' width, left of row 0


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    assert program, "these tests need Chromium: apt-get install chromium"
    with sync_playwright() as playwright:
        # Its sandbox refuses to start as root.
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def show(browser):
    """Opens a report. Any error, message, dialog or request for another file fails the test."""
    trouble = []

    def show(path, scheme="light", width=1160):
        context = browser.new_context(offline=True, color_scheme=scheme, viewport={"width": width, "height": 900})
        page = contexts.enter_context(context).new_page()
        for event in ("pageerror", "console"):
            page.on(event, lambda what: trouble.append(what))
        page.on("dialog", lambda dialog: (trouble.append(dialog), dialog.dismiss()))
        page.on("request", lambda request: request.is_navigation_request() or trouble.append(request))
        page.goto(path.as_uri())
        return page

    with ExitStack() as contexts:
        yield show
    assert trouble == []


@pytest.fixture
def report(tmp_path):
    return tmp_path / "report.html"


def pixels(element):
    return np.asarray(Image.open(io.BytesIO(element.screenshot())).convert("RGB"), float)


def is_warm(image):
    return image[..., 0] > image[..., 2] + 25


def point(canvas, across, down):
    """A place on a track, in shares of its rows and of its height."""
    canvas.scroll_into_view_if_needed()
    box = canvas.bounding_box()
    return box["x"] + GUTTER + across * (box["width"] - GUTTER), box["y"] + down * box["height"]


def tip(page, x, y):
    page.mouse.move(x, y)
    return page.locator("#tip").inner_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_faulty_layers_and_the_picture_are_drawn_hot(show, report, faulty_pair, scheme):
    probe("--explain", *faulty_pair, "--html", report, expect=1)
    page = show(report, scheme)
    page.screenshot(path=ROOT / "scratch" / "screenshots" / f"{scheme}.png", full_page=True)
    assert "qk-norm-missing" in page.locator("header").inner_text()
    assert (pixels(page.locator("header")).mean() > 128) == (scheme == "light")

    # Of the 12 lanes, pooled, embed and layers 0 to 2 come before the first attention layer.
    lanes = np.array_split(is_warm(pixels(page.locator("[data-track=heat]")))[:, GUTTER:], 12)
    assert [lane.mean() > 0.8 for lane in lanes] == [False] * 5 + [True] * 7
    assert not any(lane[1:-1].any() for lane in lanes[:5])

    overview = page.locator(".frame.over").first
    assert is_warm(pixels(overview)).mean() > 0.9
    page.locator("select").select_option("layer.2.out")
    assert not is_warm(pixels(overview)).any()


def test_hovering_names_the_token_and_dragging_zooms(show, report, tmp_path):
    probe("--dump", tmp_path / "ref")
    probe("--dump", tmp_path / "ours", "--fault", "positions-hw-swapped")
    compare(tmp_path / "ref", tmp_path / "ours", "--html", report, expect=1)
    page, ref = show(report), Dump(tmp_path / "ref")
    heat, rows, row = page.locator("[data-track=heat]"), len(ref["ids"]), 150
    token = json.dumps(ref.manifest["tokens"][str(ref["ids"][row])])
    assert tip(page, *point(heat, (row + 0.5) / rows, 0.99)).startswith(f"row {row}  {token}\nlogits: about")

    page.mouse.down()
    page.mouse.move(*point(heat, (row + 9.5) / rows, 0.5))
    page.mouse.up()
    assert tip(page, *point(heat, 0.25, 0.5)).startswith(f"row {row + 2} ")
    page.get_by_text("Show all rows").click()

    planes = np.array_split(pixels(page.locator("[data-track=positions]")), 3)
    assert [(plane[..., 0] > plane[..., 2] + 15)[:, GUTTER:].mean() > 0.1 for plane in planes] == [False, True, True]

    page.locator(".frame.over canvas").first.hover(position={"x": 3, "y": 3})
    assert page.locator("#tip").inner_text().startswith(f"row {ref.manifest['image_spans'][0]['start']} ")


def test_markup_stays_text(show, report, tmp_path, faulty_pair):
    compare(with_markup(faulty_pair[0], tmp_path / "<img src=x>"), faulty_pair[1], "--html", report, expect=1)
    page = show(report)
    assert MARKUP[:40] in tip(page, *point(page.locator("[data-track=heat]"), 0.5, 0.5))
    assert MARKUP[:40] in page.locator(".prompt").inner_text()
    assert page.locator("img:not([src^='data:']), image").count() == 0


def test_a_suite_of_goldens_on_a_phone(show, report, ours):
    port(ours / GOLDEN.name, clearest_rows(9))
    shutil.copytree(GOLDENS / "llama", ours / "llama")
    compare(GOLDENS, ours, "--min-agreement", 0.99, "--html", report, expect=1)
    page = show(report, width=400)
    assert page.locator("details.case[open] .gate").inner_text().startswith("Gate failed")
    assert page.locator("details.case[open] [data-track=heat]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 400

    passed = page.locator("details.case", has_text="llama")
    passed.locator("summary").first.click()
    assert pixels(passed.locator("[data-track=agreement]")).std() > 5


def test_64_layers_by_8192_rows(show, report, tmp_path):
    compare(*large_pair(tmp_path), "--html", report, expect=1)
    page = show(report)
    heat = page.locator("[data-track=heat]")
    assert is_warm(pixels(heat))[:, GUTTER:].mean() > 0.9
    assert "layer.63.out" in tip(page, *point(heat, 0.5, 0.998))
