"""The plots of `compare.py`."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np
from harness import Row
from matplotlib.figure import Figure
from probes import FORK_RADIUS_M, drive_through_fork, iter_fork_towns

from steerclone import Command, Observation, load_policy, make_env, run_episode
from steerclone.core.arrays import FloatArray
from steerclone.core.geometry import CONTROL_STEP_S
from steerclone.core.rollout import Transition
from steerclone.evaluation.intervals import compute_wilson_interval
from steerclone.reporting.plots import BLUE, GRAY, ORANGE
from steerclone.worlds.expert import ExpertPolicy

type ModelPaths = dict[str, list[Path]]  #: by variant name, one model for each seed

ACCELERATION_DURATION_S = 60.0
COMMAND_STYLES: dict[Command, dict[str, Any]] = {
    Command.LEFT: {"color": BLUE, "linewidth": 2.2},
    Command.RIGHT: {"color": ORANGE, "linewidth": 2.2, "linestyle": (0, (2, 1.5))},
}


def plot_success_rates(results: dict[str, list[Row]]) -> Figure:
    figure = Figure(figsize=(8, 1 + 0.35 * len(results)), layout="constrained")
    axes = figure.add_subplot(xlabel="success rate (%), with its 95% interval and a dot for each seed", xlim=(-1, 101))
    for name, seed_results in reversed(results.items()):
        successes = [episode["success"] for result in seed_results for episode in result["scores"]["episodes"]]
        interval = compute_wilson_interval(sum(successes), len(successes))
        seed_percentages = [100 * result["scores"]["success_rate"] for result in seed_results]
        axes.barh(name, 100 * np.mean(successes), 0.6, color=GRAY)
        axes.plot(100 * np.array(interval), [name, name], color="black")
        axes.plot(seed_percentages, [name] * len(seed_results), "o", color=BLUE)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


def plot_fork_trajectories(models: ModelPaths) -> Figure:
    """Plot each model's trajectory through one fork, from the same initial state, for each command."""
    town = next(iter_fork_towns())
    graph = town.street_graph
    fork = graph.junctions[town.tour[1]]
    east, north = -fork.arm_directions[town.tour[0]]

    def transform_points(points_m: FloatArray) -> FloatArray:
        """Return (x, y) rows with the fork at the origin and the approach pointing up."""
        return ((points_m - fork.center_m) @ np.array([[north, east], [-east, north]])).T

    edges_m = [graph.compute_polyline_m(street, graph.lane_width_m) for street in graph.streets]
    for exit_arm, entry_arm in itertools.pairwise([*fork.arms, fork.arms[0]]):
        edges_m.append(fork.compute_path_m(entry_arm, exit_arm, graph.lane_width_m))

    figure = Figure(figsize=(9, 6), layout="constrained")
    for plot_number, (name, paths) in enumerate(models.items(), 1):
        axes = figure.add_subplot(2, math.ceil(len(models) / 2), plot_number, title=name, aspect="equal")
        axes.set_xlim(-0.8 * FORK_RADIUS_M, 0.8 * FORK_RADIUS_M)
        axes.set_ylim(-0.8 * FORK_RADIUS_M, 0.7 * FORK_RADIUS_M)
        axes.set_axis_off()
        for edge_m in edges_m:
            axes.plot(*transform_points(edge_m), color="gray", linewidth=1)
        for command, style in COMMAND_STYLES.items():
            for index, path in enumerate(paths):
                trajectory_m = drive_through_fork(town, load_policy(path), command)
                label = f"command: {command.name.lower()}" if index == 0 else None
                axes.plot(*transform_points(trajectory_m), label=label, **style)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def plot_accelerations(models: ModelPaths) -> Figure:
    """Plot the open-loop acceleration of each variant's first model, while the expert drives in an unseen town."""
    env = make_env("unseen-town-0", traffic="dense")
    expert = ExpertPolicy(env, 30.0)
    policies = [load_policy(paths[0]) for paths in models.values()]
    states = [policy.create_state(monitors={}) for policy in policies]
    accelerations = []

    def record_accelerations(observation: Observation, transition: Transition) -> bool:
        predictions = [
            policy.compute_prediction(observation, state) for policy, state in zip(policies, states, strict=True)
        ]
        accelerations.append([expert.acceleration, *(prediction.acceleration for prediction in predictions)])
        return transition.time_s > ACCELERATION_DURATION_S

    run_episode(expert, env, record_accelerations)
    expert_series, *model_series = np.array(accelerations).T
    times_s = np.arange(len(expert_series)) * CONTROL_STEP_S
    figure = Figure(figsize=(9, 0.8 + 1.2 * len(models)), layout="constrained")
    subplots = figure.subplots(len(models), sharex=True, squeeze=False)[:, 0]
    for axes, name, series in zip(subplots, models, model_series, strict=True):
        axes.fill_between(times_s, expert_series, color=GRAY, label="expert")
        axes.plot(times_s, series, color=BLUE, linewidth=1, label="model")
        axes.set(ylim=(-1.05, 1.05), xlim=(0, times_s[-1]))
        axes.set_yticks((-1, 0, 1), ("brake", "0", "throttle"))
        axes.set_title(name, loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("time (s)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=2, frameon=False)
    return figure
