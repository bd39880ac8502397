"""`TrainConfig` as TOML: one key for each field, and optionally `data`, `preset` and `format`."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from steerclone.datasets.toml_files import read_toml
from steerclone.training.config import PATH_FIELDS, TrainConfig
from steerclone.utils.errors import UserError
from steerclone.utils.files import write_text

FORMAT = 1
FILE_NAME = "config.toml"
_COMMAND_LINE_KEYS = {"out", "name", "plugin", "ray", "resume"}


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the settings in the file. Hyphens in keys are read as underscores, and paths are relative to the file."""
    table = read_toml(path, FORMAT)
    settings = {key.replace("-", "_"): value for key, value in table.items()}
    for key in settings.keys() & _COMMAND_LINE_KEYS:
        raise UserError(f"{path} has the key {key!r}, which is not a training setting. Pass it as --{key}.")
    for key in PATH_FIELDS:
        if isinstance(settings.get(key), str):
            settings[key] = path.parent / Path(settings[key]).expanduser()
    if isinstance(settings.get("weights"), str):  # a file, or else an alias or a model hub name
        weights_path = path.parent / Path(settings["weights"]).expanduser()
        if weights_path.is_file():
            settings["weights"] = str(weights_path)
    if "data" in settings:
        names = settings["data"] if isinstance(settings["data"], list) else [settings["data"]]
        if not all(isinstance(name, str) for name in names):
            raise UserError(f"data={settings['data']!r:.60} in {path} is not a list of paths.")
        settings["data"] = [path.parent / Path(name).expanduser() for name in names]
    return settings


def write_config_file(path: Path, config: TrainConfig, data: Sequence[Path] = ()) -> None:
    """Write every field that is not None, since TOML has no null."""
    lines = [f"format = {FORMAT}"]
    if data:
        lines.append(f"data = {json.dumps([str(item.absolute()) for item in data], ensure_ascii=False)}")
    for field in fields(config):
        value = getattr(config, field.name)
        if isinstance(value, Path):
            value = str(value.absolute())
        if value is not None:
            lines.append(f"{field.name} = {json.dumps(value, ensure_ascii=False)}")  # these values are valid TOML too
    write_text(path, "\n".join(lines) + "\n")
