"""report.html in headless Chromium."""

import dataclasses
import math
import shutil
import subprocess

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.analysis.studies import SPECIAL_TEXTS, make_score_study

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def open_report(browser, tmp_path):
    """A function that opens a copy of report.html. A console message or request fails the test."""
    page = browser.new_page()
    errors, requested_urls = [], set()
    copy_path = tmp_path / "copy.html"
    page.on("console", lambda message: errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: requested_urls.add(request.url))

    def open_report(files):
        shutil.copy(files.directory / "report.html", copy_path)
        page.goto(copy_path.as_uri())
        return page

    yield open_report
    page.close()
    assert errors == []
    assert requested_urls == {copy_path.as_uri()}


def read_column(page, name):
    column_number = page.locator("#trial-table th").all_text_contents().index(name) + 1
    return page.locator(f"#trial-table td:nth-child({column_number})").all_text_contents()


def sort_by_column(page, name):
    page.locator("#trial-table").get_by_role("button", name=name, exact=True).click()


def test_page_is_self_contained(open_report, pipeline_report):
    page = open_report(pipeline_report)
    assert page.locator("section").first.locator(".conclusion, table").count() == 3
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) == 7 + 12
    assert min(widths) > 0
    targets = page.evaluate("[...document.links].map(link => link.hash)")
    trial_targets = {f"#trial={trial.id}" for trial in pipeline_report.study.trials}
    assert all(page.locator(target).count() for target in {*targets} - trial_targets)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_trial_table_sorts_filters_and_paginates_all_trials(open_report, pipeline_report):
    page = open_report(pipeline_report)
    trials = [trial for trial in pipeline_report.study.trials if trial.stage == "finetune"]
    ranked = [trial.id for trial in sorted(trials, key=lambda trial: trial.metrics["fid"])]
    sort_by_column(page, "fid")
    assert read_column(page, "trial") == ranked[:25]
    page.click("#trial-next")
    assert read_column(page, "trial") == ranked[25:50]
    sort_by_column(page, "fid")
    assert read_column(page, "trial") == ranked[::-1][:25]

    page.fill("#trial-filter", "method=gan yes")
    assert read_column(page, "method") == ["gan"] * 6
    page.select_option("#trial-stage", "test")
    assert len(read_column(page, "test_accuracy")) == 6


def test_trial_table_sorts_numerically_with_missing_values_last(open_report, create_report):
    page = open_report(
        create_report(make_score_study({"a": [10.0, math.nan, 9.0, "failed", -2.5, 100.0]}))
    )
    sort_by_column(page, "score")
    assert read_column(page, "score") == ["-2.5", "9", "10", "100", "nan", ""]
    sort_by_column(page, "score")
    assert read_column(page, "score") == ["100", "10", "9", "-2.5", "nan", ""]


def test_html_escapes_special_characters(open_report, special_text_report):
    page = open_report(special_text_report)
    assert page.title() == page.locator("h1").text_content() == SPECIAL_TEXTS[0]
    assert page.locator("#results td:first-child").all_text_contents() == SPECIAL_TEXTS
    assert read_column(page, "note")[0] == SPECIAL_TEXTS[0]
    assert page.locator("b").count() == 0
    assert page.locator("script").count() == 2
    assert page.evaluate("window.ran") is None


FIND_CLIPPED_ELEMENTS = """() => [...document.querySelectorAll("body *")]
  .filter((element) => element.checkVisibility() && !element.matches("svg *, input, select"))
  .filter((element) => element.getBoundingClientRect().right > innerWidth + 1
    || (element.scrollWidth > element.clientWidth + 1
      && getComputedStyle(element).overflowX !== "visible"))
  .map((element) => element.outerHTML.slice(0, 80))"""
COMPUTE_MIN_CONTRAST = """() => {
  const getLuminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3)
    .reduce((sum, value, i) => sum + [0.2126, 0.7152, 0.0722][i] * (value / 255) ** 2.2, 0.05);
  const getBackground = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return colour.startsWith("rgba") ? getBackground(element.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("a, p, td, th, h2, summary, pre")].map((e) => {
    const [text, background] = [getComputedStyle(e).color, getBackground(e)].map(getLuminance);
    return Math.max(text / background, background / text);
  }));
}"""


def test_nothing_is_clipped_on_phone_and_text_is_legible_in_dark_mode(open_report, pipeline_report):
    page = open_report(pipeline_report)
    page.set_viewport_size({"width": 360, "height": 800})
    page.emulate_media(color_scheme="dark")
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    page.locator("#trial-table a").first.click()
    expect(page.locator("dialog svg")).to_have_count(2)
    assert page.evaluate(FIND_CLIPPED_ELEMENTS) == []
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(21, 25, 29)"
    assert page.evaluate(COMPUTE_MIN_CONTRAST) >= 4.5


def test_printed_page_has_collapsed_and_wide_tables(open_report, create_report, tmp_path):
    scores = {"a": [1000.5 + seed for seed in range(20)]}
    page = open_report(
        create_report(make_score_study(scores, provenance={"Study": "a\nlast line"}))
    )
    page.pdf(path=tmp_path / "page.pdf", format="A4", margin={"left": "15mm", "right": "15mm"})
    text = subprocess.check_output(["pdftotext", tmp_path / "page.pdf", "-"], encoding="utf-8")
    for expected_text in ["Seed 19", "1019.50", "Stage fit", "last line"]:
        assert expected_text in text
    assert page.locator("details[open]").count() == 0


def test_trial_dialog_shows_parameters_curve_directory_and_log(
    open_report, create_report, tmp_path
):
    study = make_score_study({"a": [1.0] * 250 + ["failed"]})
    details = {
        "params": {"adam": {"lr": 0.1234567890123}},
        "curves": {"loss": [0, 3.0, 0.5, math.nan, 1, 2.0, 1.5, 1.0]},
        "dir": tmp_path / "files",
        "log": SPECIAL_TEXTS[4],
        "inputs": {"fit": "t3"},
    }
    trials = [*study.trials[:-1], dataclasses.replace(study.trials[-1], **details)]
    page = open_report(create_report(dataclasses.replace(study, trials=trials)))
    dialog = page.get_by_role("dialog")
    page.locator("#problems").get_by_role("link", name="t250").click()
    for expected_text in [
        "adam.lr0.1234567890123",
        str(tmp_path / "files"),
        SPECIAL_TEXTS[4],
        "boom",
    ]:
        expect(dialog).to_contain_text(expected_text)
    assert dialog.locator("circle").count() == 3
    dialog.get_by_role("link", name="t3").click()
    expect(dialog).to_contain_text("Trial t3")
    page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()
    page.locator("#trial-table td:nth-child(2)").nth(3).click()
    expect(dialog).to_contain_text("Trial t3")
    assert page.evaluate("window.ran") is None


def test_main_table_pastes_as_one_value_per_cell(open_report, create_report):
    page = open_report(create_report(make_score_study({"=a": [-1.0, -3.0, -2.0]})))
    page.evaluate("document.body.prepend(document.createElement('textarea'))")

    def paste_text():
        page.fill("textarea", "")
        page.keyboard.press("Control+V")
        return [line.split("\t") for line in page.input_value("textarea").strip().splitlines()]

    page.click("#copy-results")
    assert paste_text() == [
        ["method", "score mean", "score std", "score n"],
        ["'=a", "-2.0", "1.0", "3"],
    ]
    page.locator("#results table").select_text()
    page.keyboard.press("Control+C")
    assert paste_text() == [["method", "score"], ["=a", "−2.000 ± 1.000"]]
