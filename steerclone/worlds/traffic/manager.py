"""The actors that share the road with the ego vehicle, and the traffic lights that they obey."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from steerclone.core.arrays import FloatArray, RecordArray
from steerclone.core.geometry import CONTROL_STEP_S, HALF_LENGTH_M, HALF_WIDTH_M
from steerclone.core.semantics import SemanticClass
from steerclone.core.types import Command
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.render.materials import PAINT_COUNT
from steerclone.worlds.render.renderer import INSTANCE_DTYPE
from steerclone.worlds.render.shapes import HALF_EXTENTS_M, Shape
from steerclone.worlds.traffic import kernels
from steerclone.worlds.traffic.kernels import ACTOR, GREEN, OBSTACLE, PEDESTRIAN, RED, UNLIT, VEHICLE
from steerclone.worlds.traffic.lanes import NO_ZONE, LaneColumn

COLLISION_NAMES = {VEHICLE: "vehicle", PEDESTRIAN: "person", OBSTACLE: "obstacle"}  # as stored in results
LIGHT_NAMES = ("none", "green", "amber", "red")  # by light state
LIGHT_RANGE_M = 30.0  # a light applies to the ego vehicle within this distance of its stop line
MAX_ZONE_COUNT = 64
MAX_ARM_COUNT = 4
VEHICLE_SHAPE_PROBABILITIES = (0.5, 0.3, 0.2)  # of the first members of Shape
OBSTACLE_SHAPE_COUNT = 4  # an obstacle is any of this many first members of Shape
_CLASS_BY_ACTOR_TYPE = np.array([SemanticClass.VEHICLE, SemanticClass.PERSON, SemanticClass.VEHICLE, SemanticClass.SKY])


@dataclass(frozen=True)
class TrafficLight:
    """The light that controls one arm of a conflict zone."""

    zone: int
    arm: int
    x_m: float
    z_m: float
    heading_rad: float  #: of the traffic that it faces


class TrafficEvents(NamedTuple):
    """The ego vehicle's infractions during one step."""

    collision: str | None  #: the value of `COLLISION_NAMES` for a contact that has just begun
    ran_red_light: bool


