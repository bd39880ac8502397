"""exclusions.json, through the Python API."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import write_recording

from steerclone import load_dataset
from steerclone.core.images import encode_jpeg
from steerclone.datasets.editing import add_exclusion, read_exclusions, remove_exclusion
from steerclone.datasets.recording import load_recording
from steerclone.utils import files
from steerclone.utils.errors import UserError


@pytest.fixture
def directory(tmp_path):
    return write_recording(tmp_path / "day1", [(row / 100, 1, 0, 20) for row in range(20)])


def write_tub(directory, times_ms, shape=(24, 32, 3), level=100):
    """The steering of record i is i / 100."""
    (directory / "images").mkdir(parents=True)
    lines = []
    for index, time_ms in enumerate(times_ms):
        name = f"{index}_cam_image_array_.jpg"
        (directory / "images" / name).write_bytes(encode_jpeg(np.full(shape, level, np.uint8)))
        record = {"_timestamp_ms": time_ms, "cam/image_array": name, "user/angle": index / 100, "user/throttle": 0.3}
        lines.append(json.dumps(record))
    (directory / "catalog_0.catalog").write_text("\n".join(lines))
    return directory


def list_excluded(path):
    """Identify the excluded rows by their steering, which follows them through any edit of the log."""
    table = load_recording(path).table
    return sorted(round(100 * steering) for steering in table["steering"][table["excluded"]])


def test_exclusions_are_added_and_removed_without_changing_the_recording(directory):
    original_files = {path: path.read_bytes() for path in directory.rglob("*.*")}
    recording = load_recording(directory)
    first = add_exclusion(recording, range(3, 6), "crash")
    add_exclusion(recording, recording.table["line"].between(6, 7))
    assert np.flatnonzero(recording.table["excluded"]).tolist() == list_excluded(directory) == [3, 4, 5, 6]
    assert [item.reason for item in read_exclusions(recording)] == ["crash", ""]
    remove_exclusion(recording, first)
    assert list_excluded(directory) == [5, 6]
    assert set(directory.rglob("*.*")) == {*original_files, directory / "exclusions.json"}
    assert all(path.read_bytes() == content for path, content in original_files.items())
    for rows in ([], [20], [-1], [1.5], [True]):
        with pytest.raises(UserError, match="indices from 0 to 19"):
            add_exclusion(recording, rows)


def test_exclusions_follow_their_images_through_edits_of_the_log(directory, caplog):
    add_exclusion(load_recording(directory), [3, 4, 5])
    log_path = directory / "driving_log.csv"
    lines = log_path.read_text().replace("C:\\data\\", "").splitlines()
    log_path.write_text("\r\n".join(["center,left,right,steering,throttle,brake,speed", *lines[:1:-1], lines[4]]))
    assert list_excluded(directory) == [3, 4, 5]
    assert "does not have" not in caplog.text

    log_path.write_text("\n".join(lines[4:]))
    assert list_excluded(directory) == [4, 5]
    assert "1 image that driving_log.csv does not have" in caplog.text
    add_exclusion(load_recording(directory), [5])
    log_path.write_text("\n".join(lines))
    assert list_excluded(log_path.rename(directory / "renamed.csv")) == [3, 4, 5, 9]


def test_two_logs_in_one_directory_keep_their_own_exclusions(directory, caplog):
    other_log = shutil.copy(directory / "driving_log.csv", directory / "other.csv")
    add_exclusion(load_recording(directory), [1])
    add_exclusion(load_recording(other_log), [2])
    assert (list_excluded(directory), list_excluded(other_log)) == ([1], [2])
    assert "the same images from other.csv, which does not apply" in caplog.text


def test_concurrent_writers_lose_nothing(directory):
    recordings = [load_recording(directory) for _ in range(4)]
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(add_exclusion, recordings, ([row] for row in range(4))))
    assert list_excluded(directory) == [0, 1, 2, 3]


def test_the_exclusions_of_a_zip_file_are_beside_it_and_include_those_inside(directory, tmp_path, caplog):
    add_exclusion(load_recording(directory), [1])
    (tmp_path / "zips").mkdir()
    archive = tmp_path / "zips" / "day1.zip"
    shutil.make_archive(archive.with_suffix(""), "zip", directory)
    recording = load_recording(archive)
    add_exclusion(recording, [2])
    assert list_excluded(archive) == [1, 2]
    remove_exclusion(recording, read_exclusions(recording)[0])
    assert list_excluded(archive) == [2]
    assert list(json.loads(archive.with_name("exclusions.json").read_text())["logs"]) == ["day1.zip/driving_log.csv"]

    shutil.unpack_archive(archive, archive.with_suffix(""))
    assert list_excluded(archive.with_suffix("")) == [1]
    assert "from day1.zip/driving_log.csv, which does not apply" in caplog.text


def test_the_exclusions_of_another_tub_are_rejected(tmp_path):
    first = write_tub(tmp_path / "first", range(0, 500, 50))
    second = write_tub(tmp_path / "second", range(0, 500, 50), level=200)
    add_exclusion(load_recording(first), [1, 2])
    assert list_excluded(first) == [1, 2]
    shutil.copy(first / "exclusions.json", second)
    with pytest.raises(UserError, match="was made for other images"):
        load_recording(second)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1"),
        ('{"format": 1, "logs": {"driving_log.csv": [', "line 1"),
        ("[]", "expected"),
        ('{"format": 2}', "newer steerclone"),
        ('{"format": 1, "logs": {"driving_log.csv": [], "driving_log.csv": []}}', "is repeated"),
        ('{"format": 1, "logs": {"driving_log.csv": [{"lines": [1, 2]}]}}', "item 1 of 'driving_log.csv'"),
        ('{"format": 1, "logs": {"driving_log.csv": [{"images": "a.jpg"}]}}', "list of one or more file names"),
    ],
)
def test_an_invalid_file_is_rejected_and_kept(directory, text, message):
    recording = load_recording(directory)
    (directory / "exclusions.json").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recording(directory)
    with pytest.raises(UserError, match=message):
        add_exclusion(recording, [1])
    assert (directory / "exclusions.json").read_text() == text


def test_a_hand_written_file_needs_only_base_names_and_a_wrong_log_name_is_reported(tmp_path, caplog):
    tub = write_tub(tmp_path / "tub", range(0, 500, 50))
    logs = {"catalog_0.catalog": [{"images": ["2_CAM_image_array_.jpg"]}], "log": [{"images": ["3.jpg"]}]}
    (tub / "exclusions.json").write_text(json.dumps({"format": 1, "logs": logs}), encoding="utf-16")
    assert list_excluded(tub) == [2]
    assert "'log', which does not exist" in caplog.text


def test_a_read_only_directory_is_reported(directory, monkeypatch):
    monkeypatch.setattr(files, "is_writable", lambda path: False)  # permissions do not restrict root
    with pytest.raises(UserError, match="day1 is read-only"):
        add_exclusion(load_recording(directory), [1])


def test_training_skips_excluded_rows(tmp_path):
    directory = write_recording(tmp_path / "day1", [(row / 100, 1, 0, 20) for row in range(60)])
    add_exclusion(load_recording(directory), range(10, 30))
    dataset = load_dataset(directory, quiet=True)
    used_rows = {*dataset.training_rows, *dataset.validation_rows}
    assert used_rows
    assert used_rows.isdisjoint(range(10, 30))
