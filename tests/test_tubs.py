"""Reading Donkeycar tubs, and training on a camera whose geometry is unknown."""

import itertools
import json

import numpy as np
import pytest
from helpers import run_expecting_error, run_script
from hypothesis import given
from hypothesis import strategies as st

import steerclone as sc
from steerclone.core.images import encode_jpeg
from steerclone.datasets.discovery import find_log
from steerclone.datasets.readers import read_rows
from steerclone.datasets.sampler import Sampler
from steerclone.model_io.checkpoint import read_checkpoint
from steerclone.policies.neural import NeuralPolicy
from steerclone.scripts import augment

TUB_FRAME_SHAPE = (75, 101, 3)
RECORDS_PER_CATALOG = 5


def render_frame(steering):
    """Return a frame with a white stripe that is centered on column 50 + 40 * steering."""
    frame = np.full(TUB_FRAME_SHAPE, 60, np.uint8)
    left_column = round(46 + 40 * steering)
    frame[30:, left_column : left_column + 9] = 240
    return frame


def write_tub(directory, record_count=12, *, deleted_indices=(), autopilot_indices=()):
    (directory / "images").mkdir(parents=True)
    lines = []
    for index in range(record_count):
        steering = round(0.8 * np.sin(index / 5), 3)
        image_name = f"{index}_cam.jpg"
        (directory / "images" / image_name).write_bytes(encode_jpeg(render_frame(steering)))
        record = {
            "_index": index,
            "_timestamp_ms": 50 * index,
            "cam/image_array": image_name,
            "user/angle": steering,
            "user/mode": "local_angle" if index in autopilot_indices else "user",
        }
        lines.append(json.dumps(record))

    catalog_names = []
    for catalog_index, catalog_lines in enumerate(itertools.batched(lines, RECORDS_PER_CATALOG, strict=False)):
        catalog_names.append(f"catalog_{catalog_index}.catalog")
        (directory / catalog_names[-1]).write_text("\n".join(catalog_lines) + "\n")
    manifest = {"paths": catalog_names, "max_len": RECORDS_PER_CATALOG, "deleted_indexes": list(deleted_indices)}
    (directory / "manifest.json").write_text("[]\n[]\n{}\n{}\n" + json.dumps(manifest) + "\n")
    return directory


def read_record_indices(directory):
    return [row.line for row in read_rows(find_log(directory)).rows]


def test_deleted_and_autopilot_records_are_skipped(tmp_path):
    write_tub(tmp_path, 60, deleted_indices=[1, 7], autopilot_indices=[2])
    assert read_record_indices(tmp_path) == [0, 3, 4, 5, 6, *range(8, 60)]


def write_tub_with_unlisted_catalogs(directory, **first_unlisted_fields):
    """Write 17 records in 4 catalogs, of which the manifest lists the first 2."""
    write_tub(directory, 17)
    manifest = {"paths": ["catalog_0.catalog", "catalog_1.catalog"], "max_len": 5, "deleted_indexes": []}
    (directory / "manifest.json").write_text(json.dumps(manifest))
    catalog_path = directory / "catalog_2.catalog"
    first_line, *other_lines = catalog_path.read_text().splitlines()
    catalog_path.write_text("\n".join([json.dumps(json.loads(first_line) | first_unlisted_fields), *other_lines]))
    return directory


@pytest.mark.parametrize("fields", [{"_session_id": "23-01-01_0"}, {"_timestamp_ms": 0}, {"_index": 9000}])
def test_unlisted_catalogs_of_another_recording_are_ignored(tmp_path, fields):
    log = read_rows(find_log(write_tub_with_unlisted_catalogs(tmp_path, **fields)))
    assert [row.line for row in log.rows] == list(range(10))
    assert log.notes == ["ignored 7 records in 2 catalogs that manifest.json does not list, as Donkeycar does"]


def test_unlisted_catalogs_that_continue_the_last_session_are_read(tmp_path):
    assert read_record_indices(write_tub_with_unlisted_catalogs(tmp_path)) == list(range(17))
    (tmp_path / "catalog_2.catalog").unlink()
    assert read_record_indices(tmp_path) == list(range(10))


