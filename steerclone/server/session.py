"""Serves one driving session: the simulator's socket and the dashboard, on one port."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

import socketio

from steerclone.core.env_geometry import EnvGeometry, get_env_geometry
from steerclone.core.rollout import Episode
from steerclone.core.types import Environment
from steerclone.policies.base import DrivingPolicy
from steerclone.policies.human import OperatorInput
from steerclone.server import transport
from steerclone.server.alarms import ExpertFunction
from steerclone.server.dashboard import create_dashboard_app, open_in_browser, publish_dashboard
from steerclone.server.emulation import emulate_unity
from steerclone.server.ending import publish_result
from steerclone.server.recorder import SessionRecorder
from steerclone.server.status import ServerStatus, SessionResult
from steerclone.server.supervision import EnvironmentSupervisor

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class DriveSetup:
    """The policy, address and environment of a session."""

    model_path: Path
    policy: DrivingPolicy
    host: str
    port: int  #: 0 selects any free port
    environment: Environment | None = None  #: emulates Unity; None waits for an external simulator
    expert: ExpertFunction | None = None  #: takes control during a safety alarm
    _: KW_ONLY
    is_live: bool = False  #: the environment advances only while the dashboard is open
    corrections_directory: Path | None = None  #: None saves no interventions

    @property
    def geometry(self) -> EnvGeometry:
        return get_env_geometry(self.environment)


def serve_session(
    sio: socketio.Server,
    setup: DriveSetup,
    operator: OperatorInput,
    status: ServerStatus,
    stop_event: threading.Event,
    recorder: SessionRecorder | None = None,
) -> Episode | None:
    """Serve until `stop_event` is set or the emulated episode ends. Return that episode, or None with Unity.

    The dashboard reports the failures of `recorder`, and at the end what it saved. The caller must still close it.
    """

    def update_status() -> None:
        if recorder:
            status.save_errors = recorder.get_errors()
        if setup.environment is None:
            status.check_timeouts()

    def save_outputs() -> SessionResult:
        return recorder.save_outputs() if recorder else SessionResult(["The terminal lists what was saved."], [])

    operator.pedals.keeps_speed = setup.policy.controls_throttle
    supervisor = EnvironmentSupervisor(setup.environment, operator, status) if setup.environment else None
    dashboard = create_dashboard_app(
        status, operator, setup.policy, can_finish=setup.environment is not None, geometry=setup.geometry
    )
    listener = transport.create_listener(setup.host, setup.port)  # last, so that the first frame waits for no set-up
    status.port = listener.getsockname()[1]
    url = publish_dashboard(dashboard, listener)

    speed_prefix = "at up to" if setup.policy.controls_throttle else "at"
    speed = (
        f"{speed_prefix} {operator.target_mph:.0f} mph" if setup.geometry.camera.is_unity else "at the replay's speed"
    )
    logger.info(f"Driving {setup.model_path} {speed}. Listening on {url}")
    if not transport.is_loopback(listener):
        logger.info("Other computers can open that URL with this computer's IP address. Its token lets them steer.")

    if setup.environment is None or supervisor is None:
        logger.info("Start the simulator's Autonomous Mode, and open that URL to watch. Ctrl-C stops the server.")
        transport.serve_until(listener, sio, dashboard, stop_event.is_set, update_status)
        status.report_mean_frame_rate()
        publish_result(status, operator, stop_event, save_outputs)
        return None

    if setup.is_live:
        logger.info("The simulation runs while that URL is open in a browser.")
        open_in_browser(url)
    with ThreadPoolExecutor(1) as executor:
        episode_future = executor.submit(
            emulate_unity,
            setup.environment,
            transport.get_connect_host(listener),
            status.port,
            operator,
            supervisor,
            stop_event,
            send_side_cameras=setup.policy.needs_side_cameras,
            is_live=setup.is_live,
        )
        transport.serve_until(listener, sio, dashboard, episode_future.done, update_status)
    status.report_mean_frame_rate()
    publish_result(status, operator, stop_event, save_outputs, episode_future)
    return episode_future.result()
