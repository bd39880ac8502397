"""Records simulator episodes in the format of Unity's training mode."""

import contextlib
import logging
import threading
import zlib
from collections import deque
from pathlib import Path
from typing import NamedTuple

from steerclone.core.arrays import FloatArray, IntArray
from steerclone.core.geometry import CAMERAS, CONTROL_STEP_S
from steerclone.core.images import encode_jpeg
from steerclone.core.rollout import Episode, Transition, run_episode
from steerclone.core.types import HISTORY_DELAY_S, Action, Observation
from steerclone.core.vehicle import BicycleModel
from steerclone.datasets.ground_truth import save_ground_truth
from steerclone.datasets.poses import Pose
from steerclone.datasets.run_up import RunUpBuffer
from steerclone.datasets.writer import LogRecord, LogWriter, save_frames
from steerclone.utils.errors import UserError
from steerclone.utils.logs import create_progress_bar
from steerclone.utils.text import format_count
from steerclone.worlds.environment import SimulatorEnv
from steerclone.worlds.expert import ExpertPolicy, NoiseInjectionPolicy
from steerclone.worlds.render.renderer import RenderOutput
from steerclone.worlds.simulator import Simulator

logger = logging.getLogger(__name__)

STEPS_PER_ROW = 2  # 15 rows per second, like Unity
FLOW_INTERVAL_ROWS = round(HISTORY_DELAY_S / (STEPS_PER_ROW * CONTROL_STEP_S))  # between the frames of optical flow
EPOCH_MS = 946_684_800_000  # 1 January 2000, the origin of simulated timestamps
RESET_GAP_MS = 10_000  # a gap in the timestamps marks the boundary between two episodes of a log


class _CapturedRow(NamedTuple):
    time_ms: int
    jpegs: list[bytes]
    ground_truth: tuple[IntArray, FloatArray, FloatArray] | None
    record: LogRecord  #: without image names, which are assigned on writing


class EpisodeRecorder:
    """Writes the frames of all cameras and the action to a new recording, except in the run-up to a reset."""

    def __init__(self, env: Simulator, directory: Path, start_ms: int, *, with_ground_truth: bool) -> None:
        """Open the recording.

        Args:
            env: The environment whose cameras are recorded.
            directory: Where to write the log and the images.
            start_ms: The Unix timestamp of the episode's first frame.
            with_ground_truth: Whether to save the center camera's segmentation, depth and optical flow.
        """
        if with_ground_truth and not isinstance(env, SimulatorEnv):
            raise UserError("TORCS gives no segmentation, depth or optical flow. Record it without ground truth.")
        self._env = env
        self._directory = directory
        self._start_ms = start_ms
        self._saves_ground_truth = with_ground_truth
        self._recent_renders: deque[RenderOutput] = deque(maxlen=1 + FLOW_INTERVAL_ROWS)
        self._log_writer = LogWriter(directory)
        self._run_up = RunUpBuffer(self._write_row)
        self.discarded_row_count = 0

    @property
    def row_count(self) -> int:
        """Includes the rows that are still buffered."""
        return self._log_writer.row_count + len(self._run_up)

    def capture_row(self, observation: Observation, action: Action, pose: Pose | None = None) -> None:
        """Capture a row if one is due. Call this at every step, before the environment applies `action`."""
        if round(observation.time_s / CONTROL_STEP_S) % STEPS_PER_ROW:
            return
        env = self._env
        side_frames = [env.render_frame(camera_index) for camera_index in range(1, len(CAMERAS))]
        ground_truth = None
        if self._saves_ground_truth:
            assert isinstance(env, SimulatorEnv)
            self._recent_renders.append(env.render_output)
            ground_truth = env.render_output.get_ground_truth(self._recent_renders[0])
        affordances = env.compute_affordances() if pose else None
        row = _CapturedRow(
            time_ms=self._start_ms + round(1000 * observation.time_s),
            jpegs=[encode_jpeg(frame) for frame in (observation.frame, *side_frames)],
            ground_truth=ground_truth,
            record=LogRecord([], action, observation.speed_mph, pose, env.get_command_record(), affordances),
        )
        self._run_up.add_row(row, observation.time_s, observation.speed_mph)

    def observe_step(self, transition: Transition) -> None:
        """After a reset, discard the run-up and start a new episode, because no trajectory crosses a reset."""
        if transition.info.intervention:
            self.discarded_row_count += len(self._run_up.discard_run_up(transition.time_s))
            self._start_ms += RESET_GAP_MS
            self._recent_renders.clear()

    def close(self) -> None:
        with contextlib.closing(self._log_writer):
            self._run_up.flush_rows()
        if self.discarded_row_count:
            logger.info(f"Skipped {format_count(self.discarded_row_count, 'row')} that led up to a reset.")

    def _write_row(self, row: _CapturedRow) -> None:
        image_names = save_frames(self._directory, row.time_ms, row.jpegs)
        if row.ground_truth:
            save_ground_truth(self._directory, image_names[0], *row.ground_truth)
        self._log_writer.add_record(row.record._replace(image_names=image_names))


