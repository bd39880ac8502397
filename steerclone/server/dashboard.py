"""The web page on which an operator watches an episode, intervenes, or drives for a recording."""

import base64
import contextlib
import functools
import math
import secrets
import socket
import sys
import time
import webbrowser
from collections.abc import Callable
from typing import Any

import flask
import numpy as np

from steerclone.core.control import MAX_SPEED_MPH
from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry
from steerclone.core.geometry import MPS_PER_MPH
from steerclone.core.images import decode_image, encode_jpeg
from steerclone.core.types import NavigationInput, parse_command
from steerclone.policies.base import DrivingPolicy
from steerclone.policies.human import OperatorInput
from steerclone.policies.neural import NeuralPolicy
from steerclone.server import access_token, transport
from steerclone.server.browser_security import add_browser_security
from steerclone.server.status import ServerStatus

MAX_RENDER_CPU_FRACTION = 0.04  # of one core, for saliency and again for perception, so that replies are not delayed
MAX_REQUEST_BYTES = 1000
SALIENCY_MASK_SIZE = (160, 80)  # (width, height), as dashboard.js expects it
_CONTROL_RANGES = {"steering": (-1, 1), "throttle": (-1, 1), "indicator": (-1, 1)}
# Flask would query the operating system, and a Windows registry may return text/plain, which browsers then block.
_STATIC_MIME_TYPES = {"dashboard.js": "text/javascript", "dashboard.css": "text/css"}

type _RenderFunction = Callable[[Any], bytes]


def create_dashboard_app(
    status: ServerStatus,
    operator: OperatorInput,
    policy: DrivingPolicy | None,
    *,
    can_finish: bool,
    geometry: EnvGeometry = UNITY_GEOMETRY,
) -> flask.Flask:
    """Create the dashboard's WSGI application.

    Args:
        policy: The policy in control, or None for teleoperation.
        can_finish: Show a button that ends the episode.
        geometry: Of the environment. The throttle and the target speed apply only to Unity's car.
    """
    app = flask.Flask(__name__, static_folder=None)
    app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
    add_browser_security(app)

    run_id = secrets.token_hex(8)  # a page that outlives this run must not control the next one on the same port
    max_target_mph = math.ceil(max(MAX_SPEED_MPH, operator.target_mph))  # TORCS may be started at a higher speed
    saliency_renderer = None
    perception_renderer = None
    if isinstance(policy, NeuralPolicy):
        saliency_renderer = _ThrottledRenderer(functools.partial(_create_saliency_renderer, policy))
        if "views" in policy.checkpoint.attachments:
            perception_renderer = _ThrottledRenderer(functools.partial(_create_perception_renderer, policy))

    @app.get("/")
    def render_page() -> str:
        accepts_commands = policy.accepts_commands if policy else operator.is_replanning_route
        accepts_turn_signals = policy.accepts_turn_signals if policy else operator.is_replanning_route
        if operator.is_replanning_route:
            accepts_commands &= status.has_junctions
            accepts_turn_signals &= not status.has_junctions
        return flask.render_template(
            "dashboard.html",
            title=status.model_name,
            run_id=run_id,
            target_mph=operator.target_mph,
            max_target_mph=max_target_mph,
            is_teleoperation=policy is None,
            has_saliency=saliency_renderer is not None,
            can_finish=can_finish,
            has_perception=perception_renderer is not None,
            has_navigation=operator.is_replanning_route or accepts_commands or accepts_turn_signals,
            is_replanning_route=operator.is_replanning_route,
            has_resets=status.reset_count is not None,
            accepts_commands=accepts_commands,
            accepts_turn_signals=accepts_turn_signals,
            keeps_speed=operator.pedals.keeps_speed,
            is_reverse_locked=operator.pedals.is_reverse_locked,
            camera=geometry.camera,
            camera_heights_per_s_per_mph=MPS_PER_MPH / geometry.camera.height_m,
        )

    @app.get("/static/<name>")
    def get_static_file(name: str) -> flask.Response:
        if name not in _STATIC_MIME_TYPES:
            flask.abort(404)
        return flask.send_from_directory("static", name, mimetype=_STATIC_MIME_TYPES[name])

    @app.get("/status.json")
    def get_status() -> dict[str, Any]:
        return {**status.to_json(), "target_mph": operator.target_mph, "person": operator.is_driving}

    @app.get("/view.json")
    def get_view() -> dict[str, Any]:
        from steerclone.visualization.overlay import project_steering_arc

        viewer_id = flask.request.args.get("viewer", "")
        if status.result:
            operator.mark_viewed(viewer_id, timeout_s=0.0)  # the server need not wait for this viewer any longer
        else:
            operator.mark_viewed(viewer_id)
        jpeg = status.jpeg
        view = {**get_status(), **_describe_session(status, operator, viewer_id), "run_id": run_id}
        view |= {"jpeg": jpeg and base64.b64encode(jpeg).decode(), "mask": None, "views": None}
        arc = project_steering_arc(
            view["steering"],
            camera=geometry.camera,
            vehicle=geometry.vehicle,
            speed_mps=view["speed_mph"] * MPS_PER_MPH,
        )
        view["path"] = arc.round(1).tolist()
        if status.is_saving:
            return view
        if jpeg and saliency_renderer and "saliency" in flask.request.args:
            view["mask"] = saliency_renderer.render(jpeg)
        if perception_renderer and status.model_inputs:
            view["views"] = perception_renderer.render(status.model_inputs)
        return view

    @app.post("/controls")
    def update_controls() -> tuple[str, int]:
        controls = _parse_controls_request(_CONTROL_RANGES | {"target_mph": (1, max_target_mph)})
        viewer_id = flask.request.args.get("viewer", "")
        if flask.request.args.get("run", run_id) != run_id:
            flask.abort(409, "run is that of an earlier run on this port")
        if "steering" in controls:
            operator.set_override(controls["steering"], controls.get("throttle"), viewer_id)
        if "command" in controls:
            operator.set_command(parse_command(controls["command"]), viewer_id)
        if controls.get("indicator"):
            operator.set_turn_signal(round(controls["indicator"]), viewer_id)
        if controls.get("target_mph"):
            operator.target_mph = controls["target_mph"]
        if can_finish and controls.get("finish") is True:
            operator.is_finished = True
        return "", 204

    return app


