"""The report and the audit page in Chromium: on a phone, on a desktop, on paper and from the keyboard."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import get_image_names, write_recording
from markupsafe import Markup
from playwright.sync_api import expect
from test_report_conclusion import make_episode, make_result

from steerclone.core.rollout import Transition
from steerclone.core.types import Action, StepInfo
from steerclone.datasets.audit.issues import AuditIssue, IssueType
from steerclone.datasets.audit.result import AuditResult, audit_recording
from steerclone.datasets.recording import load_recording
from steerclone.datasets.statistics import compute_data_summary, format_data_summary
from steerclone.evaluation.attacks import EPSILONS, AttackResult
from steerclone.evaluation.diagnostics import Diagnostics, EpisodeResult, Failure
from steerclone.evaluation.results import EvalResult
from steerclone.evaluation.robustness import CONDITIONS, aggregate_robustness
from steerclone.reporting import audit_report
from steerclone.reporting.measures import MEASURES
from steerclone.reporting.report import write_report
from steerclone.visualization.video import encode_clip

LONG_NAME = "unbreakable" * 14
MARKUP_NAME = "<img src=x onerror=alert(1)>"
A4_CONTENT_WIDTH_PX = 688
APPENDIX = Markup(
    "<section><h2>Write-up</h2><pre>{0}</pre><table><tr><td>{0}</td><td>{0}</td></tr></table>"
    '<svg width="2000" height="100" viewBox="0 0 2000 100"></svg></section>'
).format(LONG_NAME)
#: Returns the elements that extend past the viewport, or that scroll or clip their content
FIND_OVERFLOW = """() => [...document.body.querySelectorAll("*")].filter((element) =>
    element.getBoundingClientRect().right > innerWidth + 0.5
    || (element.clientWidth && element.scrollWidth > element.clientWidth + 1)
).map((element) => element.outerHTML.slice(0, 80))"""


@pytest.fixture(scope="module")
def page_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    clip = encode_clip([np.full((160, 320, 3), 10 * index, np.uint8) for index in range(25)], 10)
    failure = Failure(Transition(1.0, 20.0, Action(0.0, 0.0), StepInfo(5.0, 0.0, None)), MARKUP_NAME, clip)
    diagnostics = [("route 0", Diagnostics(trajectory_m=np.array([[0, 0, 0], [1, 5, 1]]), failures=[failure]))]

    names = [LONG_NAME, MARKUP_NAME, *(f"student {index}" for index in range(26))]
    results = [make_result(name, [1, index, 0], has_traffic_rules=True) for index, name in enumerate(names)]
    results[1].diagnostics = diagnostics
    results += [EvalResult(Path(f"{name}.h5"), error=f"{name} is damaged.", title="A suite") for name in names[:2]]
    write_report(directory / "class.html", results)

    attacks = [AttackResult("FGSM", epsilon, 0.5, 1.0) for epsilon in EPSILONS]
    episodes = [EpisodeResult(make_episode(1, condition=name, alarm_fraction=0.5)) for name in CONDITIONS]
    metrics = replace(aggregate_robustness(episodes), attacks=attacks)
    result = EvalResult(Path(LONG_NAME), metrics=metrics, diagnostics=diagnostics)
    write_report(directory / "robustness.html", result, appendix=APPENDIX)

    recording_directory = write_recording(directory / LONG_NAME, [(0.1, 1, 0, 20)] * 4)
    audit_report.write_audit_report(directory / "audit.html", audit_recording(recording_directory))
    return {path.stem: path for path in directory.glob("*.html")}


def open_sections(page):
    page.evaluate("document.querySelectorAll('details').forEach((section) => section.open = true)")


@pytest.mark.parametrize("name", ["class", "robustness", "audit"])
def test_nothing_is_hidden_or_overflows_on_screen_or_paper(page_paths, page, name):
    page.goto(page_paths[name].as_uri())
    open_sections(page)
    for media, width_px in (
        ("screen", 390),
        ("screen", 861),
        ("screen", 1220),
        ("screen", 1280),
        ("print", A4_CONTENT_WIDTH_PX),
    ):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width_px, "height": 800})
        assert page.evaluate(FIND_OVERFLOW) == [], (media, width_px)
        assert page.evaluate("[...document.querySelectorAll('td')].every((cell) => cell.checkVisibility())")


def test_report_opens_with_the_conclusion_and_escapes_names(page_paths, page):
    page.goto(page_paths["class"].as_uri())
    expect(page.locator("header + #conclusion .headline")).to_be_in_viewport()
    expect(page.locator("#conclusion")).to_contain_text(f"do not separate it from {MARKUP_NAME}")
    expect(page.locator("#conclusion")).to_contain_text("2 of the 30 models could not be scored")
    assert page.locator("[onerror]").count() == 0


def test_every_column_is_defined_in_visible_text(page_paths, page):
    page.goto(page_paths["class"].as_uri())
    measures = [measure for name, measure in MEASURES.items() if name != "damage"]  # only TORCS has it
    assert page.locator("#comparison th").all_inner_texts()[1:] == [measure.label for measure in measures]
    definitions = page.locator("#comparison + #measures").inner_text()
    assert all(measure.definition in definitions for measure in measures)

    page.goto(page_paths["robustness"].as_uri())
    terms = page.locator("table + .definitions").first
    assert terms.locator("dt").all_inner_texts() == page.locator("table").first.locator("th").all_inner_texts()
    for location in (terms, page.locator(".findings"), page.locator(".episode figcaption").first):
        expect(location).to_contain_text("The novelty alarm means", use_inner_text=True)
    expect(page.locator("#appendix:last-of-type h2")).to_have_text("Write-up")


def test_clip_is_paused_and_enlarged_from_the_keyboard(page_paths, page):
    page.goto(page_paths["robustness"].as_uri())
    clip = page.locator(".clip video")
    page.get_by_role("button", name="Pause").focus()
    page.wait_for_function("() => document.querySelector('.clip video').currentTime > 0")
    page.keyboard.press("Space")
    expect(clip).to_have_js_property("paused", value=True)
    paused_time_s = clip.evaluate("video => video.currentTime")

    page.evaluate("scrollTo(0, 0)")  # which unloads the video
    expect(clip).to_have_js_property("readyState", 0)
    clip.scroll_into_view_if_needed()
    expect(clip).to_have_js_property("readyState", 4)
    assert clip.evaluate("video => [video.paused, video.currentTime]") == [True, pytest.approx(paused_time_s, abs=0.1)]

    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    enlarged = page.locator("dialog[open] video")
    expect(enlarged).to_have_js_property("readyState", 4)
    assert enlarged.bounding_box()["width"] > 2 * clip.bounding_box()["width"]
    expect(page.locator("dialog p")).to_contain_text(MARKUP_NAME)
    expect(enlarged).to_have_js_property("paused", value=True)
    page.keyboard.press("Space")
    expect(enlarged).to_have_js_property("paused", value=False)
    page.keyboard.press("Escape")
    expect(page.locator("dialog video")).to_have_count(0)
    expect(page.get_by_role("button", name="Enlarge")).to_be_focused()


def test_print_shows_closed_sections_and_frames_in_place_of_clips(page_paths, page):
    page.goto(page_paths["class"].as_uri())
    page.emulate_media(media="print")
    expect(page.locator(".clip video")).to_be_hidden()
    stills = page.locator(".stills img")
    assert stills.evaluate_all("images => images.map((image) => image.checkVisibility())") == [True] * 3
    assert len(set(stills.evaluate_all("images => images.map((image) => image.src)"))) == 3


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdftotext, from poppler-utils")
def test_pdf_has_every_models_section(page_paths, page, tmp_path):
    page.goto(page_paths["class"].as_uri())
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    text = subprocess.check_output(["pdftotext", tmp_path / "report.pdf", "-"], text=True)
    assert text.count("Findings") == 28
    assert "At the failure" in text
    assert page.locator("details[open]").count() == 0


def test_equal_and_unprintable_names_are_distinguishable(tmp_path):
    results = [make_result("a.h5", [1]), make_result("a.h5", [0]), make_result("\u202eb.h5", [2])]
    write_report(tmp_path / "report.html", results, appendix="<b>")
    text = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "a.h5 (2) ranks first" in text
    assert "\u202e" not in text
    assert '<section id="appendix">&lt;b&gt;' in text


def test_audit_page_has_every_line_of_the_terminal_output(tmp_path, page):
    directory = write_recording(tmp_path / "data", [(0.1, 1, 0, 20)] * 6, rows=[0, 1, 2, 3, 4, 1])
    (directory / "IMG" / get_image_names(2)[0]).write_bytes(b"corrupt")
    (directory / "IMG" / get_image_names(3)[1]).unlink()
    result = audit_recording(directory)
    audit_report.write_audit_report(tmp_path / "audit.html", result)
    page.goto((tmp_path / "audit.html").as_uri())
    text = " ".join(page.locator("body").inner_text().split())

    stdout = f"{format_data_summary(compute_data_summary([result.recording]))}\n{result.format_summary()}"
    for line in stdout.splitlines():
        assert " ".join(line.removeprefix("Audit").split()) in text
    assert len(result.recording.skipped_rows) == 3
    for line_number, reason in result.recording.skipped_rows:
        assert f"Line {line_number}: {reason}" in text
    assert "duplicates of earlier ones. First seen in line 1." in text
    assert "Line 1, the original of line 2" in text
    assert tmp_path.name not in text


def test_audit_page_lists_every_segment_and_illustrates_every_type(tmp_path, monkeypatch):
    monkeypatch.setattr(audit_report, "MAX_EXAMPLE_COUNT", 2)
    recording = load_recording(write_recording(tmp_path, [(0.1, 1, 0, 20)] * 10))
    issues = [AuditIssue(IssueType.OFF_ROAD, np.arange(row, row + 3)) for row in (0, 3, 6)]
    result = AuditResult(recording, [*issues, AuditIssue(IssueType.DUPLICATE_FRAMES, np.array([9]))], [])
    audit_report.write_audit_report(tmp_path / "audit.html", result)
    text = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert [text.count(result.format_issue(issue)) for issue in result.issues] == [2, 1, 1, 2]
