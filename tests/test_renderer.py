"""The renderer's geometry, ground truth and shadows, on a flat plane."""

import cv2
import numpy as np
import pytest

from steerclone.core import geometry
from steerclone.core.camera import UNITY_CAMERA
from steerclone.core.semantics import SemanticClass
from steerclone.core.warp import CameraPoses, InputCrop, ViewSynthesizer
from steerclone.worlds.render.appearance import sample_appearance
from steerclone.worlds.render.materials import Material
from steerclone.worlds.render.mesh import Sprites, build_strip
from steerclone.worlds.render.renderer import Camera, Renderer
from steerclone.worlds.render.weather import Weather


def make_plane_renderer(tree_position_m=(400.0, 0, 400)):
    """Return a renderer of a level asphalt plane with one tree, by default a distant one, and the sun in the south."""
    west_edge = np.array([(-500, 0, z, -500, z) for z in (-500, 500)], float)
    east_edge = np.array([(500, 0, z, 500, z) for z in (-500, 500)], float)
    mesh = build_strip(west_edge, east_edge, Material.ROAD)
    trees = Sprites(np.array([tree_position_m]), np.array([(5.0, 8.0)]), np.array([Material.BROADLEAF]))
    appearance = sample_appearance(np.random.default_rng(0), is_unseen=True)
    return Renderer(mesh, trees, np.zeros((1, 3)), appearance, Weather(sun_heading_deg=180))


def make_camera(right_m=0.0, forward_m=0.0, yaw_rad=0.0):
    position_m = np.array([right_m, geometry.CAMERA_HEIGHT_M, forward_m])
    return Camera(position_m, geometry.make_rotation(yaw_rad) @ UNITY_CAMERA.make_rotation())


def blur_image(image):
    return cv2.blur(image, (3, 3))


def test_depth_and_horizon_match_the_unity_camera():
    output = make_plane_renderer().render(make_camera())
    rows = np.arange(64, 130)
    pixels = np.column_stack([np.full(len(rows), 160), rows, np.ones(len(rows))])
    ray_slopes = pixels @ np.linalg.inv(UNITY_CAMERA.intrinsics).T @ UNITY_CAMERA.make_rotation()[1]
    depth_m = output.get_depth_m()
    classes = output.get_classes()
    assert depth_m[rows, 160] == pytest.approx(geometry.CAMERA_HEIGHT_M / ray_slopes, rel=1e-3)
    assert np.argmax(classes[:, 160] == SemanticClass.ROAD) == geometry.HORIZON_ROW
    assert classes[159, 160] == SemanticClass.HOOD
    assert depth_m[0, 0] == np.inf


def test_warped_frame_matches_a_rendered_frame():
    renderer = make_plane_renderer()
    homographies = ViewSynthesizer(
        CameraPoses(np.array([0.3]), np.array([0.05])), np.array([0]), InputCrop(), UNITY_CAMERA
    )
    warped = homographies.warp_frame(0, renderer.render(make_camera()).frame)
    rendered = renderer.render(make_camera(right_m=0.3, yaw_rad=0.05)).frame
    region = np.s_[100:130, 80:240]
    assert np.corrcoef(blur_image(warped)[region].ravel(), blur_image(rendered)[region].ravel())[0, 1] > 0.9


def test_optical_flow_maps_a_frame_onto_the_next():
    renderer = make_plane_renderer()
    previous = renderer.render(make_camera())
    current = renderer.render(make_camera(right_m=0.05, forward_m=0.2, yaw_rad=0.02))
    source_pixels = np.dstack(np.mgrid[:160, :320][::-1]).astype(np.float32) - current.compute_flow_px(previous)
    warped = cv2.remap(previous.frame, source_pixels, None, cv2.INTER_LINEAR)

    def compute_error(frame):
        return cv2.absdiff(blur_image(frame), blur_image(current.frame))[95:130, 40:280].mean()

    assert compute_error(warped) < 0.4 * compute_error(previous.frame)


def test_tree_casts_a_shadow_away_from_the_sun():
    shadowed = make_plane_renderer(tree_position_m=(0, 0, -1.0)).render(make_camera()).frame
    sunlit = make_plane_renderer().render(make_camera()).frame
    region = np.s_[85:105, 140:180]
    assert shadowed[region].mean() < 0.7 * sunlit[region].mean()
