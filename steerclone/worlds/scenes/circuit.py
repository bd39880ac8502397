"""The scene of a closed road on hilly terrain: the gentle, hard, race and highway track types."""

import math
from dataclasses import replace

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.maps.circuit_layout import CIRCUIT_CONFIGS, generate_road
from steerclone.worlds.maps.road import RoadPoint
from steerclone.worlds.maps.roadside import NO_BARRIER, Roadside
from steerclone.worlds.maps.terrain import Terrain
from steerclone.worlds.maps.varied_layout import RoadStyle, sample_circuit_config
from steerclone.worlds.maps.varied_roadside import VariedRoadside
from steerclone.worlds.render.mesh import Mesh, Sprites
from steerclone.worlds.scenario import Scenario
from steerclone.worlds.scenes.base import TRAFFIC_STREAM, GroundPlane, Scene
from steerclone.worlds.traffic.lanes import build_circuit_lane
from steerclone.worlds.traffic.manager import TrafficManager

VEHICLE_SPACINGS_M = {"none": math.inf, "light": 130.0, "dense": 55.0}  # length of lane per other vehicle
MIN_VEHICLE_GAP_M = 14.0  # at the start of an episode
SPEED_FACTOR_RANGE = (0.55, 0.95)  # below 1, so that the ego vehicle catches up
CIRCUIT_LIMIT_MPS = 20 * geometry.MPS_PER_MPH
HIGHWAY_LIMIT_MPS = 25 * geometry.MPS_PER_MPH
REAR_SAMPLE_M = 0.5  # the grade is measured from this far behind the car's origin
BRIDGE_MARGIN_M = 1.0  # the road surface extends this far past the verge, which keeps the wheels on a bridge
MAX_OPEN_GROUND_M = 6.0  # beyond the verge
MAX_OPEN_GROUND_RISE_M = 3.0  # a higher bank or a deeper drop leaves only the shelf beside the road


