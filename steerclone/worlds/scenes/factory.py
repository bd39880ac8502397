"""Builds the scene for a scenario."""

from steerclone.utils.errors import UserError
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.scenes.base import Scene
from steerclone.worlds.scenes.circuit import Circuit
from steerclone.worlds.scenes.town import Town


def build_scene(scenario: Scenario) -> Scene:
    if scenario.track.is_torcs:
        raise UserError(f"{scenario.track.name} is not a track of the built-in simulator. For TORCS, use make_env.")
    return Town(scenario) if scenario.track.type == "town" else Circuit(scenario)
