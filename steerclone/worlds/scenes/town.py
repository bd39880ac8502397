"""The scene of a flat town, with one closed route through its junctions."""

import math
from typing import NamedTuple

import numpy as np

from steerclone.core.arrays import FloatArray
from steerclone.core.types import Command
from steerclone.worlds.maps.road import Road, RoadPoint
from steerclone.worlds.maps.street_graph import StreetGraph, iter_junction_triples
from steerclone.worlds.maps.town_mesh import CurbDistanceField, build_town_mesh, compute_traffic_light_pose
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.scenes.base import ROUTE_STREAM, TRAFFIC_STREAM, Scene
from steerclone.worlds.traffic.kernels import OBSTACLE, SIDEWALK_OFFSET_M
from steerclone.worlds.traffic.lanes import LaneColumn, build_town_lane
from steerclone.worlds.traffic.manager import TrafficLight, TrafficManager


class TrafficDensity(NamedTuple):
    vehicle_count: int
    pedestrian_count: int
    parked_fraction: float  #: of the long streets, that have an obstacle parked on one side


TRAFFIC_DENSITIES = {
    "none": TrafficDensity(0, 0, 0.0),
    "light": TrafficDensity(30, 30, 0.15),
    "dense": TrafficDensity(80, 75, 0.2),
}
TRAFFIC_TOUR_COUNT = 16  # closed routes, which the other vehicles share
MAX_SPAWN_STATION_M = 4000.0  # stations wrap around the tour
SPEED_FACTOR_RANGE = (0.75, 1.05)
PARKING_INSET_M = 0.45  # from the curb to the center of a parked obstacle
JAYWALKING_PROBABILITY = 0.6
CROSSWALK_INDEX = -3  # among the points along a street, which are 1 m apart
MIN_CROSSING_GAP_M = 12.0  # between a pedestrian's crossing and a parked obstacle
LOOKAHEAD_M = 6.0  # of the expert's pure pursuit
CURB_TOLERANCE_M = 0.6  # a wheel may go this far onto the sidewalk
INITIAL_CHOICE_COUNT = 3  # the route starts with this many junctions that need a command


