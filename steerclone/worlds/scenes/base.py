"""The interface of a simulated scene: a route, the ground, a renderer and optional traffic."""

import math
from abc import ABC, abstractmethod

import numpy as np

from steerclone.core import geometry
from steerclone.core.arrays import FloatArray
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.vehicle import BicycleModel
from steerclone.worlds.maps.road import Road, RoadPoint
from steerclone.worlds.render.appearance import sample_appearance, sample_weather
from steerclone.worlds.render.mesh import Mesh, Sprites
from steerclone.worlds.render.renderer import Camera, Renderer
from steerclone.worlds.scenario import ALL_WEATHER_NAMES, Scenario
from steerclone.worlds.traffic.manager import TrafficManager

#: The height in meters of the ground under the cameras, and its rise per meter ahead and per meter to the right.
type GroundPlane = tuple[float, float, float]

# Arguments of `Scene.make_rng`.
ROUTE_STREAM = 0
TRAFFIC_STREAM = 1
LANE_CHANGE_STREAM = 2
DAGGER_STREAM = 3

_DEFAULT_MOUNT_ROTATION = UNITY_CAMERA.make_rotation()


class Scene(ABC):
    """A map built for one scenario."""

    scenario: Scenario
    road: Road  #: the route that the ego vehicle must follow
    renderer: Renderer
    keeps_right: bool  #: if true, a flipped frame would show driving on the wrong side

    @abstractmethod
    def compute_edge_distance_m(self, position_m: tuple[float, float], right_m: float, road_point: RoadPoint) -> float:
        """Return the signed distance from a point to the edge of the drivable area, positive outside it.

        The point is given both as (x, z) in `position_m`, and as `right_m` right of `road_point`.
        """

    @abstractmethod
    def get_outline_m(self) -> list[FloatArray]:
        """Return the centerlines of the map, each as (point_count, 2) x and z."""

    @abstractmethod
    def create_traffic(self) -> TrafficManager | None:
        """Return the traffic in its initial state, or None if the task is lane keeping alone."""

    def place_car(self, station_m: float, lane_offset_m: float = 0.0, yaw_rad: float = 0.0) -> BicycleModel:
        """Return a car `lane_offset_m` right of the lane center, rotated by `yaw_rad` about its camera."""
        road_point = self.road.get_point(station_m)
        x_m, z_m = road_point.get_offset_position_m(self.road.get_lane_center_m(road_point) + lane_offset_m)
        return BicycleModel(x_m, z_m, road_point.heading_rad).offset_about_camera(yaw_rad)

    def compute_ground_plane(self, car: BicycleModel, station_m: float) -> GroundPlane:
        """Return the ground plane under `car`, which is near `station_m`. It is flat unless overridden."""
        return 0.0, 0.0, 0.0

    def make_camera(
        self,
        car: BicycleModel,
        ground_plane: GroundPlane,
        camera_index: int = 0,
        mount_rotation: FloatArray = _DEFAULT_MOUNT_ROTATION,
    ) -> Camera:
        """Return the world pose of one of `geometry.CAMERAS`. `mount_rotation` is its (3, 3) rotation on the car."""
        height_m, grade, bank = ground_plane
        body_rotation = geometry.make_rotation(car.heading_rad, -math.atan(grade), -math.atan(bank))
        east_m, down_m, north_m = body_rotation @ (geometry.CAMERA_RIGHT_M[camera_index], -geometry.CAMERA_HEIGHT_M, 0)
        x_m, z_m = car.get_camera_position_m()
        position_m = np.array([x_m + east_m, height_m - down_m, z_m + north_m])
        return Camera(position_m, body_rotation @ mount_rotation, camera_index)

    def make_rng(self, stream: int) -> np.random.Generator:
        """Return a generator seeded by the track, the direction and `stream`."""
        return np.random.default_rng([*self.scenario.track.entropy, 200 + stream, int(self.scenario.reverse)])

    def _create_renderer(
        self, mesh: Mesh, sprites: Sprites, centerline_m: FloatArray, appearance_rng: np.random.Generator
    ) -> Renderer:
        track = self.scenario.track
        weather_name = self.scenario.weather
        has_urban_materials = self.scenario.traffic != "none" or track.type in ("town", "highway", "race")
        appearance = sample_appearance(
            appearance_rng,
            is_unseen=track.is_unseen,
            landscape_index=track.landscape,
            has_urban_materials=has_urban_materials,
        )
        weather_rng = np.random.default_rng([*track.entropy, 1 + ALL_WEATHER_NAMES.index(weather_name)])
        return Renderer(mesh, sprites, centerline_m, appearance, sample_weather(weather_rng, weather_name))
