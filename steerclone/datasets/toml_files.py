"""Reads the versioned TOML files that users write."""

import tomllib
from pathlib import Path
from typing import Any

from steerclone.datasets.archives import get_display_path
from steerclone.datasets.table import detect_encoding
from steerclone.utils.errors import UserError
from steerclone.utils.numbers import validate_number

MAX_FILE_BYTES = 1_000_000


def read_toml(path: Path, max_format: int) -> dict[str, Any]:
    """Return the table in `path`, without its key `format`, which defaults to `max_format`.

    Raises:
        UserError: The file is missing, is not TOML, or has a newer format. The message starts with its path.
    """
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise UserError(f"it is larger than {MAX_FILE_BYTES:,} bytes.")
        table = tomllib.loads(path.read_text(encoding=detect_encoding(path)))
        version = validate_number("format", table.pop("format", max_format), int, 1, 1000)
        if version > max_format:
            raise UserError(f"it has format {version}, which needs a newer steerclone.")
        return table
    except UserError as error:
        cause = str(error)
    except UnicodeError:
        cause = "it is not UTF-8 text. Save it as UTF-8."
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        cause = (
            f"it is not valid TOML ({error}). A number needs a decimal point, text straight quotes, and a path "
            'forward slashes ("a/b.csv") or single quotes.'
        )
    except OSError as error:
        notepad_path = path.with_name(f"{path.name}.txt")
        hint = f" There is {notepad_path.name}: rename it, or name that file." if notepad_path.is_file() else ""
        cause = f"it cannot be read ({error.strerror}).{hint}"
    raise UserError(f"{get_display_path(path)}: {cause}")
