"""Names of tracks, weathers and traffic levels. A name always gives the same road, scenery and colors.

This module does not import the simulator, so that `--help` stays fast.
"""

import re
import zlib
from dataclasses import dataclass

from steerclone.core.control import MAX_SPEED_MPH, MAX_TORCS_SPEED_MPH
from steerclone.utils.errors import UserError
from steerclone.worlds import torcs_tracks

WEATHER_NAMES = ("noon", "morning", "sunset", "night", "overcast", "fog", "rain")
#: Reserved for the town suites: no demonstration uses them.
UNSEEN_WEATHER_NAMES = ("sun-shower", "dawn-mist", "sunset-drizzle", "wet-night", "dusk", "smog", "storm")
ALL_WEATHER_NAMES = WEATHER_NAMES + UNSEEN_WEATHER_NAMES
TRACK_TYPES = ("gentle", "hard", "town", "highway", "race")
TRAFFIC_LEVELS = ("none", "light", "dense")
DEFAULT_TRACK = "lake"
DEFAULT_WEATHER = "noon"
TRACK_HELP = (
    "lake, mountain, or gentle-N, hard-N, race-N, town-N or highway-N, whose unseen- variants are never trained on; "
    "or torcs:NAME for a track of TORCS, such as torcs:g-track-1"
)
TORCS_TYPE = "torcs"

#: "circuits", "varied" and the keys of `demonstration_episodes.DEMONSTRATIONS`
DEMONSTRATION_NAMES = (
    "circuits",
    "varied",
    "junctions",
    "junctions-clean",
    "highway",
    "traffic",
    "crossings",
    "pull-away",
    "obstacles",
    "town",
    "town-truth",
    "urban",
    "urban-small",
    "urban-quarter",
)
DEMONSTRATION_PREFIX = "built-in-"  #: starts the directory name of a set of built-in demonstrations

_NAMED_TRACKS = {"lake": ("gentle", 0), "mountain": ("hard", 1)}  # track type and landscape index
_TRACK_PATTERN = re.compile(f"(?P<prefix>unseen-)?(?P<type>{'|'.join(TRACK_TYPES)})(?:-(?P<number>[0-9]{{1,18}}))?")


def get_top_speed_mph(track_name: str | None) -> float:
    """Return the highest target speed on a track. None is Unity."""
    return MAX_TORCS_SPEED_MPH if track_name and track_name.startswith(torcs_tracks.PREFIX) else MAX_SPEED_MPH


@dataclass(frozen=True)
class Track:
    """The identity of a procedurally generated map, or of a track of TORCS."""

    name: str
    type: str  #: one of `TRACK_TYPES`, or `TORCS_TYPE`
    number: int
    is_unseen: bool  #: an unseen track shares no layout, landscape or texture with the training tracks
    landscape: int | None = None  #: None samples one

    @classmethod
    def from_name(cls, name: str, seed: int = 0) -> Track:
        """Parse a name such as "lake" or "unseen-town-3". A type with no number, such as "town", takes `seed`.

        Raises:
            UserError: If `name` is not a track name.
        """
        if name.startswith(torcs_tracks.PREFIX):  # `Scenario.from_names` checks that it is installed
            is_unseen = name.removeprefix(torcs_tracks.PREFIX) not in torcs_tracks.DEVELOPMENT_TRACKS
            return cls(name, TORCS_TYPE, seed, is_unseen)
        if name in _NAMED_TRACKS:
            track_type, landscape = _NAMED_TRACKS[name]
            return cls(name, track_type, number=0, is_unseen=True, landscape=landscape)
        match = _TRACK_PATTERN.fullmatch(name)
        if match is None:
            raise UserError(f"there is no track {name!r}. Choose {TRACK_HELP}.")
        prefix = match["prefix"] or ""
        number = int(match["number"] or seed)
        return cls(f"{prefix}{match['type']}-{number}", match["type"], number, is_unseen=bool(prefix))

    @property
    def is_torcs(self) -> bool:
        return self.type == TORCS_TYPE

    @property
    def torcs_name(self) -> str:
        return self.name.removeprefix(torcs_tracks.PREFIX)

    @property
    def entropy(self) -> list[int]:
        """The seed sequence of the track's generators. It differs between training, unseen and named tracks."""
        if self.is_torcs:  # only the opponents are random
            return [zlib.crc32(self.name.encode()), self.number]
        family = 2 if self.name in _NAMED_TRACKS else int(self.is_unseen)
        return [family, TRACK_TYPES.index(self.type), self.number]


@dataclass(frozen=True)
class Scenario:
    """A track with a direction, a weather and a traffic level. In a town, `reverse` selects a different route."""

    track: Track
    reverse: bool = False
    weather: str = DEFAULT_WEATHER
    traffic: str = "none"

    def __post_init__(self) -> None:
        if self.weather not in ALL_WEATHER_NAMES:
            raise UserError(f"there is no weather {self.weather!r}. Choose {', '.join(ALL_WEATHER_NAMES)}.")
        if self.traffic not in TRAFFIC_LEVELS:
            raise UserError(f"there is no traffic {self.traffic!r}. Choose {', '.join(TRAFFIC_LEVELS)}.")
        if self.track.is_torcs and self.weather != DEFAULT_WEATHER:
            raise UserError(f"weather={self.weather!r} does not apply to {self.track.name}: TORCS has no weather.")

    @classmethod
    def from_names(
        cls,
        track: str = DEFAULT_TRACK,
        *,
        weather: str | None = None,
        traffic: str | None = None,
        reverse: bool = False,
        seed: int = 0,
    ) -> Scenario:
        """Return the scenario that the commands and the Python API build from these options.

        Args:
            track: A name that `Track.from_name` accepts.
            weather: One of `ALL_WEATHER_NAMES`. None is `DEFAULT_WEATHER`.
            traffic: One of `TRAFFIC_LEVELS`. None is "light" in a town and "none" elsewhere.
            reverse: Whether to drive in the opposite direction.
            seed: The track number, if `track` has none. In TORCS, it seeds the opponents.

        Raises:
            UserError: If a name is unknown, `seed` is negative, or the track needs TORCS and it is not installed.
        """
        if seed < 0:
            raise UserError(f"seed={seed} must not be negative.")
        parsed_track = Track.from_name(track, seed)
        if parsed_track.is_torcs:
            from steerclone.worlds.torcs_installation import find_track_category

            find_track_category(parsed_track.torcs_name)
        if traffic is None:
            traffic = "light" if parsed_track.type == "town" else "none"
        return cls(parsed_track, reverse=reverse, weather=weather or DEFAULT_WEATHER, traffic=traffic)

    def __str__(self) -> str:
        # The image names of a recording derive from this string.
        direction = " reversed" if self.reverse else ""
        traffic = "" if self.traffic == "none" else f", {self.traffic} traffic"
        weather = "" if self.track.is_torcs else f", {self.weather}"
        return f"{self.track.name}{direction}{weather}{traffic}"
