"""The outputs of a policy that a video shows: steering, saliency and perception."""

from dataclasses import replace

import cv2

from steerclone.core.arrays import FloatArray, Image
from steerclone.core.camera import UNITY_CAMERA, CameraModel
from steerclone.core.types import Observation
from steerclone.core.vehicle_profile import UNITY_VEHICLE, VehicleProfile
from steerclone.policies.base import DrivingPolicy, NonFiniteOutputError
from steerclone.policies.neural import NeuralPolicy
from steerclone.policies.perception import PerceptionDecoder
from steerclone.policies.saliency import VisualBackProp
from steerclone.utils.errors import UserError
from steerclone.visualization.perception import append_perception_images


class PolicyOverlay:
    """Runs `policy` on consecutive frames. Only a Keras model has saliency, and only some have perception outputs."""

    def __init__(self, policy: DrivingPolicy) -> None:
        self._policy = policy
        self._saliency = None
        self._decoder = None
        if isinstance(policy, NeuralPolicy):
            self._saliency = VisualBackProp.from_policy(policy)
            self._decoder = PerceptionDecoder.from_checkpoint(policy.checkpoint)
        self.reset()

    def reset(self) -> None:
        self._state = self._policy.create_state(monitors={})

    def get_training_geometry(self) -> tuple[CameraModel | None, VehicleProfile | None]:
        """Return the camera and the vehicle that the policy was made for, unless its frames have another size."""
        camera: CameraModel | None = UNITY_CAMERA
        vehicle: VehicleProfile | None = UNITY_VEHICLE
        if isinstance(self._policy, NeuralPolicy):
            camera = self._policy.checkpoint.camera
            vehicle = self._policy.checkpoint.vehicle
        return (camera, vehicle) if camera and camera.frame_shape == self._policy.frame_shape else (None, None)

    def predict_steering(self, observation: Observation, image_name: str) -> tuple[float, FloatArray | None]:
        """Return the steering, and the saliency mask at the size of `observation.frame`, which may be any.

        Raises:
            UserError: The steering is NaN or infinite.
        """
        height, width, _ = observation.frame.shape
        input_height, input_width, _ = self._policy.frame_shape
        frame = cv2.resize(observation.frame, (input_width, input_height), interpolation=cv2.INTER_AREA)
        try:
            steering = self._policy.compute_prediction(replace(observation, frame=frame), self._state).steering
        except NonFiniteOutputError as error:
            raise UserError(f"{self._policy.path} cannot predict steering for {image_name}: {error}.") from None
        mask = cv2.resize(self._saliency.compute_mask(frame), (width, height)) if self._saliency else None
        return steering, mask

    def append_perception(self, image: Image) -> Image:
        """Return `image` with the perception outputs of the latest prediction on its right, if the model has them."""
        return append_perception_images(image, self._decoder(self._state.inputs)) if self._decoder else image
