"""Locates the models that are shipped in the wheel."""

from pathlib import Path

GENERALIST_ALIAS = "pretrained"
ENCODER_ALIAS = "perception"  #: only for `--weights`, because that model does not drive
_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def resolve_model_alias(path: Path | str) -> Path:
    """Return the path of the shipped generalist if `path` is its alias and does not exist, and otherwise `path`."""
    path = Path(path)
    return _find_shipped_file("simulator.h5") if path == Path(GENERALIST_ALIAS) and not path.exists() else path


def resolve_weights_alias(source: str) -> Path:
    """Like `resolve_model_alias`, but `source` may also be the alias of the shipped encoder."""
    is_encoder = source == ENCODER_ALIAS and not Path(source).is_file()
    return _find_shipped_file("perception.h5") if is_encoder else resolve_model_alias(source)


def _find_shipped_file(name: str) -> Path:
    installed_path = _PACKAGE_DIRECTORY / "saved_models" / name  # in a clone, it is beside the package
    return installed_path if installed_path.exists() else _PACKAGE_DIRECTORY.parent / "saved_models" / name