class Town(Scene):
    """A procedurally generated town. With traffic "none" it has no traffic lights or parked obstacles either.

    Attributes:
        tour: The indices of the junctions on the ego vehicle's route.
    """

    keeps_right = True

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self._density = TRAFFIC_DENSITIES[scenario.traffic]
        layout_rng, scenery_rng, appearance_rng = np.random.default_rng(scenario.track.entropy).spawn(3)
        self.street_graph = StreetGraph(
            layout_rng,
            has_traffic_lights=scenario.traffic != "none",
            obstacle_probability=self._density.parked_fraction,
        )
        self._curb_distances = CurbDistanceField(self.street_graph)
        centerlines_m = np.insert(np.concatenate(self.get_outline_m()), 1, 0, axis=1)  # x, height, z
        mesh, sprites = build_town_mesh(scenery_rng, self.street_graph, self._curb_distances)
        self.renderer = self._create_renderer(mesh, sprites, centerlines_m, appearance_rng)

        route_rng = self.make_rng(ROUTE_STREAM)
        tour = self._sample_tour(route_rng)
        while not self._has_initial_choices(tour):
            tour = self._sample_tour(route_rng)
        self.set_route(tour, build_town_lane(self.street_graph, tour))

    def set_route(self, tour: list[int], lane: FloatArray) -> None:
        """Make `tour` the ego vehicle's route. `lane` is its lane, whose first row becomes station 0."""
        self.tour = tour
        self._ego_lane = lane
        zeros = np.zeros(len(lane))
        self.road = Road(
            lane[:, LaneColumn.X],
            lane[:, LaneColumn.Z],
            height_m=zeros,
            bank=zeros,
            half_width_m=zeros + self.street_graph.lane_width_m / 2,
            verge_m=0.0,
            lane_count=1,
            lookahead_m=LOOKAHEAD_M,
        )

    def find_obstacle_station_m(self) -> float | None:
        """Return where the route first starts to pass an obstacle in its own lane, or None if it never does."""
        lane = self._ego_lane
        is_bottleneck = lane[:, LaneColumn.ZONE] >= len(self.street_graph.junctions)
        rows = np.flatnonzero(is_bottleneck & (lane[:, LaneColumn.ARM] == 0) & (lane[:, LaneColumn.TO_ZONE_M] == 0))
        return float(rows[0]) * self.road.sample_spacing_m if len(rows) else None

    def compute_edge_distance_m(self, position_m: tuple[float, float], right_m: float, road_point: RoadPoint) -> float:
        return self._curb_distances.get_distance_m(*position_m) - CURB_TOLERANCE_M

    def get_outline_m(self) -> list[FloatArray]:
        junctions = self.street_graph.junctions
        return [
            np.vstack(
                [junctions[start].center_m, self.street_graph.compute_polyline_m((start, end)), junctions[end].center_m]
            )
            for start, end in self.street_graph.streets
            if start < end  # each street is listed in both directions
        ]

    def create_traffic(self) -> TrafficManager:
        rng = self.make_rng(TRAFFIC_STREAM)
        lanes = [self._ego_lane]
        if self._density.vehicle_count:
            lanes += [build_town_lane(self.street_graph, self._sample_tour(rng)) for _ in range(TRAFFIC_TOUR_COUNT)]
        traffic = TrafficManager(lanes, self._create_traffic_lights())
        traffic.update_ego(self.place_car(0.0), 0.0)
        self._add_obstacles(traffic, rng)
        self._add_vehicles(traffic, rng)
        self._add_pedestrians(traffic, rng)
        return traffic

    def _create_traffic_lights(self) -> list[TrafficLight]:
        return [
            TrafficLight(junction_index, arm, *compute_traffic_light_pose(self.street_graph, junction, neighbor_index))
            for junction_index, junction in enumerate(self.street_graph.junctions)
            if junction.has_traffic_lights
            for arm, neighbor_index in enumerate(junction.arms)
        ]

    def _add_obstacles(self, traffic: TrafficManager, rng: np.random.Generator) -> None:
        for street, station_m in self.street_graph.obstacle_stations_m.items():
            parking_line_m = self.street_graph.compute_polyline_m(
                street, self.street_graph.lane_width_m - PARKING_INSET_M
            )
            position_m, next_position_m = parking_line_m[round(station_m) :][:2]
            traffic.add_obstacle(rng, position_m[0], position_m[1], math.atan2(*(next_position_m - position_m)))

    def _add_vehicles(self, traffic: TrafficManager, rng: np.random.Generator) -> None:
        vehicle_count = 0
        while vehicle_count < self._density.vehicle_count:
            lane_index = 1 + int(rng.integers(TRAFFIC_TOUR_COUNT))  # lane 0 is the ego vehicle's
            station_m = rng.uniform(0, MAX_SPAWN_STATION_M)
            if traffic.add_vehicle(rng, lane_index, station_m, speed_factor=rng.uniform(*SPEED_FACTOR_RANGE)):
                vehicle_count += 1

    def _add_pedestrians(self, traffic: TrafficManager, rng: np.random.Generator) -> None:
        obstacles = traffic.actors[traffic.actors["type"] == OBSTACLE]
        sidewalk_offset_m = self.street_graph.lane_width_m + SIDEWALK_OFFSET_M
        pedestrian_count = 0
        while pedestrian_count < self._density.pedestrian_count:
            street = self._sample_street(rng)
            right_sidewalk_m = self.street_graph.compute_polyline_m(street, sidewalk_offset_m)
            left_sidewalk_m = self.street_graph.compute_polyline_m(street, -sidewalk_offset_m)
            is_jaywalking = rng.random() < JAYWALKING_PROBABILITY
            point_index = rng.integers(len(right_sidewalk_m)) if is_jaywalking else CROSSWALK_INDEX
            start_m = right_sidewalk_m[point_index]
            gaps_m = np.hypot(obstacles["x_m"] - start_m[0], obstacles["z_m"] - start_m[1])
            if (gaps_m > MIN_CROSSING_GAP_M).all():
                traffic.add_pedestrian(rng, start_m, left_sidewalk_m[point_index])
                pedestrian_count += 1

    def _sample_street(self, rng: np.random.Generator) -> tuple[int, int]:
        return self.street_graph.streets[rng.integers(len(self.street_graph.streets))]

    def _sample_tour(self, rng: np.random.Generator) -> list[int]:
        return self.street_graph.sample_route(rng, self._sample_street(rng))

    def _has_initial_choices(self, tour: list[int]) -> bool:
        commands = [
            self.street_graph.junctions[junction_index].get_command(previous_index, next_index)
            for previous_index, junction_index, next_index in iter_junction_triples(tour)
        ]
        return Command.FOLLOW not in commands[:INITIAL_CHOICE_COUNT]
