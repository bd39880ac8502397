"""The editor of `preprocess.py --edit`, and the video of a recording."""

import json
import re
import shutil
import sys

import av
import numpy as np
import pytest
from helpers import wait_until, write_recording
from playwright.sync_api import expect
from test_exclusions import list_excluded, write_tub
from test_importers import write_lines, write_video

from steerclone import UserError, add_exclusion
from steerclone.datasets.recording import load_recording
from steerclone.policies.loading import load_policy
from steerclone.scripts import video
from steerclone.server.editor import analysis
from steerclone.server.editor.app import create_editor_app
from steerclone.server.editor.session import EditorSession

COUNTING_POLICY = """
class Counter:
    def reset(self):
        self.frame_count = 0

    def select_action(self, observation):
        self.frame_count += 1
        return self.frame_count / 100, 0.0
"""


@pytest.fixture
def policy_reference(tmp_path):
    (tmp_path / "counter.py").write_text(COUNTING_POLICY)
    return f"{tmp_path / 'counter.py'}:Counter"


def test_the_page_marks_restores_and_undoes(page, serve, policy_reference, tmp_path):
    # Every image is the same, so the audit finds duplicates.
    directory = write_recording(tmp_path / "<b>day1", [(row / 100, 1, 0, 20) for row in range(30)])
    server = serve(directory, "--edit", "--model", policy_reference, script="preprocess.py")
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"http://127.0.0.1:{server.port}")
    expect(page.locator("#status")).to_have_text("Ready", timeout=60_000)
    expect(page.locator("h1")).to_contain_text("<b>day1")
    expect(page.locator("#predicted")).to_have_text("+0.01")

    for key in ("Shift+ArrowRight", "i", "ArrowRight", "ArrowRight", "o"):
        page.keyboard.press(key)
    page.fill("#reason", "<i>crash</i>")
    page.keyboard.press("Enter")
    expect(page.locator("#exclusions .jump")).to_have_text("Lines 11 to 13 (3 frames): <i>crash</i>")
    expect(page.locator("#excluded-badge")).to_be_visible()
    assert list_excluded(directory) == [10, 11, 12]
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_role("button", name="Restore").click()
    expect(page.locator("#exclusions")).to_have_text("Nothing is excluded.")
    page.keyboard.press("u")
    expect(page.locator("#exclusion-total")).to_have_text("3 of 30 frames")
    page.locator("#findings").get_by_role("button", name="Exclude", exact=True).first.click()
    expect(page.locator("#exclusions")).to_contain_text("duplicates")
    assert len(list_excluded(directory)) > 20

    page.select_option("#rate", "8")
    page.click("#play")
    expect(page.locator("#line")).to_have_value("30")
    server.interrupt()
    page.keyboard.press("x")
    expect(page.locator("#errors")).to_contain_text("Not saved")


def test_requests_are_validated_and_a_corrupt_file_is_not_overwritten(tmp_path):
    tub = write_tub(tmp_path / "tub", range(0, 500, 50))
    (tub / "images" / "4_cam_image_array_.jpg").write_text("truncated")
    client = create_editor_app(EditorSession(load_recording(tub))).test_client()
    api_url = "/api/" + re.search(r'data-run-id="(\w+)"', client.get("/").text)[1]
    url = f"{api_url}/exclusions"
    body = {"first_row": 1, "last_row": 2}
    assert client.post(url, json=body, headers={"Origin": "http://localhost:1"}).status_code == 403
    assert client.post(url, data=json.dumps(body)).status_code == 415
    assert client.post("/api/0123/exclusions", json=body).status_code == 404
    for invalid_body in ([], {"finding": 0}, body | {"last_row": 10}, body | {"last_row": 0}, body | {"reason": 1}):
        assert client.post(url, json=invalid_body).status_code == 400
    assert not (tub / "exclusions.json").exists()
    assert client.get(f"{api_url}/frames/4").json["error"] == "The image is not an image."
    assert client.get(f"{api_url}/frames/10").status_code == 404

    assert client.post(url, json=body).json["exclusions"][0]["runs"] == [[1, 2]]
    assert client.post(url, json=body).json["changed_id"] is None
    (tub / "exclusions.json").write_text("{")
    for response in (client.get(url), client.post(url, json=body)):
        assert "exclusions.json cannot be read" in response.json["error"]
    assert (tub / "exclusions.json").read_text() == "{"


def test_a_policy_keeps_its_state_between_chunks_and_is_reset_between_episodes(policy_reference, tmp_path, monkeypatch):
    monkeypatch.setattr(analysis, "PREDICTION_CHUNK_ROWS", 2)
    directory = write_recording(tmp_path / "day1", [(0, 1, 0, 20)] * 7, rows=[0, 1, 2, 3, 100, 101, 102])
    session = EditorSession(load_recording(directory), load_policy(policy_reference))
    session.analysis.start()
    wait_until(lambda: all(status.state != "running" for status in session.analysis.tasks.values()))
    assert session.describe_analysis(0)["predicted"] == [0.01, 0.02, 0.03, 0.04, 0.01, 0.02, 0.03]
    assert session.find_largest_errors() == [3, 6]
    session.exclude_rows(np.arange(4), "")
    assert session.find_largest_errors() == [6]


@pytest.mark.parametrize("shape", [(121, 161, 3), (25, 33, 3)])
def test_the_video_of_a_tub_plays_in_real_time_with_its_steering(shape, policy_reference, tmp_path, monkeypatch):
    tub = write_tub(tmp_path / "tub", [0, 100, 150, 400, 500, 60_000, 60_100], shape)
    catalog = tub / "catalog_0.catalog"
    catalog.write_text(catalog.read_text().replace('"user/angle": 0.01', '"user/angle": 1').replace("0.02", "-1"))
    archive = shutil.make_archive(tmp_path / "zipped", "zip", tub)
    for arguments in ([tub], [archive, "--model", policy_reference]):
        monkeypatch.setattr(sys, "argv", ["video.py", *map(str, arguments)])
        video.main()
    assert (tmp_path / "zipped-saliency.mp4").is_file()

    with av.open(tmp_path / "tub.mp4") as container:
        frames = list(container.decode(video=0))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.1, 0.15, 0.4, 0.5, 0.6, 0.7], abs=0.002)
    for frame, expected_side in zip(frames[1:3], (1, -1), strict=True):
        image = frame.to_ndarray(format="rgb24").astype(int)
        _, green_columns = np.nonzero(image[..., 1] - image[..., 0] > 100)
        assert np.sign(green_columns.mean() - frame.width / 2) == expected_side


def test_an_exclusion_in_a_video_applies_at_any_frame_rate(tmp_path, caplog):
    video_path = write_video(tmp_path / "a.mp4", range(0, 1000, 50))

    def load_video(frame_rate_hz):
        write_lines(tmp_path / "recording.toml", f"max_frame_rate_hz = {frame_rate_hz}")
        return load_recording(video_path)

    write_lines(tmp_path / "a.csv", "time,steering", *(f"{row / 10},0" for row in range(11)))
    add_exclusion(load_video(10), range(2, 6))
    assert load_video(20).table.query("excluded")["line"].tolist() == list(range(5, 12))
    assert load_video(5).table.query("excluded")["line"].tolist() == [5, 9]
    assert "does not have" not in caplog.text
    with pytest.raises(UserError, match="must be consecutive"):
        add_exclusion(load_video(10), [0, 8])
