"""One episode of a round: whether the model or the expert is in control, and when the expert is queried."""

import contextlib
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steerclone.algorithms.dagger.tasks import CollectionSpec, LabeledEnvironment
from steerclone.core.control import SpeedController
from steerclone.core.geometry import CONTROL_STEP_S
from steerclone.core.rollout import Transition, run_episode
from steerclone.core.types import Action, Observation, Prediction
from steerclone.datasets.writer import LogRecord, save_frames
from steerclone.evaluation.metrics import compute_metrics
from steerclone.models.interfaces import PolicyState
from steerclone.policies.loading import load_policy
from steerclone.policies.neural import NeuralPolicy
from steerclone.worlds.recorder import EPOCH_MS

STEPS_PER_DECISION = 3  # 10 Hz, whoever is in control, so that the queries of all methods are comparable
DECISIONS_PER_NOISE_SAMPLE = 10  # a model's errors last about a second, so DART's noise does too
#: Each episode's images get timestamps in an hour of their own
EPISODE_INTERVAL_MS = 3_600_000
MAX_EPISODES_PER_ROUND = 10_000


@dataclass(frozen=True)
class MixingConfig:
    """How control is shared. With the defaults, the model drives alone and the expert labels every state."""

    expert_probability: float = 0.0  #: DAgger's beta
    #: DART: the (2, 2) covariance of the noise that is added to the expert's steering and acceleration
    noise_covariance: list[list[float]] | None = None
    #: SafeDAgger: the expert is in control, and is queried, only while the probability of an error is above this
    safety_threshold: float | None = None


class CollectionJob(NamedTuple):
    spec: CollectionSpec
    model_path: Path | None  #: None if the expert is always in control
    mixing: MixingConfig
    speed_mph: float
    seed: tuple[int, int, int]  #: the run's seed, the round's index and the episode's index
    directory: Path | None = None  #: for the images of the labeled states. An evaluation saves none.


class CollectionResult(NamedTuple):
    records: list[LogRecord]
    decision_count: int
    query_count: int
    expert_decision_count: int
    squared_error: float  #: of the model's steering, summed over the queries
    laps: float
    clean_laps: float  #: before the first road departure or stall
    failure_count: int  #: collisions and road departures
    success: bool
    mean_speed_mph: float
    damage: int | None  #: TORCS's points


def run_collection_job(job: CollectionJob) -> CollectionResult:
    with contextlib.closing(job.spec.create_environment()) as labeled_env:
        policy = _MixedPolicy(job, labeled_env)
        ends_at_collision = job.directory is not None and labeled_env.ends_at_collision
        metrics = compute_metrics(run_episode(policy, labeled_env.env, _has_collision if ends_at_collision else None))
    return CollectionResult(
        records=policy.records,
        decision_count=policy.decision_count,
        query_count=policy.query_count,
        expert_decision_count=policy.expert_decision_count,
        squared_error=policy.squared_error,
        laps=1000 * metrics.km / labeled_env.lap_m,
        clean_laps=metrics.completion * labeled_env.env.route_m / labeled_env.lap_m,
        failure_count=metrics.collisions + metrics.interventions,
        success=metrics.success,
        mean_speed_mph=metrics.mean_speed_mph,
        damage=metrics.damage,
    )


def _has_collision(observation: Observation, transition: Transition) -> bool:
    return transition.info.has_collision


def _create_model_state(model: NeuralPolicy, safety_threshold: float | None) -> PolicyState:
    if not safety_threshold:
        return model.create_state({})
    classifier = model.monitor_attachments["safety"]
    settings = classifier.settings | {"threshold": math.log(safety_threshold / (1 - safety_threshold))}
    return model.create_state({"safety": replace(classifier, settings=settings)})


class _MixedPolicy:
    """A model and an expert that share one car."""

    def __init__(self, job: CollectionJob, labeled_env: LabeledEnvironment) -> None:
        self._job = job
        self._labeled_env = labeled_env
        self._rng = np.random.default_rng(job.seed)
        model = load_policy(job.model_path) if job.model_path else None
        assert model is None or isinstance(model, NeuralPolicy)
        self._model = model
        self._model_state = (
            _create_model_state(self._model, job.mixing.safety_threshold) if self._model else PolicyState()
        )
        self._speed_controller = SpeedController(job.speed_mph)
        self._noise = np.zeros(2)
        self.records: list[LogRecord] = []
        self.decision_count = 0
        self.query_count = 0
        self.expert_decision_count = 0
        self.squared_error = 0.0

    def reset(self) -> None:
        self._decision = Prediction()

    def select_action(self, observation: Observation) -> Action:
        if round(observation.time_s / CONTROL_STEP_S) % STEPS_PER_DECISION == 0:
            self._decision = self._make_decision(
                replace(observation, frame=self._labeled_env.render_frame(observation))
            )
        steering = self._decision.steering
        throttle = self._speed_controller.compute_throttle(
            observation.speed_mph, steering, observation.time_s, self._decision.acceleration
        )
        return Action(steering, throttle)

    def _make_decision(self, observation: Observation) -> Prediction:
        mixing = self._job.mixing
        if mixing.noise_covariance and self.decision_count % DECISIONS_PER_NOISE_SAMPLE == 0:
            self._noise = self._rng.multivariate_normal((0, 0), mixing.noise_covariance)
        self.decision_count += 1
        prediction = self._model.compute_prediction(observation, self._model_state) if self._model else None
        if prediction and mixing.safety_threshold and "safety" not in prediction.alarms:
            return prediction

        steering, acceleration = self._query_expert(observation)
        self.squared_error += (prediction.steering - steering) ** 2 if prediction else math.nan
        if prediction and not mixing.safety_threshold and self._rng.random() >= mixing.expert_probability:
            return prediction
        self.expert_decision_count += 1
        return Prediction(steering + self._noise[0], acceleration + self._noise[1])

    def _query_expert(self, observation: Observation) -> Action:
        """The only call to the expert, so that every query is counted."""
        self.query_count += 1
        record = self._labeled_env.query_expert(observation)
        if self._job.directory:
            _, round_index, episode_index = self._job.seed
            start_ms = EPOCH_MS + EPISODE_INTERVAL_MS * (MAX_EPISODES_PER_ROUND * round_index + episode_index)
            names = save_frames(self._job.directory, start_ms + round(1000 * observation.time_s), [observation.frame])
            self.records.append(record._replace(image_names=names))
        return record.action
