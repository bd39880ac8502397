"""The header of `driving_log.csv`: detecting it, and parsing its column names and units."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from steerclone.core.geometry import CAMERAS, MPS_PER_MPH
from steerclone.datasets.table import (
    DELIMITERS,
    IMAGE_CELL,
    format_names,
    get_image_key,
    normalize_heading,
    split_cells,
)
from steerclone.utils.numbers import parse_localized_number

MPH_PER_UNIT = {
    "mph": 1.0,
    "km/h": 1 / (3.6 * MPS_PER_MPH),
    "m/s": 1 / MPS_PER_MPH,
    "ft/s": 0.3048 / MPS_PER_MPH,
    "knots": 1.852 / (3.6 * MPS_PER_MPH),
}
ACCEPTED_NAMES = (
    "center (or image), left, right, steering (or angle), throttle (or gas), brake, speed (or velocity), command"
)

# These patterns match normalized headings, which have lowercase letters only.
_SPEED_UNIT_PATTERNS = {
    "mph": "mph|mih|miles(per)?h(our)?",
    "km/h": "kmh|kmhr|kph|kmph|(km|kilomet(er|re)s?)(per)?h(our)?",
    "m/s": "ms|mps|(m|met(er|re)s?)(per)?s(ec(ond)?)?",
    "ft/s": "fts|ftps|feetpersecond",
    "knots": "knots?|kn|kts?",
}
_SPEED_WORD = "(?:car|vehicle)?(?:speed|velocity|vel)"
_SCALE_SUFFIX = "(?:in)?(?:norm|normali[sz]ed|deg|degs|degrees?|rad|rads|radians?|pct|percent)"
_IMAGE_WORD = "(?:image|img|camera|cam|path|file|name)"
_HEADING_PATTERNS = {
    "center": re.compile(f"{_IMAGE_WORD}*(center|middle|front){_IMAGE_WORD}*|{_IMAGE_WORD}+"),
    "left": re.compile(f"{_IMAGE_WORD}*left{_IMAGE_WORD}*"),
    "right": re.compile(f"{_IMAGE_WORD}*right{_IMAGE_WORD}*"),
    "steering": re.compile(f"(normali[sz]ed)?(steer(ing)?(angle|value|input)?|angle)({_SCALE_SUFFIX})?"),
    "throttle": re.compile(f"(throttle|gas)(value|input)?({_SCALE_SUFFIX})?"),
    "brake": re.compile(f"(brakes?|break|reverse)(value|input)?({_SCALE_SUFFIX})?"),
    "speed": re.compile(f"{_SPEED_WORD}((in)?({'|'.join(_SPEED_UNIT_PATTERNS.values())}))?|mph|kmh|kph|mps"),
    "command": re.compile("commands?"),
}
#: Text in parentheses or brackets, such as a unit or a range
_ANNOTATION = re.compile(r"\([^()]*\)|\[[^\[\]]*\]")
_SCALE_REMEDIES = (
    (re.compile(r"°|deg(s|rees?)?(?![a-z])"), "in degrees; divide it by 25"),
    (re.compile(r"rad(s|ians?)?(?![a-z])"), "in radians; divide it by 0.4363"),
    (re.compile(r"%|pct|percent"), "a percentage; divide it by 100"),
    (re.compile(r"invert|negated|left.?positive|positive.?(is.)?left"), "inverted; negate it"),
)
#: What pandas, R and spreadsheets call the columns of a table that has no header
_PLACEHOLDER_HEADING = re.compile(r"[a-z]|(column|col|field|var|unnamed|[a-z])?[\W_]*\d+", re.IGNORECASE)
_MIN_UNKNOWN_HEADER_CELLS = 5  # an image and four numbers; a narrower table is never read by position
_MAX_COUNTED_COLUMNS = 6  # further unrecognized columns do not count against a header


class HeaderError(ValueError):
    """A header that does not identify the center image and steering columns unambiguously."""


@dataclass(frozen=True)
class Header:
    headings: list[str]  #: as written
    names: list[str | None]  #: each column's standard name, or None if it is not recognized
    speed_unit: str | None  #: a key of MPH_PER_UNIT, if the header states one

    def list_unknown_headings(self) -> list[str]:
        return [heading for heading, name in zip(self.headings, self.names, strict=True) if heading and not name]


def split_known_headings(line: str) -> list[str] | None:
    """Return the cells of `line` if enough of them are recognized that it cannot be a title."""
    for delimiter in DELIMITERS:
        headings = split_headings(line, delimiter)
        if _is_mostly_known(headings):
            return headings
    return None


def split_headings(line: str, delimiter: str) -> list[str]:
    """Return the cells of a header line, without trailing blanks."""
    # An unquoted annotation such as "(-1, 1)" is not two columns.
    line = _ANNOTATION.sub(lambda annotation: annotation[0].replace(delimiter, "_"), line)
    if delimiter == " ":
        line = re.sub(r"\s+(?=[(\[])", "", line)
    headings = [cell.strip() for cell in split_cells(line, delimiter)]
    while headings and not headings[-1]:
        headings.pop()
    return headings


def is_header_row(headings: Sequence[str], next_row: Sequence[str]) -> bool:
    """Return whether `headings`, directly above `next_row`, are column names rather than a title or column numbers."""
    words = [heading for heading in headings if heading]
    has_number = any(parse_localized_number(word) is not None for word in words)
    if has_number or all(map(_PLACEHOLDER_HEADING.fullmatch, words)):
        return False
    required_count = sum(map(bool, next_row))
    if has_known_heading(words):
        required_count -= 1
    return len(words) >= min(max(2, required_count), _MIN_UNKNOWN_HEADER_CELLS)


def has_known_heading(headings: Sequence[str]) -> bool:
    return any(map(match_heading, headings))


def append_units(headings: Sequence[str], units: Sequence[str]) -> list[str]:
    """Merge the row of units that some loggers write below the header into its headings, as annotations."""
    merged_headings = list(headings)
    for index, unit in enumerate(units[: len(headings)]):
        if unit:
            merged_headings[index] += f" ({unit.strip('()[]')})"
    return merged_headings


def parse_header(headings: list[str], first_row: Sequence[str]) -> Header:
    """Identify the columns by their `headings`, and any unrecognized image columns by the cells of `first_row`.

    Raises:
        HeaderError: There is not exactly one center and one steering column, or a control is not in the
            simulator's scale.
    """
    names = [match_heading(heading) for heading in headings]
    if _is_mostly_known(headings):  # otherwise too little of the header is understood to trust its steering column
        _infer_center_column(names, first_row)
        _infer_camera_columns(names, first_row)
    for name in _HEADING_PATTERNS:
        _resolve_duplicates(name, names, headings)
    missing_names = [name for name in ("center", "steering") if name not in names]
    if missing_names:
        raise HeaderError(describe_missing_columns(missing_names, headings))
    heading_by_name = dict(zip(names, headings, strict=True))
    for name in ("steering", "throttle", "brake"):
        _check_scale(name, heading_by_name.get(name, ""))
    return Header(headings, names, parse_speed_unit(heading_by_name.get("speed", "")))


def describe_missing_columns(missing_names: Sequence[str], headings: Sequence[str]) -> str:
    return (
        f"the header has no {' or '.join(missing_names)} column. Found: {format_names(headings)}. "
        f"Accepted: {ACCEPTED_NAMES}. Rename the columns."
    )


def match_heading(heading: str) -> str | None:
    """Return the standard name of the column that has `heading`, or None if it is not recognized."""
    word = normalize_heading(_ANNOTATION.sub("", heading))
    return next((name for name, pattern in _HEADING_PATTERNS.items() if pattern.fullmatch(word)), None)


def _is_mostly_known(headings: Sequence[str]) -> bool:
    names = [match_heading(heading) for heading in headings]
    known_count = sum(map(bool, names))
    return "steering" in names and known_count >= 2 and 2 * known_count > min(len(names), _MAX_COUNTED_COLUMNS)


def _infer_center_column(names: list[str | None], row: Sequence[str]) -> None:
    """If `names` has no center column and `row` has exactly one image, set that image's column to `center`."""
    image_indices = [index for index, cell in enumerate(row) if IMAGE_CELL.search(cell)]
    if "center" in names or len(image_indices) != 1:
        return
    # An unquoted comma in the path shifts the image's name to the right of its heading.
    for index in reversed(range(min(image_indices[0] + 1, len(names)))):
        if names[index] in CAMERAS:
            return
        if names[index] is None:
            names[index] = "center"
            return


