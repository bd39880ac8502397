"""Records the expert on one named track, for `simulate.py record` and the Python API."""

import threading
from pathlib import Path
from typing import NamedTuple

from steerclone.core.control import DEFAULT_SPEED_MPH, MAX_TORCS_SPEED_MPH
from steerclone.core.rollout import Episode
from steerclone.utils import files
from steerclone.utils.numbers import validate_number
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.factory import create_simulator
from steerclone.worlds.recorder import record_episode
from steerclone.worlds.scenario import DEFAULT_TRACK, DEFAULT_WEATHER, Scenario
from steerclone.worlds.validation import validate_non_negative, validate_positive


class RecordingJob(NamedTuple):
    """A picklable description of one recording of the expert. `record_demonstrations` describes the fields."""

    scenario: Scenario
    directory: Path
    laps: float
    speed_mph: float
    noise: float
    wander_m: float
    seed: int
    with_ground_truth: bool

    def run(self, stop_event: threading.Event, *, quiet: bool = False) -> tuple[Episode, int]:
        """Record the episode, and return it with the number of rows written."""
        with create_simulator(self.scenario, self.laps, cruise_speed_mph=self.speed_mph) as env:
            expert = ExpertPolicy(env, self.speed_mph, wander_m=self.wander_m, seed=self.seed)
            return record_episode(
                env,
                expert,
                self.noise,
                self.seed,
                self.directory,
                stop_event,
                with_ground_truth=self.with_ground_truth,
                quiet=quiet,
            )

    def run_atomically(self) -> tuple[Episode, int]:
        """Like `run`, but the directory appears only on success, so that a job whose worker is lost can be retried."""
        with files.create_directory_atomically(self.directory) as partial_directory:
            return self._replace(directory=partial_directory).run(threading.Event(), quiet=True)


def record_demonstrations(
    directory: str | Path,
    track: str = DEFAULT_TRACK,
    *,
    laps: float = 1.0,
    weather: str = DEFAULT_WEATHER,
    traffic: str | None = None,
    reverse: bool = False,
    seed: int = 0,
    speed_mph: float = DEFAULT_SPEED_MPH,
    noise: float = 0.0,
    wander_m: float = 0.0,
    with_ground_truth: bool = False,
) -> Path:
    """Record the expert as `simulate.py record` does, and return the recording's directory.

    Args:
        directory: A new or empty directory, for driving_log.csv, its sidecars and IMG.
        track: "lake", "mountain", or "gentle-N", "hard-N", "race-N", "town-N" or "highway-N" with an optional
            "unseen-" prefix, or "torcs:NAME".
        laps: The length of the recording, which may be fractional.
        weather: One of `scenario.ALL_WEATHER_NAMES`.
        traffic: "none", "light" or "dense". None is "light" in a town and "none" elsewhere.
        reverse: Whether to drive in the opposite direction.
        seed: Seeds the noise and the drift, and is the track number N if `track` has none.
        speed_mph: The expert's cruise speed.
        noise: The maximum amplitude of steering pulses that are applied but not recorded. Full lock is 1.
        wander_m: The amplitude of the expert's drift about the lane center.
        with_ground_truth: Whether to save the center camera's segmentation, depth and optical flow.

    Raises:
        UserError: If `directory` is not empty, a name is unknown or a number is out of range.
    """
    validate_positive(laps=laps, speed_mph=speed_mph)
    validate_non_negative(noise=noise, wander_m=wander_m)
    validate_number("speed_mph", speed_mph, float, 0, MAX_TORCS_SPEED_MPH)
    job = RecordingJob(
        scenario=Scenario.from_names(track, weather=weather, traffic=traffic, reverse=reverse, seed=seed),
        directory=Path(directory),
        laps=laps,
        # Converted as the command converts them, because image names depend on how these are formatted.
        speed_mph=float(speed_mph),
        noise=float(noise),
        wander_m=float(wander_m),
        seed=seed,
        with_ground_truth=with_ground_truth,
    )
    job.run(threading.Event())
    return job.directory