class Circuit(Scene):
    """A procedurally generated circuit with its roadside and terrain."""

    def __init__(self, scenario: Scenario, roadside: Roadside | None = None) -> None:
        """Build the scenario's circuit, or the terrain around `roadside`, whose road then replaces the track's."""
        self.scenario = scenario
        layout_rng, scenery_rng, appearance_rng = np.random.default_rng(scenario.track.entropy).spawn(3)
        self._roadside = roadside or _generate_roadside(scenario.track.type, layout_rng, scenery_rng)
        forward_road = self._roadside.road
        if scenario.track.type == "race":  # as in TORCS, the car has left the road when its center passes the edge
            forward_road = replace(forward_road, verge_m=geometry.HALF_WIDTH_M)
        self.road = forward_road.reverse_direction() if scenario.reverse else forward_road
        self.keeps_right = forward_road.has_two_lanes
        self._terrain = Terrain(scenery_rng, self._roadside)
        road_mesh, road_sprites = self._roadside.build_geometry()
        terrain_mesh, terrain_sprites = self._terrain.build_geometry()
        self.renderer = self._create_renderer(
            Mesh.from_meshes([road_mesh, terrain_mesh]),
            Sprites.from_groups([road_sprites, terrain_sprites]),
            self._roadside.compute_polyline(0.0)[:, :3],
            appearance_rng,
        )

    def compute_edge_distance_m(self, position_m: tuple[float, float], right_m: float, road_point: RoadPoint) -> float:
        return abs(right_m) - road_point.half_width_m - self.road.verge_m

    def get_outline_m(self) -> list[FloatArray]:
        return [self.road.get_outline_m()]

    def create_traffic(self) -> TrafficManager | None:
        """Return slower vehicles to follow and, on a two-lane road, oncoming ones.

        A highway always has a traffic manager, even with no other vehicle, because lane changes need one.
        """
        road = self.road
        is_highway = road.lane_count > 2
        if self.scenario.traffic == "none" and not is_highway:
            return None
        rng = self.make_rng(TRAFFIC_STREAM)
        lanes = self._build_lanes()
        traffic = TrafficManager(lanes)
        if is_highway:
            traffic.ego_lane = int(rng.integers(road.lane_count))
        traffic.update_ego(self.place_car(0.0), 0.0)
        for _ in range(round(len(lanes) * road.length_m / VEHICLE_SPACINGS_M[self.scenario.traffic])):
            traffic.add_vehicle(
                rng,
                lane_index=int(rng.integers(len(lanes))),
                station_m=rng.uniform(0, road.length_m),
                speed_factor=rng.uniform(*SPEED_FACTOR_RANGE),
                min_gap_m=MIN_VEHICLE_GAP_M,
            )
        return traffic

    def compute_clearance_m(self, station_m: float, *, is_right_side: bool) -> float:
        """Return the width of the ground beyond one verge on which a car can stand, before a barrier or a slope."""
        roadside = self._roadside
        is_reversed = self.scenario.reverse  # the roadside is built for the forward direction
        segment_index = round((-station_m if is_reversed else station_m) / self.road.length_m * roadside.segment_count)
        nearby_indices = np.arange(segment_index - 5, segment_index + 6) % roadside.segment_count
        profile = roadside.profiles[1 if is_right_side != is_reversed else -1]
        if (profile.barrier[nearby_indices] != NO_BARRIER).any():
            return 0.0
        is_flat = np.abs(profile.slope_height_m[nearby_indices]) < MAX_OPEN_GROUND_RISE_M
        return float(np.where(is_flat, MAX_OPEN_GROUND_M, profile.level_width_m[nearby_indices]).min())

    def compute_ground_plane(self, car: BicycleModel, station_m: float) -> GroundPlane:
        """Fit the plane to the ground 1 m to each side of the camera, and at one point behind the car."""
        sin = math.sin(car.heading_rad)
        cos = math.cos(car.heading_rad)
        x_m, z_m = car.get_camera_position_m()
        camera_station_m = station_m + geometry.CAMERA_AHEAD_M
        left_height_m = self._compute_height_m(x_m - cos, z_m + sin, camera_station_m)
        right_height_m = self._compute_height_m(x_m + cos, z_m - sin, camera_station_m)
        rear_height_m = self._compute_height_m(
            car.x_m - REAR_SAMPLE_M * sin, car.z_m - REAR_SAMPLE_M * cos, station_m - REAR_SAMPLE_M
        )
        height_m = (left_height_m + right_height_m) / 2
        grade = (height_m - rear_height_m) / (geometry.CAMERA_AHEAD_M + REAR_SAMPLE_M)
        bank = (right_height_m - left_height_m) / 2
        return height_m, grade, bank

    def _build_lanes(self) -> list[FloatArray]:
        """Return the lanes from left to right, except that an oncoming lane comes last."""
        road = self.road
        centers_m = [road.half_width_m * ((2 * index + 1) / road.lane_count - 1) for index in range(road.lane_count)]
        if road.has_two_lanes:
            left_center_m, right_center_m = centers_m
            return [
                build_circuit_lane(road, right_center_m, CIRCUIT_LIMIT_MPS),
                build_circuit_lane(road, left_center_m, CIRCUIT_LIMIT_MPS, is_oncoming=True),
            ]
        limit_mps = CIRCUIT_LIMIT_MPS if road.lane_count == 1 else HIGHWAY_LIMIT_MPS
        return [build_circuit_lane(road, center_m, limit_mps) for center_m in centers_m]

    def _compute_height_m(self, x_m: float, z_m: float, station_hint_m: float) -> float:
        _, right_m, road_point = self.road.project_point(x_m, z_m, station_hint_m)
        if abs(right_m) < road_point.half_width_m + self._roadside.road.verge_m + BRIDGE_MARGIN_M:
            return road_point.height_m + right_m * road_point.bank
        return self._terrain.get_height_m(x_m, z_m)


def _generate_roadside(track_type: str, layout_rng: np.random.Generator, scenery_rng: np.random.Generator) -> Roadside:
    if track_type == "race":
        road = generate_road(layout_rng, sample_circuit_config(layout_rng, RoadStyle.RACE))
        return VariedRoadside(scenery_rng, road, is_marked=True)
    return Roadside(scenery_rng, generate_road(layout_rng, CIRCUIT_CONFIGS[track_type]))
