"""Steer Udacity's simulator, which is called Unity below after its game engine, with a model.

python drive.py model.h5 run1                    # then start Autonomous Mode; frames are saved in run1
python drive.py model.h5 run1 --replay DATA      # without Unity: drives a recording through the same socket
python drive.py model.h5 --sim lake --video lap.mp4     # or the built-in simulator
python drive.py my_policy.py:steer               # a Python function; .onnx and .tflite files drive too

The simulator is a Socket.IO client. It sends a "telemetry" event with its camera image and speed, and waits for a
"steer" event with a steering angle and a throttle before it sends the next one.

The printed URL opens a dashboard, where you can watch and intervene. Interventions are saved as a recording, and
`python model.py corrections --from model.h5` fine-tunes the model on them.
"""

if __name__ == "__main__":  # before the slow imports, so that Ctrl-C during them gives no traceback
    from steerclone.cli.process import prepare_startup

    prepare_startup()

import contextlib
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from steerclone.cli.console import handle_stop_signals, run_command
from steerclone.cli.drive_options import load_drive_setup, parse_drive_arguments, print_episode_summary
from steerclone.core.control import SpeedController
from steerclone.core.types import Action, Observation, Prediction
from steerclone.models.interfaces import PolicyState
from steerclone.policies.base import DrivingPolicy
from steerclone.policies.human import OperatorInput
from steerclone.policies.python import PolicyCodeError, ThrottlePrediction
from steerclone.server import protocol, transport
from steerclone.server.alarms import AlarmHandler
from steerclone.server.frame_rate import DuplicateDetector
from steerclone.server.recorder import SessionRecorder
from steerclone.server.resets import ResetDetector
from steerclone.server.session import serve_session
from steerclone.server.status import ServerStatus
from steerclone.utils.errors import format_error

MAX_INLINE_INFERENCE_S = 0.005  # a slower model runs in a worker thread, so that the socket is still read
INVALID_MESSAGE = "malformed"  # a sentinel for a packet that cannot be decoded, so that it gets a reply too


@dataclass
class ClientState:
    """The state of one simulator connection."""

    speed_controller: SpeedController
    policy_state: PolicyState
    last_steering: float = 0.0
    is_busy: bool = False  #: a reply is being computed
    is_unity: bool = False  #: false for the built-in simulator, whose telemetry has a simulated time
    duplicate_detector: DuplicateDetector = field(default_factory=DuplicateDetector)
    reset_detector: ResetDetector = field(default_factory=ResetDetector)