def publish_dashboard(app: flask.Flask, listener: socket.socket) -> str:
    """Return the dashboard's URL. Unless `listener` is on loopback, `app` then requires the token in that URL."""
    url = transport.get_url(listener)
    if transport.is_loopback(listener):
        return url
    token = access_token.create_token()
    access_token.require_token(app, token, port=listener.getsockname()[1])
    return f"{url}/?{access_token.TOKEN_PARAMETER}={token}"


def open_in_browser(url: str) -> None:
    """Open `url` if the process runs in an interactive terminal."""
    if sys.stderr.isatty():
        with contextlib.suppress(webbrowser.Error):
            webbrowser.open(url)


def _describe_session(status: ServerStatus, operator: OperatorInput, viewer_id: str) -> dict[str, Any]:
    """Return the keys that /view.json adds to those of /status.json for one viewer, except for its images."""
    navigation = status.accepted_navigation if operator.is_replanning_route else operator.navigation
    return {
        "other_driver": operator.is_other_viewer_driving(viewer_id),
        "operator_command": None if navigation == NavigationInput() else str(navigation),
        "other_navigator": operator.navigator_id != viewer_id,
        "throttle_source": operator.pedals.source,
        "resets": status.reset_count,
        "notices": status.get_notices(),
        "save_errors": status.save_errors,
        "saving": status.is_saving,
        "result": status.result and status.result._asdict(),
    }


def _parse_controls_request(ranges: dict[str, tuple[int, int]]) -> dict[str, Any]:
    controls = flask.request.get_json()  # requires the JSON content type, which a cross-site form cannot send
    if not isinstance(controls, dict):
        flask.abort(400)
    for name, (minimum, maximum) in ranges.items():
        value = controls.get(name)
        if value is not None and not (type(value) in (int, float) and minimum <= value <= maximum):
            flask.abort(400, f"{name} must be a number from {minimum} to {maximum}")
    return controls


class _ThrottledRenderer:
    """Limits a render function, which is created on first use, to MAX_RENDER_CPU_FRACTION of one core."""

    def __init__(self, create_render_function: Callable[[], _RenderFunction | None]) -> None:
        self._get_render_function = functools.cache(create_render_function)
        self._next_render_s = 0.0
        self._latest_base64: str | None = None

    def render(self, source: Any) -> str | None:
        """Return the rendering of `source` in base64, or the previous one if the CPU budget is spent."""
        if time.monotonic() >= self._next_render_s:
            self._next_render_s = math.inf  # excludes concurrent requests
            duration_s = 1.0  # the penalty if rendering raises
            try:
                self._latest_base64, duration_s = transport.run_in_thread(self._render_timed, source)
            finally:
                self._next_render_s = time.monotonic() + duration_s / MAX_RENDER_CPU_FRACTION
        return self._latest_base64

    def _render_timed(self, source: Any) -> tuple[str | None, float]:
        render_function = self._get_render_function()
        if render_function is None:
            return None, 0.0
        start_s = time.perf_counter()
        encoded = base64.b64encode(render_function(source)).decode()
        return encoded, time.perf_counter() - start_s


def _create_saliency_renderer(policy: NeuralPolicy) -> _RenderFunction | None:
    """Return a function from a JPEG to its uint8 saliency mask of SALIENCY_MASK_SIZE, or None if the model has none."""
    import cv2

    from steerclone.policies.saliency import VisualBackProp

    saliency = VisualBackProp.from_policy(policy)
    if saliency is None:
        return None

    def render_mask(jpeg: bytes) -> bytes:
        mask = cv2.resize(
            saliency.compute_mask(decode_image(jpeg)), SALIENCY_MASK_SIZE, interpolation=cv2.INTER_NEAREST
        )
        return (255 * np.nan_to_num(mask)).astype(np.uint8).tobytes()

    return render_mask


def _create_perception_renderer(policy: NeuralPolicy) -> _RenderFunction:
    """Return a function from the model's inputs to a JPEG of the predicted segmentation, depth and optical flow."""
    from steerclone.policies.perception import PerceptionDecoder
    from steerclone.visualization.perception import stack_perception_images

    decoder = PerceptionDecoder(policy.checkpoint)
    return lambda model_inputs: encode_jpeg(stack_perception_images(decoder(model_inputs)))
