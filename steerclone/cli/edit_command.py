"""`preprocess.py DATA --edit`: the options of the editor, and its server's lifetime."""

import argparse
from pathlib import Path

from steerclone.cli.options import add_plugin_option, make_range_parser
from steerclone.model_io.preprocessing import RECIPE_HELP


def add_editor_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("editing")
    group.add_argument(
        "--edit", action="store_true", help="Open the recording in a browser, to mark ranges that training excludes."
    )
    group.add_argument(
        "--model",
        type=Path,
        help="Show the steering of this model file or FILE.py:NAME in the editor (default: only the logged steering).",
    )
    group.add_argument(
        "--recipe",
        metavar="STEPS",
        help=f"Apply this preprocessing, for a model that does not contain its own: {RECIPE_HELP}",
    )
    add_plugin_option(parser)
    group.add_argument(
        "--port",
        type=make_range_parser(int, 0, 65535),
        metavar="N",
        help="Serve the editor on this port of 127.0.0.1 (default: any free port).",
    )


def validate_editor_options(parser: argparse.ArgumentParser, args: argparse.Namespace) -> None:
    """Exit with a usage error if an option of the editor would have no effect."""
    for name in ("model", "port"):
        if getattr(args, name) is not None and not args.edit:
            parser.error(f"--{name} needs --edit")
    if args.recipe and not args.model:
        parser.error("--recipe needs --model")


def edit_recording(args: argparse.Namespace) -> None:
    """Serve the editor until Ctrl-C. `args` is the result of `parse_preprocess_arguments`."""
    from steerclone.cli.console import handle_stop_signals
    from steerclone.server.editor.app import serve_editor
    from steerclone.server.editor.session import EditorSession

    session = EditorSession.from_log(args.log_path, args.camera, args.model, args.recipe)
    with handle_stop_signals() as stop_event:
        serve_editor(session, args.port or 0, stop_event.is_set)