class TrafficManager:
    """Simulates vehicles, pedestrians and traffic lights. Add the actors first, and then call `step`.

    Attributes:
        actors: Array of `ACTOR`, with the ego vehicle at index 0.
        ego_lane: Index in `lanes` of the lane that the ego vehicle must follow.
        allowed_speed_mps: The speed that the rules allowed the ego vehicle at the last step.
        passed_light_count: The number of traffic lights that the ego vehicle has passed.
    """

    def __init__(self, lanes: Sequence[FloatArray], traffic_lights: Sequence[TrafficLight] = ()) -> None:
        self._initial_lanes = lanes
        self._set_lanes(lanes)

        self.actors: Any = np.zeros(1, ACTOR)
        self.actors["half_length_m"] = HALF_LENGTH_M
        self.actors["half_width_m"] = HALF_WIDTH_M
        self.actors["speed_factor"] = 1.0
        self.actors["zone"] = NO_ZONE
        self.ego_lane = 0
        self.allowed_speed_mps = 0.0
        self.passed_light_count = 0
        self._ego_row = self._lane_rows[0]
        self._contacts: set[int] = set()

        zones = np.array([light.zone for light in traffic_lights], int)
        arms = np.array([light.arm for light in traffic_lights], int)
        self._lamp_indices = (zones, arms)
        self._light_states = np.full((MAX_ZONE_COUNT, MAX_ARM_COUNT), UNLIT)
        self._light_states[self._lamp_indices] = RED
        all_zones = np.arange(MAX_ZONE_COUNT)
        self._light_phases = np.column_stack([all_zones % 3.0, all_zones * 1.7 % 5])  # staggered between junctions
        self._lamps: Any = np.zeros(len(traffic_lights), INSTANCE_DTYPE)
        self._lamps["x_m"] = [light.x_m for light in traffic_lights]
        self._lamps["z_m"] = [light.z_m for light in traffic_lights]
        self._lamps["heading_rad"] = [light.heading_rad for light in traffic_lights]
        self._lamps["class"] = SemanticClass.SIGNAL

    @property
    def command(self) -> Command:
        """The navigation command at the ego vehicle's position."""
        return Command(int(self._ego_row[LaneColumn.COMMAND]))

    @property
    def light(self) -> str:
        """The state of the ego vehicle's next light, from `LIGHT_NAMES`. It is "none" beyond `LIGHT_RANGE_M`."""
        zone, arm, to_zone_m = self._ego_row[LaneColumn.ZONE : LaneColumn.TO_ZONE_M + 1]
        return LIGHT_NAMES[self._light_states[int(zone), int(arm)]] if to_zone_m < LIGHT_RANGE_M else "none"

    def add_vehicle(
        self,
        rng: np.random.Generator,
        lane_index: int,
        station_m: float,
        speed_factor: float,
        min_gap_m: float = kernels.SPAWN_GAP_M,
    ) -> bool:
        """Add a vehicle that drives at `speed_factor` times the speed limit.

        Returns:
            False, having added nothing, if `station_m` is at a conflict zone or within `min_gap_m` of another
            vehicle or obstacle.
        """
        lane = self.lanes[lane_index]
        row = lane[int(station_m) % len(lane)]
        if row[LaneColumn.TO_ZONE_M] < kernels.SPAWN_ZONE_GAP_M:
            return False
        others = self.actors[self.actors["type"] != PEDESTRIAN]
        if np.hypot(others["x_m"] - row[LaneColumn.X], others["z_m"] - row[LaneColumn.Z]).min() < min_gap_m:
            return False
        shape = Shape(rng.choice(len(VEHICLE_SHAPE_PROBABILITIES), p=VEHICLE_SHAPE_PROBABILITIES))
        vehicle = self._add_actor(rng, VEHICLE, shape, station_m=station_m, speed_factor=speed_factor)
        vehicle["lane_start"] = self._lane_starts[lane_index]
        vehicle["lane_row_count"] = len(lane)
        kernels.update_pose(vehicle, self._lane_rows)
        return True

    def add_obstacle(self, rng: np.random.Generator, x_m: float, z_m: float, heading_rad: float) -> None:
        shape = Shape(rng.choice(OBSTACLE_SHAPE_COUNT))
        self._add_actor(rng, OBSTACLE, shape, x_m=x_m, z_m=z_m, heading_rad=heading_rad)

    def add_pedestrian(self, rng: np.random.Generator, start_m: FloatArray, end_m: FloatArray) -> None:
        """Add a pedestrian who crosses back and forth between two (x, z) points, with a pause at each."""
        self._add_actor(
            rng,
            PEDESTRIAN,
            Shape.PEDESTRIAN_STANDING,
            x_m=start_m[0],
            z_m=start_m[1],
            heading_rad=math.atan2(*(end_m - start_m)),
            crossing_length_m=math.dist(start_m, end_m),
            speed_factor=rng.uniform(0.8, 1.25),
            wait_time_s=rng.uniform(-30, 0),
        )

    def start_crossings(self, rng: np.random.Generator, radius_m: float, probability: float) -> None:
        """End the pause of each pedestrian within `radius_m` of the ego vehicle, with `probability`."""
        actors = self.actors
        is_nearby = np.hypot(actors["x_m"] - actors[0]["x_m"], actors["z_m"] - actors[0]["z_m"]) < radius_m
        is_pausing = (actors["type"] == PEDESTRIAN) & (actors["wait_time_s"] < 0)
        actors["wait_time_s"][is_nearby & is_pausing & (rng.random(len(actors)) < probability)] = 0.0

    def replace_ego_lane(self, lane: FloatArray) -> None:
        """Make the ego vehicle follow `lane` from the next step. It is stored last, so no other actor's rows move."""
        self._set_lanes([*self._initial_lanes, lane])
        self.ego_lane = len(self._initial_lanes)

    def update_ego(self, car: BicycleModel, lap_fraction: float) -> None:
        """Copy the state of `car`, whose center is `lap_fraction` of the way around its lane, to the ego actor."""
        self._ego_row = self._write_ego(self.actors[0], car, lap_fraction)

    def compute_visible_speed_mps(self, car: BicycleModel, lap_fraction: float) -> float:
        """Return the speed that the rules would allow `car`, if there were only the actors that its camera shows."""
        actors = self._copy_actors(car, lap_fraction)
        camera_m = car.get_camera_position_m()
        return kernels.compute_visible_speed_mps(actors, self._lane_rows, self._light_states, *camera_m)

    def compute_ego_clearance_m(self) -> float:
        """Return how far the ego vehicle can advance before it touches an actor or enters a conflict zone."""
        gap_m, _ = kernels.compute_gaps_m(self.actors, self._lane_rows, 0)
        to_zone_m = self._ego_row[LaneColumn.TO_ZONE_M]
        return min(gap_m, to_zone_m - self.actors[0]["station_m"] % 1) if to_zone_m else gap_m

    def step(self, car: BicycleModel, lap_fraction: float, step_s: float = CONTROL_STEP_S) -> TrafficEvents:
        """Update the ego actor as `update_ego` does, and advance the lights and the other actors by `step_s`."""
        previous_row = self._ego_row
        self.update_ego(car, lap_fraction)
        kernels.update_lights(self.actors, self._lane_rows, self._light_states, self._light_phases, step_s)
        self._lamps["shape"] = Shape.GREEN_LAMP - GREEN + self._light_states[self._lamp_indices]
        self.allowed_speed_mps = kernels.compute_allowed_speed_mps(self.actors, self._lane_rows, self._light_states, 0)
        kernels.advance_actors(self.actors, self._lane_rows, self._light_states, step_s)

        contacts = set(np.flatnonzero(kernels.detect_contacts(self.actors)).tolist())
        new_contacts = contacts - self._contacts
        self._contacts = contacts
        collision = COLLISION_NAMES[self.actors[min(new_contacts)]["type"]] if new_contacts else None

        has_entered_zone = previous_row[LaneColumn.TO_ZONE_M] > 0 and self._ego_row[LaneColumn.TO_ZONE_M] == 0
        passed_light = self.light if has_entered_zone else "none"
        if passed_light != "none":
            self.passed_light_count += 1
        return TrafficEvents(collision, ran_red_light=passed_light == "red")

    def find_nearby_vehicles(self, radius_m: float) -> list[tuple[float, float]]:
        """Return the (x_m, z_m) of each other vehicle within `radius_m` of the ego vehicle."""
        ego = self.actors[0]
        others = self.actors[1:]
        is_nearby = np.hypot(others["x_m"] - ego["x_m"], others["z_m"] - ego["z_m"]) < radius_m
        return others[["x_m", "z_m"]][is_nearby & (others["type"] == VEHICLE)].tolist()

    def get_instances(self) -> RecordArray:
        """Return the other actors and the lamps as an array of `INSTANCE_DTYPE`. Each keeps its index between calls."""
        instances: Any = np.empty(len(self.actors) - 1 + len(self._lamps), INSTANCE_DTYPE)
        kernels.fill_instances(self.actors[1:], _CLASS_BY_ACTOR_TYPE, self._lamps, instances)
        return instances

    def _copy_actors(self, car: BicycleModel, lap_fraction: float) -> RecordArray:
        actors = self.actors.view(np.uint8).copy().view(ACTOR)  # NumPy would copy a record array field by field
        self._write_ego(actors[0], car, lap_fraction)
        return actors

    def _write_ego(self, ego: Any, car: BicycleModel, lap_fraction: float) -> FloatArray:
        """Write the state of `car` into the actor `ego`, and return its row of the ego lane."""
        lane = self.lanes[self.ego_lane]
        row_count = len(lane)
        ego["x_m"], ego["z_m"] = car.get_center_m()
        ego["heading_rad"] = car.heading_rad
        ego["speed_mps"] = abs(car.speed_mps)
        ego["lane_start"] = self._lane_starts[self.ego_lane]
        ego["lane_row_count"] = row_count
        ego["station_m"] = lap_fraction * row_count
        return lane[math.floor(lap_fraction * row_count) % row_count]

    def _set_lanes(self, lanes: Sequence[FloatArray]) -> None:
        self.lanes = lanes
        self._lane_rows = np.concatenate(lanes)
        self._lane_starts = np.cumsum([0, *map(len, lanes)])

    def _add_actor(self, rng: np.random.Generator, actor_type: int, shape: Shape, **fields: float) -> Any:
        """Append an actor with a random paint, and return a writable view of it."""
        actor: Any = np.zeros(1, ACTOR)
        actor[["half_length_m", "half_width_m"]] = HALF_EXTENTS_M[shape]
        actor["type"] = actor_type
        actor["shape"] = shape
        actor["paint"] = rng.integers(PAINT_COUNT)
        actor["zone"] = NO_ZONE
        for name, value in fields.items():
            actor[name] = value
        self.actors = np.concatenate([self.actors, actor])
        return self.actors[-1]
