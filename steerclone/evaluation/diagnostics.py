"""What a report shows of an episode besides its metrics: the trajectory, saliency, and a clip of each failure."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import cv2
import numpy as np

from steerclone.core.arrays import FloatArray, Image, IntArray
from steerclone.core.camera import CameraModel
from steerclone.core.env_geometry import UNITY_GEOMETRY, EnvGeometry, get_env_geometry
from steerclone.core.geometry import CONTROL_STEP_S, FRAME_SHAPE, FRAME_WIDTH
from steerclone.core.images import encode_jpeg
from steerclone.core.rollout import Episode, Transition
from steerclone.core.types import Command, Environment, Observation, Policy
from steerclone.core.vehicle_profile import VehicleProfile
from steerclone.datasets.recording import Recording
from steerclone.evaluation.attacks import AttackResult
from steerclone.evaluation.config import EvalConfig
from steerclone.evaluation.metrics import INCIDENT_DESCRIPTIONS, EpisodeMetrics
from steerclone.evaluation.open_loop import OpenLoopResult, evaluate_consecutive_rows, read_center_frames
from steerclone.evaluation.sources import PolicySource
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.saliency import VisualBackProp
from steerclone.visualization.overlay import annotate_frame

CLIP_FRAME_COUNT = 25
STEPS_PER_CLIP_FRAME = 3
SALIENCY_IMAGE_COUNT = 6
MAX_OPEN_LOOP_ROWS = 600
MAX_IMAGE_WIDTH_PX = 640
MIN_CLIP_COUNT = 2

type _ClipFrames = list[tuple[Image, Transition]]


@dataclass(frozen=True)
class Failure:
    transition: Transition
    description: str
    mp4: bytes | None  #: None after the first `max_clips` failures


@dataclass
class Diagnostics:
    geometry: EnvGeometry = field(default=UNITY_GEOMETRY, kw_only=True)  #: of the episode
    road_outline_m: list[FloatArray] = field(default_factory=list)
    trajectory_m: FloatArray | None = None  #: (steps, 3): x, z, and 1 where a monitor was active
    failures: list[Failure] = field(default_factory=list)
    open_loop: OpenLoopResult | None = None
    saliency_jpegs: list[bytes] = field(default_factory=list)
    shift_test: dict[str, float] | None = (
        None  #: the result of `VisualBackProp.run_shift_test`, if the model has saliency
    )

    def add_saliency(
        self,
        policy: NeuralPolicy,
        samples: Sequence[tuple[Image, Command]],
        camera: CameraModel | None,
        vehicle: VehicleProfile | None,
    ) -> None:
        """Draw the saliency and the steering on a few evenly spaced frames of `samples`."""
        saliency = VisualBackProp.from_policy(policy)
        samples = samples[:: _compute_stride(len(samples))]
        for frame, command in samples:
            image = _render_frame(frame, policy.predict_steering(frame, command), None, saliency, camera, vehicle)
            self.saliency_jpegs.append(encode_jpeg(image))
        if saliency and samples:
            self.shift_test = saliency.run_shift_test([frame for frame, _ in samples])

    def add_open_loop_result(self, policy: Policy, recording: Recording, rows: IntArray) -> None:
        """Compare the policy's steering with the demonstrator's on the recorded frames of `rows`."""
        self.open_loop = evaluate_consecutive_rows(policy, recording, rows[:MAX_OPEN_LOOP_ROWS])
        if isinstance(policy, NeuralPolicy):
            first_index = len(rows) // (2 * SALIENCY_IMAGE_COUNT)
            frames = read_center_frames(recording, rows[first_index :: _compute_stride(len(rows))])
            samples = [(frame, recording.get_command(row)) for row, frame in frames.items()]
            self.add_saliency(policy, samples, recording.camera, recording.vehicle)


def _compute_stride(frame_count: int) -> int:
    return max(math.ceil(frame_count / SALIENCY_IMAGE_COUNT), 1)


@dataclass(frozen=True)
class EpisodeResult:
    metrics: EpisodeMetrics
    diagnostics: Diagnostics | None = None
    attacks: Sequence[AttackResult] = ()  #: set for one episode of the robustness suite


class EpisodeRunner(Protocol):
    """Runs one episode. `spec` is an `EpisodeSpec`, a route to replay or a `RobustnessCase`."""

    def __call__(
        self, source: PolicySource, config: EvalConfig, spec: Any, /, *, with_diagnostics: bool
    ) -> EpisodeResult: ...


class DiagnosticsRecorder:
    """A step callback for `run_episode` that keeps the frames before each failure."""

    def __init__(
        self, env: Environment, max_clips: int, compute_expert_steering: Callable[[], float] | None = None
    ) -> None:
        """`compute_expert_steering` returns the label for the current state of `env`."""
        self._env = env
        self._geometry = get_env_geometry(env)
        # The frames of the clips stay in memory until the episode ends, so larger frames get fewer clips.
        size_ratio = math.prod(self._geometry.camera.frame_shape) / math.prod(FRAME_SHAPE)
        self._max_clips = min(max_clips, max(int(max_clips / size_ratio), MIN_CLIP_COUNT))
        self._compute_expert_steering = compute_expert_steering
        self._recent_frames: deque[tuple[Image, Transition]] = deque(maxlen=CLIP_FRAME_COUNT * STEPS_PER_CLIP_FRAME)
        self._failures: list[tuple[Transition, str, _ClipFrames]] = []
        self._saliency_samples: list[tuple[Image, Command]] = []
        self._expert_steering: list[float] = []

    def __call__(self, observation: Observation, transition: Transition) -> None:
        info = transition.info
        self._recent_frames.append((observation.frame, transition))
        if info.distance_m > (len(self._saliency_samples) + 0.5) * self._env.route_m / SALIENCY_IMAGE_COUNT:
            self._saliency_samples.append((observation.frame, observation.command))
        if self._compute_expert_steering:
            self._expert_steering.append(self._compute_expert_steering())
        if info.intervention:
            self._record_failure(transition, info.intervention)
        elif info.infractions:
            self._record_failure(transition, INCIDENT_DESCRIPTIONS[info.infractions[0]])

    def collect_diagnostics(self, episode: Episode, policy: Policy) -> Diagnostics:
        """Return the diagnostics of the finished `episode`. Only a `NeuralPolicy` has saliency."""
        transitions = episode.transitions
        if episode.termination_reason not in ("finished", "stopped"):
            self._record_failure(transitions[-1], f"the car {episode.termination_reason}")
        saliency = VisualBackProp.from_policy(policy) if isinstance(policy, NeuralPolicy) and self._failures else None
        diagnostics = Diagnostics(
            geometry=self._geometry,
            road_outline_m=self._env.get_outline_m(),
            trajectory_m=np.array([(step.info.x_m, step.info.z_m, bool(step.alarms)) for step in transitions]),
            failures=[
                Failure(transition, description, _encode_failure_clip(frames, saliency, self._geometry))
                for transition, description, frames in self._failures
            ],
        )
        if len(self._expert_steering) > 1:  # the label after one step is the target of the next action
            time_s, steering = np.array([(step.time_s, step.action.steering) for step in transitions[1:]]).T
            diagnostics.open_loop = OpenLoopResult(time_s, steering, np.array(self._expert_steering[:-1]))
            if isinstance(policy, NeuralPolicy):
                samples = self._saliency_samples[:SALIENCY_IMAGE_COUNT]
                diagnostics.add_saliency(policy, samples, self._geometry.camera, self._geometry.vehicle)
        return diagnostics

    def _record_failure(self, transition: Transition, description: str) -> None:
        frames: _ClipFrames = []
        if len(self._failures) < self._max_clips:
            frames = list(self._recent_frames)[::-STEPS_PER_CLIP_FRAME]  # always includes the last frame
            frames.reverse()
        self._failures.append((transition, description, frames))
        self._recent_frames.clear()


def _encode_failure_clip(frames: _ClipFrames, saliency: VisualBackProp | None, geometry: EnvGeometry) -> bytes | None:
    from steerclone.visualization.video import encode_clip

    if not frames:
        return None
    images = [
        _render_frame(frame, step.action.steering, step.speed_mph, saliency, geometry.camera, geometry.vehicle)
        for frame, step in frames
    ]
    return encode_clip(images, 1 / (STEPS_PER_CLIP_FRAME * CONTROL_STEP_S))


def _render_frame(
    frame: Image,
    steering: float,
    speed_mph: float | None,
    saliency: VisualBackProp | None,
    camera: CameraModel | None,
    vehicle: VehicleProfile | None,
) -> Image:
    """Return the annotated frame, between FRAME_WIDTH and MAX_IMAGE_WIDTH_PX wide."""
    mask = saliency.compute_mask(frame) if saliency else None
    height, width = frame.shape[:2]
    output_width = min(max(width, FRAME_WIDTH), MAX_IMAGE_WIDTH_PX)
    if output_width != width:
        size = (output_width, max(round(height * output_width / width), 1))
        frame = cv2.resize(frame, size, interpolation=cv2.INTER_AREA if output_width < width else cv2.INTER_LINEAR)
        mask = None if mask is None else cv2.resize(mask, size)
        camera = camera.resize(*size) if camera else None
    return annotate_frame(frame, steering, speed_mph, mask, camera=camera, vehicle=vehicle)
