"""The images that a network can take besides the center frame: the previous frame, and the side cameras."""

from collections import deque
from typing import TYPE_CHECKING, Protocol

import numpy as np

from steerclone.core.arrays import Image
from steerclone.core.geometry import CAMERAS
from steerclone.core.types import HISTORY_DELAY_S, Observation
from steerclone.core.warp import synthesize_side_view
from steerclone.models.interfaces import PolicyState
from steerclone.utils.errors import UserError

if TYPE_CHECKING:
    from steerclone.datasets.dataset import Dataset

MAX_HISTORY_FRAMES = 100
TIME_TOLERANCE_S = 0.01


def require_previous_rows(dataset: Dataset, option: str) -> None:
    previous_rows = dataset.signals.previous_row
    if np.mean(previous_rows == np.arange(len(previous_rows))) > 0.5:
        raise UserError(f"{option} needs rows at most {HISTORY_DELAY_S} s apart, recorded from the same viewpoint.")


def find_delayed_value[Value](history: deque[tuple[float, Value]], time_s: float) -> Value:
    """Return the value from HISTORY_DELAY_S before `time_s`, or else the oldest, and discard the ones before it."""
    while len(history) > 1 and history[1][0] < time_s - HISTORY_DELAY_S + TIME_TOLERANCE_S:
        history.popleft()
    return history[0][1]


class ImageInput(Protocol):
    """In training, the sampler provides it from `camera` and `is_previous`."""

    name: str
    camera: int  #: an index into CAMERAS
    is_previous: bool

    def validate_dataset(self, dataset: Dataset) -> None: ...

    def encode_observation(self, observation: Observation, state: PolicyState) -> Image: ...


class PreviousFrameInput:
    """The center frame from HISTORY_DELAY_S earlier. It is stacked on the channels of the current one."""

    name = "earlier"
    camera = 0
    is_previous = True

    def validate_dataset(self, dataset: Dataset) -> None:
        require_previous_rows(dataset, "--history")

    def encode_observation(self, observation: Observation, state: PolicyState) -> Image:
        history = state.memory.setdefault(self.name, deque(maxlen=MAX_HISTORY_FRAMES))
        history.append((observation.time_s, observation.frame))
        return find_delayed_value(history, observation.time_s)


class SideCameraInput:
    """The left or the right camera. It shares the center camera's backbone."""

    is_previous = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.camera = CAMERAS.index(name)

    def validate_dataset(self, dataset: Dataset) -> None:
        if not all(rig.camera and rig.camera.is_unity for rig in dataset.labels.rigs):
            raise UserError(
                "--sides needs a recording from Udacity's simulator or ours: no other has known side cameras."
            )

    def encode_observation(self, observation: Observation, state: PolicyState) -> Image:
        if observation.render_side_camera:
            return observation.render_side_camera(self.camera)
        return synthesize_side_view(observation.frame, self.camera)  # Unity sends only the center camera
