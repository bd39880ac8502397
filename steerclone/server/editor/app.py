"""The editor's HTTP interface. It listens only on loopback, and has the dashboard's Host and Origin checks."""

import logging
import mimetypes
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flask
import numpy as np

from steerclone.server import transport
from steerclone.server.browser_security import add_browser_security
from steerclone.server.dashboard import open_in_browser, publish_dashboard
from steerclone.server.editor.session import EditorSession
from steerclone.utils.errors import UserError
from steerclone.utils.text import format_count

logger = logging.getLogger(__name__)

HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 4000
MAX_REASON_CHARS = 200
_SERVER_DIRECTORY = Path(__file__).parents[1]
_STATIC_NAMES = ("dashboard.css", "editor.css", "editor.js", "editor_timeline.js")


def serve_editor(session: EditorSession, port: int, should_stop: Callable[[], bool]) -> None:
    """Serve the editor until `should_stop()`. A `port` of 0 selects a free one; one in use raises UserError."""
    app = create_editor_app(session)
    listener = transport.create_listener(HOST, port)
    url = publish_dashboard(app, listener)
    row_count_text = format_count(len(session.recording.table), "row")
    logger.info(f"Editing {session.recording.name}, {row_count_text}, at {url} (Ctrl-C to stop).")
    write_error = _get_write_error(session)
    if write_error:
        logger.warning(write_error)
    else:
        logger.info(f"Each change is saved immediately in {session.store.path}.")
    session.analysis.start()
    open_in_browser(url)
    try:
        transport.serve_until(listener, None, app, should_stop)
    finally:
        session.analysis.stop()


def create_editor_app(session: EditorSession) -> flask.Flask:
    """Create the editor's WSGI application. Its URLs below /api have the id of this run, which the page knows."""
    app = flask.Flask(__name__, static_folder=None, root_path=str(_SERVER_DIRECTORY))
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    add_browser_security(app)
    run_id = secrets.token_hex(8)  # a page that outlives this run must not edit the next recording on the same port
    app.register_blueprint(_create_api(session), url_prefix=f"/api/{run_id}")

    @app.get("/")
    def render_page() -> str:
        return flask.render_template(
            "editor.html",
            title=session.recording.name,
            run_id=run_id,
            model_name=session.model_name,
            row_noun=session.recording.row_noun,
            max_reason_chars=MAX_REASON_CHARS,
            write_error=_get_write_error(session),
        )

    @app.get("/static/<name>")
    def get_static_file(name: str) -> flask.Response:
        if name not in _STATIC_NAMES:
            flask.abort(404)
        # Python's own table, because a Windows registry may give text/plain, which browsers then block.
        mime_type, _ = mimetypes.MimeTypes().guess_type(name)
        return flask.send_from_directory("static", name, mimetype=mime_type)

    @app.errorhandler(UserError)
    def report_error(error: UserError) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 409

    return app


def _create_api(session: EditorSession) -> flask.Blueprint:
    api = flask.Blueprint("api", __name__)
    row_count = len(session.recording.table)

    @api.get("/recording")
    def get_recording() -> dict[str, Any]:
        return session.describe_recording()

    @api.get("/frames/<int:row>")
    def get_frame(row: int) -> dict[str, Any]:
        if row >= row_count:
            flask.abort(404)
        return session.describe_frame(row)

    @api.get("/analysis/<int:first_row>")
    def get_analysis(first_row: int) -> dict[str, Any]:
        return session.describe_analysis(first_row)

    @api.get("/largest-errors")
    def get_largest_errors() -> list[int]:
        return session.find_largest_errors()

    @api.get("/exclusions")
    def get_exclusions() -> dict[str, Any]:
        return session.describe_exclusions()

    @api.post("/exclusions")
    def add_exclusion() -> dict[str, Any]:
        body = flask.request.get_json()  # requires the JSON content type, which a cross-site form cannot send
        if not isinstance(body, dict):
            flask.abort(400)
        if "finding" in body:
            findings = session.analysis.findings
            finding = findings[_get_index(body, "finding", 0, len(findings))]
            return describe_change(session.exclude_rows(finding.rows, finding.reason))
        first_row = _get_index(body, "first_row", 0, row_count)
        last_row = _get_index(body, "last_row", first_row, row_count)
        reason = body.get("reason", "")
        if not isinstance(reason, str) or len(reason) > MAX_REASON_CHARS:
            flask.abort(400, f"reason must be a string of at most {MAX_REASON_CHARS} characters")
        return describe_change(session.exclude_rows(np.arange(first_row, last_row + 1), reason))

    @api.delete("/exclusions/<exclusion_id>")
    def remove_exclusion(exclusion_id: str) -> dict[str, Any]:
        return describe_change(session.remove_exclusion(exclusion_id))

    @api.put("/exclusions/<exclusion_id>")
    def undo_removal(exclusion_id: str) -> dict[str, Any]:
        return describe_change(session.undo_removal(exclusion_id))

    def describe_change(changed_id: str | None) -> dict[str, Any]:
        return session.describe_exclusions() | {"changed_id": changed_id}

    return api


def _get_index(body: dict[str, Any], key: str, start: int, stop: int) -> int:
    value = body.get(key)
    if type(value) is not int or not start <= value < stop:
        flask.abort(400, f"{key} must be an integer from {start} to {stop - 1}")
    return value


def _get_write_error(session: EditorSession) -> str | None:
    try:
        session.store.require_writable()
    except UserError as error:
        return str(error)
    return None
