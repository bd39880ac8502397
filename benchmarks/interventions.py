"""What a model gains from fine-tuning on the interventions of one lap, and whether it forgets another track.

python benchmarks/interventions.py [--seed N] [--json FILE|-]

The built-in expert emulates the operator. It takes control for 2 s whenever the lateral offset exceeds 0.8 m.
"""

import argparse
import contextlib
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from harness import Row, run_benchmark, time_script

from steerclone import Action, Observation, make_env, run_episode
from steerclone.cli.console import run_command
from steerclone.cli.options import parse_seed
from steerclone.core.images import encode_jpeg
from steerclone.core.rollout import Transition
from steerclone.core.types import NavigationInput
from steerclone.datasets.corrections import CorrectionWriter, TelemetryFrame
from steerclone.policies.neural import NeuralPolicy
from steerclone.worlds.expert import ExpertPolicy
from steerclone.worlds.recorder import EPOCH_MS
from steerclone.worlds.simulator import Simulator

MAX_OFFSET_M = 0.8
INTERVENTION_DURATION_S = 2.0
TRACKS = {"corrected": "mountain", "not corrected": "lake"}


class SupervisedPolicy:
    """Drives with `policy`, lets the expert intervene, and passes every frame to `writer`."""

    def __init__(self, policy: NeuralPolicy, env: Simulator, writer: CorrectionWriter) -> None:
        self._policy = policy
        self._env = env
        self._writer = writer
        self._expert = ExpertPolicy(env, policy.cruise_speed_mph)
        self._intervention_end_s = 0.0

    def reset(self) -> None:
        self._policy.reset()

    def select_action(self, observation: Observation) -> Action:
        if abs(self._env.offset_m) > MAX_OFFSET_M:
            self._intervention_end_s = observation.time_s + INTERVENTION_DURATION_S
        if observation.time_s < self._intervention_end_s:
            controller = "person"
            action = self._expert.select_action(observation)
        else:
            controller = "model"
            action = self._policy.select_action(observation)
        jpeg = encode_jpeg(observation.frame)
        timestamp_s = EPOCH_MS / 1000 + observation.time_s
        self._writer.add_frame(
            TelemetryFrame(jpeg, timestamp_s, observation.speed_mph, action, NavigationInput(), controller)
        )
        return action

    def observe_step(self, _: Observation, transition: Transition) -> None:
        if transition.info.intervention:  # the simulator has reset the car
            self._writer.discard_run_up(EPOCH_MS / 1000 + transition.time_s)


def measure_fine_tuning(seed: int, work_directory: Path) -> Iterator[Row]:
    time_script("simulate.py", "record", "--track", "lake", "hard-1", "--out", "data", cwd=work_directory)
    time_script("model.py", "data", "-s", 10_000, "--seed", seed, "--out", "before.h5", cwd=work_directory)
    env = make_env(TRACKS["corrected"])
    with contextlib.closing(CorrectionWriter(work_directory / "corrections")) as writer:
        policy = SupervisedPolicy(NeuralPolicy.from_file(work_directory / "before.h5"), env, writer)
        run_episode(policy, env, policy.observe_step)

    fine_tune_arguments = ("corrections", "--from", "before.h5", "--seed", seed)
    time_script("model.py", *fine_tune_arguments, "--out", "after.h5", cwd=work_directory)
    shutil.rmtree(work_directory / "data")  # so that the next run cannot rehearse the original data
    time_script("model.py", *fine_tune_arguments, "--out", "after-without-rehearsal.h5", cwd=work_directory)

    model_names = ("before.h5", "after.h5", "after-without-rehearsal.h5")
    for label, track in TRACKS.items():
        result = time_script("evaluate.py", *model_names, "--track", track, "--json", "-", cwd=work_directory)
        for scores in result.parse_json():
            yield {"lap": label, **{key: scores[key] for key in ("model", "interventions", "mean_offset_m")}}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure fine-tuning on interventions, and forgetting.")
    parser.add_argument("--seed", type=parse_seed, default=0, help="The training seed (default: %(default)s).")
    run_benchmark(parser, lambda args, work_directory: measure_fine_tuning(args.seed, work_directory))


if __name__ == "__main__":
    run_command(main)