class DriveServer:
    """The Socket.IO handlers. The simulator stalls if it is left with no reply, so invalid telemetry gets one too."""

    def __init__(
        self,
        policy: DrivingPolicy,
        operator: OperatorInput,
        status: ServerStatus,
        recorder: SessionRecorder,
        alarms: AlarmHandler,
    ) -> None:
        self._policy = policy
        self._operator = operator  # the user's input at the dashboard
        self._status = status  # the values that the dashboard displays
        self._recorder = recorder
        self._alarms = alarms  # the model's warnings of unfamiliar scenes and of likely errors
        self._clients: dict[str, ClientState] = {}  # by Socket.IO session ID
        self._is_model_slow = policy.measure_inference_time_s() > MAX_INLINE_INFERENCE_S
        self._inference_lock = threading.Lock()
        self.on_policy_error: Callable[[PolicyCodeError], None] | None = None  #: called if a Python policy raises

        self.sio = transport.create_server(on_malformed_message=lambda sid: self.on_telemetry(sid, INVALID_MESSAGE))
        self.sio.on("connect", self.on_connect)
        self.sio.on("disconnect", self.on_disconnect)
        self.sio.on("telemetry", self.on_telemetry)

    def on_connect(self, sid: str, *_: Any) -> None:
        self._clients[sid] = ClientState(SpeedController(self._operator.target_mph), self._policy.create_state())
        self._status.record_connect()
        self._send_action(sid, Action())  # Unity answers each "steer" event with a frame, so this starts the exchange

    def on_disconnect(self, sid: str, *_: Any) -> None:
        client = self._clients.pop(sid)
        if client.is_unity:  # Esc in Unity abandons the episode, often because the car has left the road
            self._recorder.discard_recent_corrections()
        self._status.record_disconnect()

    def on_telemetry(self, sid: str, message: Any = None, *_: Any) -> None:
        client = self._clients[sid]
        if client.is_busy:
            return  # dropped: Unity has up to three messages in flight, so a slow model would lag by three frames
        self._status.record_message()
        if not message:  # Unity sends empty telemetry under manual control
            self._status.warn_once("manual", "W or S is pressed in the simulator, so it is under manual control.")
            self.sio.emit("manual", {}, to=sid)
            self._recorder.discard_recent_corrections()  # the preceding frames led to a manual recovery
        elif self._is_model_slow:
            client.is_busy = True
            self.sio.start_background_task(self._process_telemetry, sid, client, message)
        else:
            self._process_telemetry(sid, client, message)

    def _process_telemetry(self, sid: str, client: ClientState, message: Any) -> None:
        """Parse one message, select an action, reply and record."""
        telemetry = protocol.parse_telemetry(message)
        telemetry.navigation = self._operator.override_navigation(telemetry.navigation)
        client.is_unity = telemetry.simulated_time_s is None

        if self._is_model_slow:
            prediction = transport.run_in_thread(self._compute_prediction, client, telemetry)
        else:
            prediction = self._compute_prediction(client, telemetry)
        action = self._select_action(client, telemetry, prediction)

        client.is_busy = False
        self._send_action(sid, action)
        self._status.update_reply(telemetry.speed_mph or 0.0, action, telemetry.navigation, telemetry.time_s)

        if telemetry.jpeg:
            self._status.update_frame(telemetry.jpeg, client.policy_state.inputs)
            transport.flush()  # sends the reply now, so that it does not wait for the recorder
            self._record_frame(client, telemetry, action)
            if sid not in self._clients and client.is_unity:  # it disconnected during this frame
                self._recorder.discard_recent_corrections()

    def _compute_prediction(self, client: ClientState, telemetry: protocol.Telemetry) -> Prediction:
        """Run the model on the camera image. On failure, set `telemetry.error` and repeat the last steering."""
        try:
            observation: Observation = telemetry.decode_observation(self._policy.frame_shape)
            with self._inference_lock:
                prediction = self._policy.compute_prediction(observation, client.policy_state)
                return self._alarms.apply_alarms(prediction, observation)
        except Exception as error:
            if isinstance(error, PolicyCodeError) and self.on_policy_error:
                self.on_policy_error(error)
            else:
                telemetry.error = format_error(error)
            return Prediction(client.last_steering)

    def _select_action(self, client: ClientState, telemetry: protocol.Telemetry, prediction: Prediction) -> Action:
        """Combine the predicted steering with the speed controller's throttle, unless the operator overrides them."""
        client.last_steering = prediction.steering
        if telemetry.error:  # in the message or in the model: the car coasts, with zero throttle
            self._status.warn_coasting(telemetry.error)
        self._alarms.update_alarm_state(prediction, is_coasting=bool(telemetry.error))

        if telemetry.speed_mph is None or (telemetry.error and not self._operator.is_driving):
            return Action(prediction.steering, throttle=0.0)
        speed_mph = abs(telemetry.speed_mph)
        action = self._operator.compute_action(prediction, client.speed_controller, speed_mph, telemetry.time_s)
        if isinstance(prediction, ThrottlePrediction) and not self._operator.is_driving:  # from a Python policy
            return Action(action.steering, prediction.limit_throttle(speed_mph, self._operator.target_mph))
        return action

    def _send_action(self, sid: str, action: Action) -> None:
        self.sio.emit("steer", protocol.make_steer_message(action), to=sid)

    def _record_frame(self, client: ClientState, telemetry: protocol.Telemetry, action: Action) -> None:
        """Pass each distinct frame to the recorder, which saves the images, the video and the interventions."""
        assert telemetry.jpeg is not None
        if telemetry.speed_mph is not None and client.reset_detector.detect_reset(
            telemetry.message, abs(telemetry.speed_mph), telemetry.time_s
        ):
            self._recorder.discard_recent_corrections()
        if client.duplicate_detector.detect_duplicate(
            telemetry.jpeg, telemetry.time_s, is_simulated_time=not client.is_unity
        ):
            return
        self._status.increment_frame_count()
        is_operator_present = not telemetry.error and (self._operator.is_watching or self._operator.is_driving)
        self._recorder.add_frame(
            telemetry.jpeg,
            telemetry.speed_mph or 0.0,
            action,
            telemetry.navigation,
            controller=self._status.controller if is_operator_present else None,
            is_pressing_pedal=self._operator.is_pressing_pedal,
            simulated_time_s=telemetry.simulated_time_s,
        )


def main() -> None:
    args = parse_drive_arguments()
    setup = load_drive_setup(args)
    operator = OperatorInput(setup.policy.speed_controller.target_mph)
    status = ServerStatus(args.model.name)
    alarms = AlarmHandler(operator, status, setup.expert, slow_on_novelty=args.slow_on_novelty)
    recorder = SessionRecorder(args.frames_directory, args.video, setup.corrections_directory)

    with handle_stop_signals() as stop_event, contextlib.closing(recorder):
        server = DriveServer(setup.policy, operator, status, recorder, alarms)
        policy_errors: list[PolicyCodeError] = []

        def stop_episode(error: PolicyCodeError) -> None:
            policy_errors.append(error)
            stop_event.set()

        if setup.environment is not None:  # with Unity the car coasts instead, and the next frame may succeed
            server.on_policy_error = stop_episode
        episode = serve_session(server.sio, setup, operator, status, stop_event, recorder)
        if policy_errors:
            raise policy_errors[0]
        if episode is not None:  # Unity does not report the car's position, so its episodes have no metrics
            print_episode_summary(episode, alarms)


if __name__ == "__main__":
    run_command(main)
