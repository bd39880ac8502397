"""The names of the files and directories that make up a recording."""

import re
from pathlib import Path

LOG_NAME = "driving_log.csv"
COMMANDS_FILE_NAME = "commands.csv"
POSES_FILE_NAME = "poses.csv"
AFFORDANCES_FILE_NAME = "surroundings.csv"
#: The tables that have a row for each row of the log
SIDECAR_FILE_NAMES = (POSES_FILE_NAME, AFFORDANCES_FILE_NAME, COMMANDS_FILE_NAME)

#: The file that marks a recording of interventions
CORRECTIONS_NAME = "corrections.json"
#: The subdirectory of such a recording that holds the driving between the interventions
UNAIDED_NAME = "unaided"

#: The file in a repaired copy that identifies its original
REPAIRED_NAME = "repaired.json"

#: How to import a log that is not the simulator's
OPTIONS_FILE_NAME = "recording.toml"
#: The values that override the calibration
CAMERA_FILE_NAME = "camera.toml"
#: The ranges that the user has excluded from training
EXCLUSIONS_FILE_NAME = "exclusions.json"
#: The logs of published data sets, in lowercase and in order of preference. Their contents must match too.
IMPORTED_LOG_NAMES = ("interpolated.csv", "data.txt", "output.txt", "output.csv", "outputnew.csv", "outputnew.txt")
VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".avi", ".webm", ".mts")

IMAGE_DIRECTORY = "IMG"
TUB_IMAGE_DIRECTORY = "images"
#: Segmentation, depth and optical flow
GROUND_TRUTH_DIRECTORIES = ("CLASS", "DEPTH", "FLOW")
#: In lowercase, for case-insensitive comparison
IMAGE_DIRECTORIES = (IMAGE_DIRECTORY.lower(), TUB_IMAGE_DIRECTORY)
#: The subdirectories that hold a file for each frame, and are too large to search; in lowercase
FRAME_DIRECTORIES = (*IMAGE_DIRECTORIES, *map(str.lower, GROUND_TRUTH_DIRECTORIES))

#: Every file and directory that a recording may have in addition to its log and images
OPTIONAL_ENTRY_NAMES = (*SIDECAR_FILE_NAMES, CORRECTIONS_NAME, UNAIDED_NAME, *GROUND_TRUTH_DIRECTORIES)

TUB_MANIFEST_NAME = "manifest.json"  # version 2
TUB_CATALOG_PATTERN = r"catalog_(\d+)\.catalog"  # version 2
TUB_METADATA_NAME = "meta.json"  # version 1
TUB_EXCLUSIONS_NAME = "exclude.json"  # version 1
TUB_RECORD_PATTERN = r"record_(\d+)\.json"  # version 1

_LOG_FILE = re.compile(f"{re.escape(LOG_NAME)}|{TUB_CATALOG_PATTERN}|{TUB_RECORD_PATTERN}", re.IGNORECASE)
_OTHER_FILE_NAMES = (
    *SIDECAR_FILE_NAMES,
    CORRECTIONS_NAME,
    REPAIRED_NAME,
    OPTIONS_FILE_NAME,
    CAMERA_FILE_NAME,
    EXCLUSIONS_FILE_NAME,
    TUB_MANIFEST_NAME,
    TUB_METADATA_NAME,
    TUB_EXCLUSIONS_NAME,
)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def is_log_file_name(name: str) -> bool:
    """Return whether `name`, in any letter case, is that of a log, or of a tub's catalog or record."""
    return _LOG_FILE.fullmatch(name) is not None


def is_imported_file_name(name: str) -> bool:
    """Return whether `name`, in any letter case, is that of an options file or of a published data set's log."""
    return name.lower() in (OPTIONS_FILE_NAME, *IMPORTED_LOG_NAMES)


def is_recording_file_name(name: str) -> bool:
    """Return whether a file called `name`, in any letter case, is read as part of the recording in its directory."""
    return is_log_file_name(name) or name.lower() in _OTHER_FILE_NAMES
