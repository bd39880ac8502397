"""Creates the simulator of a scenario: the built-in one, or TORCS. Each is imported only if it is selected."""

from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.worlds.scenario import DEFAULT_TRACK, DEFAULT_WEATHER, Scenario
from steerclone.worlds.simulator import Simulator
from steerclone.worlds.validation import validate_non_negative, validate_positive


def create_simulator(
    scenario: Scenario, laps: float, delay_s: float = 0.0, cruise_speed_mph: float = DEFAULT_SPEED_MPH
) -> Simulator:
    """Create the simulator. TORCS's opponents are slower than `cruise_speed_mph`."""
    if scenario.track.is_torcs:
        from steerclone.worlds.torcs.environment import TorcsEnv

        return TorcsEnv(scenario, laps, delay_s=delay_s, cruise_speed_mph=cruise_speed_mph)
    from steerclone.worlds.environment import SimulatorEnv
    from steerclone.worlds.scenes.factory import build_scene

    return SimulatorEnv(build_scene(scenario), laps, delay_s=delay_s)


def make_env(
    track: str = DEFAULT_TRACK,
    *,
    weather: str = DEFAULT_WEATHER,
    traffic: str | None = None,
    reverse: bool = False,
    seed: int = 0,
    laps: float = 1.0,
    delay_s: float = 0.0,
    cruise_speed_mph: float = DEFAULT_SPEED_MPH,
) -> Simulator:
    """Create an environment of the built-in simulator or of TORCS, with the same defaults as the commands.

    Args:
        track: "lake", "mountain", or "gentle-N", "hard-N", "race-N", "town-N" or "highway-N" with an optional
            "unseen-" prefix, or "torcs:NAME". TORCS ends with the environment's `with` block, or on its `close`.
        weather: One of `scenario.ALL_WEATHER_NAMES`.
        traffic: "none", "light" or "dense". None is "light" in a town and "none" elsewhere.
        reverse: Whether to drive in the opposite direction.
        seed: The track number N, if `track` has none.
        laps: The length of an episode, which may be fractional.
        delay_s: The latency between an action and its effect.
        cruise_speed_mph: In TORCS, the speed at which your policy drives. Its opponents are slower than this.

    Raises:
        UserError: If a name is unknown, a number is out of range, or TORCS is needed and is not installed.
    """
    validate_positive(laps=laps, cruise_speed_mph=cruise_speed_mph)
    validate_non_negative(delay_s=delay_s)
    scenario = Scenario.from_names(track, weather=weather, traffic=traffic, reverse=reverse, seed=seed)
    return create_simulator(scenario, laps, delay_s, cruise_speed_mph)
