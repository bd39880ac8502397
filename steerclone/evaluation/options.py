"""The options of an evaluation, with the defaults and validation that evaluate.py and the Python API share."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from steerclone.core.control import MAX_REPLAY_SPEED_MPH, MAX_TORCS_SPEED_MPH
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import validate_number
from steerclone.worlds.scenario import ALL_WEATHER_NAMES, TRAFFIC_LEVELS, get_top_speed_mph

#: The keys of `suites.SUITES`, repeated so that validation and `--help` do not load the simulator
SUITE_NAMES = (
    *("circuits", "following", "race", "recovery", "junctions", "lane-change"),
    *("traffic", "dense", "robustness", "torcs"),
)
#: The type, minimum and maximum of each numeric option
OPTION_RANGES: dict[str, tuple[type, float, float]] = {
    "seed": (int, 0, 2**32 - 1),
    "speed_mph": (float, 1, MAX_REPLAY_SPEED_MPH),
    "laps": (float, 0.01, 1000),
    "routes": (int, 1, 1000),
    "delay_ms": (float, 0, 2000),
    "horizon_rows": (float, -20, 20),
    "timeout_s": (float, 1, 1e6),
}
#: The options that describe driving, which an open-loop evaluation does not do
DRIVING_OPTIONS = (
    *("suite", "track", "replay", "seed", "speed_mph", "laps", "routes"),
    *("reverse", "weather", "traffic", "delay_ms", "horizon_rows"),
)
_OPTION_CHOICES = {"suite": SUITE_NAMES, "weather": ALL_WEATHER_NAMES, "traffic": TRAFFIC_LEVELS}


class OptionConflictError(UserError):
    """Options that cannot be combined. Its template has a `{field}` for each, so that a command can name its flags."""

    def __init__(self, template: str) -> None:
        self._template = template
        super().__init__(self.format_message({field.name: field.name for field in fields(EvalOptions)}))

    def format_message(self, option_names: Mapping[str, str]) -> str:
        return self._template.format_map(option_names)


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    """Where and how to evaluate. `evaluate_policy` documents the fields."""

    suite: str | None = None
    track: str | None = None
    replay: Path | None = None
    open_loop: Path | None = None  #: a recording whose steering is predicted, in place of driving
    camera: Path | None = None  #: a TOML file that overrides the calibration of `replay` or `open_loop`
    seed: int = 0
    speed_mph: float | None = None
    laps: float | None = None
    routes: int | None = None
    reverse: bool = False
    weather: str | None = None
    traffic: str | None = None
    delay_ms: float = 0
    horizon_rows: float = 0
    preprocessing: str | None = None
    timeout_s: float | None = None
    ray_address: str | None = None
    with_diagnostics: bool = False

    def __post_init__(self) -> None:
        self._validate_values()
        self._validate_combination()

    @property
    def uses_suite_tracks(self) -> bool:
        return bool(self.suite) and not self.replay and not self.track

    def list_driving_options(self) -> list[str]:
        """Return the names of the DRIVING_OPTIONS that are set."""
        return [name for name in DRIVING_OPTIONS if getattr(self, name)]

    def _validate_values(self) -> None:
        if self.speed_mph is not None and not self.replay:
            top_speed_mph = MAX_TORCS_SPEED_MPH if self.suite == "torcs" else get_top_speed_mph(self.track)
            validate_number("speed_mph", self.speed_mph, float, 1, top_speed_mph)
        for name, number_range in OPTION_RANGES.items():
            if getattr(self, name) is not None:
                validate_number(name, getattr(self, name), *number_range)
        for name, choices in _OPTION_CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                raise UserError(f"{name}={value!r} is not one of {', '.join(choices)}.")

    def _validate_combination(self) -> None:
        if self.open_loop and (names := self.list_driving_options()):
            raise OptionConflictError(f"{{open_loop}} does not drive, so {{{names[0]}}} does not apply")
        if self.camera and not (self.replay or self.open_loop):
            raise OptionConflictError("{camera} describes a recording, so it needs {replay} or {open_loop}")
        if self.replay and self.track:
            raise OptionConflictError("{replay} and {track} cannot be combined")
        if self.suite not in (None, "robustness") and (self.replay or self.track):
            raise OptionConflictError("only the robustness suite can be combined with {replay} or {track}")
        if self.suite == "robustness" and (self.delay_ms or self.horizon_rows):
            raise OptionConflictError("the robustness suite sets its own {delay_ms} and {horizon_rows}")
        if (self.replay or self.uses_suite_tracks) and (self.reverse or self.weather or self.traffic):
            raise OptionConflictError("{reverse}, {weather} and {traffic} apply only to {track}")
        if self.laps and self.uses_suite_tracks and self.suite != "torcs":
            raise OptionConflictError("a suite sets its own distances, so {laps} does not apply")
        if self.routes and not self.uses_suite_tracks:
            raise OptionConflictError("{routes} applies only to a suite's own tracks")