def test_only_corrupted_records_are_skipped(tmp_path):
    write_tub(tmp_path, 17, deleted_indices=[4, 11])
    first_catalog = tmp_path / "catalog_0.catalog"
    lines = first_catalog.read_text().splitlines(keepends=True)
    lines[1] = lines[1][:20]  # record 2 is now on the same line
    first_catalog.write_text("".join(lines))
    (tmp_path / "catalog_1.catalog").unlink()
    last_catalog = tmp_path / "catalog_3.catalog"
    last_catalog.write_bytes(last_catalog.read_bytes()[:-30] + b"\0" * 99)

    assert read_record_indices(tmp_path) == [0, 3, 10, 12, 13, 14, 15]
    stderr = run_script("preprocess.py", ".", cwd=tmp_path).stderr
    assert "record 1: skipped: it is damaged" in stderr
    assert "catalog_1.catalog is missing" in stderr


def test_truncated_manifest_is_rejected_and_a_missing_one_is_accepted(tmp_path):
    manifest_path = write_tub(tmp_path) / "manifest.json"
    manifest_path.write_text("[]\n[]\n{")
    assert "which records were deleted" in run_expecting_error("preprocess.py", ".", cwd=tmp_path)
    manifest_path.unlink()
    assert read_record_indices(tmp_path) == list(range(12))


def test_legacy_tub_is_read_in_numeric_order(tmp_path):
    (tmp_path / "meta.json").write_text("{}")
    (tmp_path / "exclude.json").write_text("[3]")
    for index in (10, 2, 1, 3):
        (tmp_path / f"{index}_cam.jpg").write_bytes(encode_jpeg(render_frame(0)))
        record = {"cam/image_array": f"../{index}_cam.jpg", "user/steering": index / 10}
        (tmp_path / f"record_{index}.json").write_text(json.dumps(record))
    recording = sc.load_recording(tmp_path)
    assert recording.get_column("steering").tolist() == [0.1, 0.2, 1.0]
    assert recording.frame_shape == TUB_FRAME_SHAPE


@given(
    st.sampled_from(["_index", "_timestamp_ms", "cam/image_array", "user/angle", "user/throttle"]),
    st.sampled_from([None, -1, 1e400, 10**400, "x", [], {}, True]),
)
def test_record_with_any_value_is_parsed_or_skipped(tmp_path_factory, key, value):
    directory = write_tub(tmp_path_factory.mktemp("tub"), 3)
    catalog_path = directory / "catalog_0.catalog"
    lines = catalog_path.read_text().splitlines()
    lines[0] = json.dumps(json.loads(lines[0]) | {key: value})
    catalog_path.write_text("\n".join(lines))
    assert sc.load_recording(directory).get_image_mask()[:, 0].sum() in (2, 3)


def test_frames_of_an_unknown_camera_are_flipped_but_not_warped(tmp_path):
    dataset = sc.load_dataset(write_tub(tmp_path, 40), sc.TrainConfig())
    crop = sc.InputCrop.from_frame_shape(TUB_FRAME_SHAPE)
    augmenter = augment.Augmenter(augment.AugmentationConfig(shadow_probability=0), crop, seed=0, side_offset=0.2)
    batch = Sampler(dataset, crop, augmenter, seed=0).sample_batch(0, 64)
    scanlines = batch.images["frame"][:, 50].sum(axis=2)
    stripe_columns = [np.flatnonzero(line > (line.min() + line.max()) / 2).mean() for line in scanlines]
    assert 0 < batch.is_flipped.sum() < 64
    assert stripe_columns == pytest.approx(50 + 40 * batch.steering, abs=1)


@pytest.mark.slow
def test_model_trained_on_a_tub_steers_and_rejects_another_camera(tmp_path):
    process = run_script("model.py", write_tub(tmp_path / "tub", 300), "-n", 2, "-s", 3000, cwd=tmp_path)
    assert "geometry is unknown" in process.stderr
    policy = NeuralPolicy(read_checkpoint(tmp_path / "model.h5"), frame_shape=TUB_FRAME_SHAPE)
    for steering in (-0.5, 0.3):
        assert policy.predict_steering(render_frame(steering)) == pytest.approx(steering, abs=0.12)
    (report_path,) = tmp_path.glob("saved_models/*/report.html")
    assert "Steering over time" in report_path.read_text()
    assert "was made for frames of shape (75, 101, 3)" in run_expecting_error("drive.py", "model.h5", cwd=tmp_path)


def test_recordings_from_different_cameras_are_rejected(tmp_path, road):
    with pytest.raises(sc.UserError, match="cameras differ"):
        sc.load_dataset([write_tub(tmp_path), road], sc.TrainConfig())
