"""Digests of source code, which key the cached demonstrations and DAgger runs so that an edit invalidates them."""

import ast
import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).parents[1]


def compute_fingerprint(paths: Iterable[Path]) -> str:
    """Return 12 hexadecimal digits that depend on the contents of `paths`, but not on their line endings."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()[:12]


def compute_package_fingerprint(other_paths: Iterable[Path]) -> str:
    """Return the fingerprint of `other_paths` and of every source file of this package."""
    sources = sorted([*PACKAGE_DIRECTORY.rglob("*.py"), *PACKAGE_DIRECTORY.rglob("*.c")])
    return compute_fingerprint([*other_paths, *sources])


def find_dependencies(module_path: Path) -> list[Path]:
    """Return `module_path` and every module of this package that it imports, directly or indirectly."""
    dependencies = {module_path}
    pending = [module_path]
    while pending:
        imported = set(_find_imported_modules(pending.pop())) - dependencies
        dependencies |= imported
        pending.extend(imported)
    return sorted(dependencies)


def _find_imported_modules(module_path: Path) -> Iterator[Path]:
    for node in ast.walk(ast.parse(module_path.read_bytes())):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module:
            names = [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
        else:
            continue
        for package, *parts in (name.split(".") for name in names):
            path = PACKAGE_DIRECTORY.joinpath(*parts).with_suffix(".py")
            if package == PACKAGE_DIRECTORY.name and parts and path.is_file():
                yield path