class _RecordingPolicy:
    """Drives with steering noise, and records the expert's action without it."""

    def __init__(
        self, env: Simulator, expert: ExpertPolicy, noisy_policy: NoiseInjectionPolicy, recorder: EpisodeRecorder
    ) -> None:
        self._env = env
        self._expert = expert
        self._noisy_policy = noisy_policy
        self._recorder = recorder

    def reset(self) -> None:
        self._noisy_policy.reset()

    def select_action(self, observation: Observation) -> Action:
        action = self._noisy_policy.select_action(observation)
        label = Action(self._noisy_policy.clean_action.steering, self._expert.acceleration)
        self._recorder.capture_row(observation, label, get_pose(self._env, self._expert, self._env.car))
        return action


def get_pose(env: Simulator, expert: ExpertPolicy, camera_car: BicycleModel) -> Pose:
    """Return the ego vehicle's pose, with the lookahead point relative to `camera_car`, which the frame is from."""
    car = env.car
    return Pose(
        car.x_m,
        car.z_m,
        car.heading_rad,
        env.offset_m,
        *expert.compute_lookahead_point_m(camera_car),
        keeps_right=env.lane_state.keeps_right,
        target_mph=expert.target_mph,
        lane=env.lane_state.position,
    )


def record_episode(
    env: Simulator,
    expert: ExpertPolicy,
    noise: float,
    seed: int,
    directory: Path,
    stop_event: threading.Event,
    *,
    with_ground_truth: bool = False,
    quiet: bool = False,
) -> tuple[Episode, int]:
    """Record one episode of `expert`, and return it with the number of rows written.

    Args:
        env: The environment that `expert` drives in.
        expert: The policy to record.
        noise: The maximum amplitude of the steering noise, which is applied but not recorded.
        seed: Seeds the noise.
        directory: A new or empty directory.
        stop_event: Ends the episode early when set.
        with_ground_truth: Whether to save the center camera's segmentation, depth and optical flow.
        quiet: Whether to hide the progress bar.
    """
    # Image names hold the timestamp, so hashing the settings makes them repeatable, and distinct between recordings.
    start_ms = EPOCH_MS + 150 * zlib.crc32(f"{env.scenario} {noise} {expert}".encode())
    recorder = EpisodeRecorder(env, directory, start_ms, with_ground_truth=with_ground_truth)
    policy = _RecordingPolicy(env, expert, NoiseInjectionPolicy(expert, noise, seed), recorder)
    progress_bar = create_progress_bar("Recording", total=round(env.route_m), unit=" m", enabled=not quiet)

    def observe_step(_: Observation, transition: Transition) -> bool:
        recorder.observe_step(transition)
        progress_bar.update(max(0, int(transition.info.distance_m) - progress_bar.n))
        return stop_event.is_set()

    with contextlib.closing(recorder), progress_bar:
        episode = run_episode(policy, env, observe_step)
    return episode, recorder.row_count
