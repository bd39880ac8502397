"""The equivalent of Unity's training mode: an operator drives a simulator from the dashboard."""

import contextlib
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from steerclone.core.control import SpeedController
from steerclone.core.images import encode_jpeg
from steerclone.core.rollout import Episode, Transition, run_episode
from steerclone.core.types import Action, NavigationInput, Observation
from steerclone.datasets.run_up import HeldSteeringDetector
from steerclone.policies.human import OperatorInput, RateLimiter
from steerclone.server import transport
from steerclone.server.dashboard import create_dashboard_app, open_in_browser
from steerclone.server.ending import count_saved_rows, publish_result
from steerclone.server.status import ServerStatus, SessionResult
from steerclone.server.supervision import EnvironmentSupervisor
from steerclone.utils.text import format_count
from steerclone.worlds.recorder import EpisodeRecorder
from steerclone.worlds.simulator import Simulator

logger = logging.getLogger(__name__)

INPUT_POLL_INTERVAL_S = 0.02


class _TeleoperationPolicy:
    """Returns and records the operator's actions. It blocks the environment while the operator is not driving."""

    def __init__(
        self,
        operator: OperatorInput,
        status: ServerStatus,
        supervisor: EnvironmentSupervisor,
        recorder: EpisodeRecorder,
        stop_event: threading.Event,
    ) -> None:
        self._operator = operator
        self._status = status
        self._supervisor = supervisor
        self._recorder = recorder
        self._stop_event = stop_event

    def reset(self) -> None:
        self._speed_controller = SpeedController(self._operator.target_mph)
        self._rate_limiter = RateLimiter()
        self._held_steering = HeldSteeringDetector()

    def select_action(self, observation: Observation) -> Action:
        navigation = NavigationInput(observation.command, observation.turn_signal)
        self._status.jpeg = encode_jpeg(observation.frame)
        self._status.navigation = navigation
        self._rate_limiter.wait_until(observation.time_s)
        override = self._operator.override
        while override is None:
            if self._stop_event.wait(INPUT_POLL_INTERVAL_S) or self._operator.is_finished:
                return Action()
            override = self._operator.override
        action = self._operator.compute_override_action(
            override, self._speed_controller, observation.speed_mph, observation.time_s
        )
        self._status.record_message()
        self._status.update_reply(observation.speed_mph, action, navigation, observation.time_s)
        if not self._held_steering.detect_held_steering(action.steering, observation.time_s):
            self._recorder.capture_row(observation, action)
        self._status.frame_count = self._recorder.row_count
        return action

    def on_step(self, _: Observation, transition: Transition) -> bool:
        """Return True to end the episode."""
        if transition.info.intervention:
            self._held_steering.record_reset(transition.time_s)
        previous_discarded_count = self._recorder.discarded_row_count
        self._recorder.observe_step(transition)
        discarded_rows = format_count(self._recorder.discarded_row_count - previous_discarded_count, "row")
        self._supervisor.observe_step(transition, f"Skipped the {discarded_rows} that led up to it.")
        return self._stop_event.is_set() or self._operator.is_finished


def record_teleoperation(
    environment: Simulator,
    speed_mph: float,
    port: int,
    output_directory: Path,
    stop_event: threading.Event,
    *,
    save_ground_truth: bool,
) -> tuple[Episode, int]:
    """Record until the operator finishes, and return the episode and its row count.

    No poses are saved, so the training labels follow the operator's trajectory instead of the lane center.
    """
    listener = transport.create_listener("127.0.0.1", port)
    url = transport.get_url(listener)
    scenario = environment.scenario
    operator = OperatorInput(speed_mph)
    status = ServerStatus(f"{scenario}, into {output_directory.name}")
    status.client_count = 1
    status.controller = "person"
    supervisor = EnvironmentSupervisor(environment, operator, status)
    supervisor.set_reverse_lock(is_locked=True)
    operator.pedals.keeps_speed = scenario.track.type == "town"
    dashboard = create_dashboard_app(status, operator, None, can_finish=True)
    recorder = EpisodeRecorder(
        environment, output_directory, round(1000 * time.time()), with_ground_truth=save_ground_truth
    )
    policy = _TeleoperationPolicy(operator, status, supervisor, recorder, stop_event)

    logger.info(f"Drive at {url} and press Finish there, or Ctrl-C here.")
    open_in_browser(url)

    def record_episode() -> Episode:
        with contextlib.closing(recorder):
            return run_episode(policy, environment, policy.on_step, stop_on_failure=False)

    with ThreadPoolExecutor(1) as executor:
        episode_future = executor.submit(record_episode)
        transport.serve_until(listener, None, dashboard, episode_future.done)
    publish_result(status, operator, stop_event, lambda: _describe_recording(output_directory), episode_future)
    return episode_future.result(), recorder.row_count


def _describe_recording(directory: Path) -> SessionResult:
    row_count = count_saved_rows(directory)
    outputs = [f"Saved {format_count(row_count, 'row')} in {directory.absolute()}"] if row_count else []
    return SessionResult(outputs, errors=[])
