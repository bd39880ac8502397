"""Writes a private TORCS configuration for one race, so that the user's own is neither read nor changed."""

import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

from steerclone.core.geometry import FOCAL_PX, FRAME_HEIGHT, FRAME_WIDTH, HORIZON_ROW
from steerclone.worlds.torcs_installation import DATA_DIRECTORY, LIBRARY_DIRECTORY

#: A tree of TORCS parameters. A nested mapping is a section.
type Parameters = Mapping[str, Parameters | str | float]

RACE_FILE_NAME = "race.xml"
MODULE_NAME = "steerclone"  # the robot module's entry point in bridge.c
#: The ego vehicle, then the opponents. They share a class, and differ in shape and paint.
CAR_NAMES = tuple(f"car{number}-trb1" for number in range(1, 9))
#: The camera is level, so the horizon is at the window's center. Without its top rows, the window is Unity's frame.
WINDOW_HEIGHT = 2 * (FRAME_HEIGHT - HORIZON_ROW)
VIEW_DISTANCE_FACTOR = 0.5  # puts the far plane at 300 m
_HIDDEN_OVERLAYS = ("enable mirror", "driver board", "driver counter", "leader board", "debug info", "G graph")


def write_configuration(directory: Path, category: str, track_name: str, car_count: int, bridge_path: Path) -> None:
    """Fill `directory`, which serves TORCS as both its configuration directory and its library directory."""
    module_directory = directory / "drivers" / MODULE_NAME
    module_directory.mkdir(parents=True)
    (module_directory / f"{MODULE_NAME}.so").symlink_to(bridge_path)
    (directory / "modules").symlink_to(LIBRARY_DIRECTORY / "modules")
    shutil.copytree(DATA_DIRECTORY / "config", directory / "config")

    robots = {str(index): {"name": f"car {index}", "car name": CAR_NAMES[index]} for index in range(car_count)}
    window = {"x": FRAME_WIDTH, "y": WINDOW_HEIGHT, "window width": FRAME_WIDTH, "window height": WINDOW_HEIGHT}
    parameters_by_path: dict[Path, Parameters] = {
        module_directory / f"{MODULE_NAME}.xml": {"Robots": {"index": robots}},
        directory / RACE_FILE_NAME: _make_race_parameters(category, track_name, car_count),
        directory / "config" / "screen.xml": {"Screen Properties": window},
        directory / "config" / "graph.xml": _make_graphics_parameters(),
        directory / "config" / "sound.xml": {
            "Sound Settings": {"state": "disabled"},
            "Menu Music": {"enable": "disabled"},
        },
    }
    for path, parameters in parameters_by_path.items():
        root = ElementTree.parse(path).getroot() if path.exists() else ElementTree.Element("params", name=path.stem)
        _merge_parameters(root, parameters)
        ElementTree.ElementTree(root).write(path, "UTF-8", xml_declaration=True)


def _make_race_parameters(category: str, track_name: str, car_count: int) -> Parameters:
    return {
        "Tracks": {"1": {"name": track_name, "category": category}},
        "Races": {"1": {"name": "Race"}},
        "Race": {"type": "race", "starting order": "drivers list", "laps": 1, "fuel consumption factor": 0},
        "Drivers": {str(index + 1): {"module": MODULE_NAME, "idx": index} for index in range(car_count)},
    }


def _make_graphics_parameters() -> Parameters:
    hood_camera: Parameters = {
        "current driver": "car 0",
        "camera head list": 0,
        "camera": 4,
        "fovy-0-4": math.degrees(2 * math.atan(WINDOW_HEIGHT / 2 / FOCAL_PX)),
        "map mode": 1,  # none
    }
    return {
        # Smoke and skid marks accumulate per frame, so they would depend on which frames are rendered.
        "Graphic": {"fov factor": VIEW_DISTANCE_FACTOR, "smoke value": 0, "skid value": 0, "wheel rendering": "simple"},
        "Display Mode": {"0": {**hood_camera, **dict.fromkeys(_HIDDEN_OVERLAYS, 0)}},
    }


def _merge_parameters(element: ElementTree.Element, parameters: Parameters) -> None:
    for name, value in parameters.items():
        tag = "section" if isinstance(value, Mapping) else "attstr" if isinstance(value, str) else "attnum"
        child = element.find(f"{tag}[@name='{name}']")
        if child is None:
            child = ElementTree.SubElement(element, tag, name=name)
        if isinstance(value, Mapping):
            _merge_parameters(child, value)
        else:
            child.set("val", str(value))