def _infer_camera_columns(names: list[str | None], row: Sequence[str]) -> None:
    """Fill in the unrecognized columns of `names` whose cell in `row` has the simulator's file name for a camera."""
    for index, cell in enumerate(row[: len(names)]):
        camera = get_image_key(cell).partition("_")[0]
        if not names[index] and camera in CAMERAS and camera not in names and "." in cell:
            names[index] = camera


def _resolve_duplicates(name: str, names: list[str | None], headings: Sequence[str]) -> None:
    """Leave one column in `names` as `name`, preferring the standard spelling to a synonym."""
    indices = [index for index, other_name in enumerate(names) if other_name == name]
    exact_indices = [index for index in indices if normalize_heading(headings[index]) == name]
    candidates = exact_indices or indices
    if len(exact_indices) > 1 or (name == "steering" and len(candidates) > 1):
        duplicates = format_names([headings[index] for index in candidates])
        raise HeaderError(f"the header has {len(candidates)} {name} columns: {duplicates}. Rename all but one.")
    for index in indices:
        if index != candidates[0]:
            names[index] = None


def _check_scale(name: str, heading: str) -> None:
    """Another scale is rejected rather than converted: normalized steering is often labeled as degrees or radians."""
    for pattern, remedy in _SCALE_REMEDIES:
        if pattern.search(heading.lower()) and "normali" not in heading.lower():
            raise HeaderError(
                f"the column {format_names([heading])} is {remedy} unless it is already in the simulator's scale "
                f"(1 is full {'right lock' if name == 'steering' else name}), and rename it {name!r}."
            )


def parse_speed_unit(heading: str) -> str | None:
    """Return the key of MPH_PER_UNIT that `heading` or one of its annotations states, if any."""
    candidates = [_ANNOTATION.sub("", heading)]
    for annotation in _ANNOTATION.findall(heading):
        candidates += [annotation, *re.split("[,;_ ]", annotation)]
    for word in map(normalize_heading, candidates):
        for unit, pattern in _SPEED_UNIT_PATTERNS.items():
            if re.fullmatch(f"({_SPEED_WORD})?(in)?({pattern})", word):
                return unit
    return None
