"""Emulates Unity: a simulator or a replayed recording connects to the server through its socket.

The environments are imported on demand, because numba and pandas would delay the start of a session with Unity.
"""

import threading
from typing import TYPE_CHECKING

from steerclone.core.control import DEFAULT_SPEED_MPH
from steerclone.core.rollout import Episode, Transition, run_episode
from steerclone.core.types import Environment, Observation, Prediction
from steerclone.policies.human import OperatorInput, RateLimiter
from steerclone.server.alarms import ExpertFunction
from steerclone.server.supervision import EnvironmentSupervisor
from steerclone.worlds.scenario import Scenario

if TYPE_CHECKING:
    from steerclone.datasets.recording import Recording
    from steerclone.worlds.simulator import Simulator

PAUSE_POLL_INTERVAL_S = 0.05


def create_replay_env(recording: Recording, lap_count: float | None, speed_mph: float | None = None) -> Environment:
    """Return an environment that replays `lap_count` laps of `recording`, or all of it.

    The server's throttle sets the speed of Unity's car, so that the dashboard's pedals work. Any other vehicle's
    response to the throttle is unknown, so it holds `speed_mph`, or else has its recorded speed.
    """
    from steerclone.worlds.replay import ReplayEnv, build_route

    route = build_route(recording, lap_count)
    return ReplayEnv(route, None if route[0].geometry.camera.is_unity else speed_mph)


def create_interactive_simulator(
    scenario: Scenario, lap_count: float, delay_s: float = 0.0, cruise_speed_mph: float = DEFAULT_SPEED_MPH
) -> Simulator:
    """Return a simulator that is ready to step, so that a server never waits for a compilation or for a track."""
    if scenario.track.is_torcs:
        from steerclone.worlds import factory

        return factory.create_simulator(scenario, lap_count, delay_s, cruise_speed_mph)
    from steerclone.worlds.interactive import InteractiveEnv
    from steerclone.worlds.scenes.factory import build_scene

    simulator = InteractiveEnv(build_scene(scenario), lap_count, delay_s=delay_s)
    simulator.reset()
    return simulator


def create_expert(simulator: Simulator, speed_mph: float) -> ExpertFunction:
    """The simulator does not advance before the reply, so the expert reads the state that matches the observation."""
    from steerclone.worlds.expert import ExpertPolicy

    expert = ExpertPolicy(simulator, speed_mph)

    def compute_expert_prediction(observation: Observation) -> Prediction:
        steering = expert.select_action(observation).steering
        return Prediction(steering, expert.acceleration if expert.has_speed_limit else None)

    return compute_expert_prediction


def emulate_unity(
    environment: Environment,
    host: str,
    port: int,
    operator: OperatorInput,
    supervisor: EnvironmentSupervisor,
    stop_event: threading.Event,
    *,
    send_side_cameras: bool,
    is_live: bool,
) -> Episode:
    """Run one episode as a client of `host:port`: in real time while the dashboard is open, otherwise at full speed.

    With `is_live`, the episode pauses while the dashboard is closed, and a stall does not end it.
    """
    from steerclone.server.client import RemotePolicy

    rate_limiter = RateLimiter()

    def should_stop() -> bool:
        return stop_event.is_set() or operator.is_finished

    def on_step(_: Observation, transition: Transition) -> bool:
        policy.record_step(transition.info)
        supervisor.observe_step(transition)
        while is_live and not operator.is_watching and not should_stop():
            policy.wait_idle(PAUSE_POLL_INTERVAL_S)
        if operator.is_watching:
            rate_limiter.wait_until(transition.time_s)
        # For the operator's brake only, so that a policy drives the same car as in evaluation
        supervisor.set_reverse_lock(is_locked=operator.is_driving)
        return should_stop()

    with RemotePolicy(host, port, send_side_cameras=send_side_cameras) as policy:
        return run_episode(policy, environment, on_step, stop_on_failure=not is_live)
