"""Traffic rules and actor motion, compiled by numba. The expert takes its target speed from the same rules.

A vehicle's target speed depends on positions and not on velocities, so a policy can learn it from a single frame.

Throughout, `actors` is an array of `ACTOR`, `lanes` is every lane's rows concatenated (see `LaneColumn`), and `lights`
is the (zone_count, arm_count) array of light states.

The kernels share helpers and constants, and numba's cache detects changes only in a kernel's own file, so they stay in
one file.
"""

import math

import numpy as np
from numba import njit

from steerclone.core.arrays import BoolArray, FloatArray, IntArray, RecordArray
from steerclone.worlds.traffic.lanes import DECELERATION_MPS2, NO_ZONE, LaneColumn

# Every fast-math flag except "ninf" and "nnan": infinity means "no obstacle" and "no zone" here, and under those two
# flags any arithmetic on it is undefined.
compile_kernel = njit(
    cache=True, fastmath={"nsz", "arcp", "contract", "afn", "reassoc"}, nogil=True, error_model="numpy"
)

#: A vehicle, pedestrian or obstacle. Index 0 of an array of actors is the ego vehicle.
ACTOR = np.dtype(
    [
        ("x_m", "f8"),
        ("z_m", "f8"),
        ("height_m", "f8"),
        ("heading_rad", "f8"),
        ("grade", "f8"),  # rise per meter ahead
        ("speed_mps", "f8"),
        ("half_length_m", "f8"),
        ("half_width_m", "f8"),
        ("station_m", "f8"),  # along a vehicle's lane or a pedestrian's crossing
        ("speed_factor", "f8"),  # multiplies the speed limit or the walking speed
        ("wait_time_s", "f8"),  # a pedestrian starts to cross when this is no longer negative
        ("crossing_length_m", "f8"),
        ("type", "i8"),
        ("shape", "i8"),
        ("paint", "i8"),
        ("lane_start", "i8"),  # index in `lanes` of the first row of the actor's lane
        ("lane_row_count", "i8"),
        ("zone", "i8"),  # the conflict zone that the vehicle has reserved, or NO_ZONE
        ("arm", "i8"),
    ]
)
# Plain integers, because numba cannot index an array with an enum.
VEHICLE, PEDESTRIAN, OBSTACLE, DESPAWNED = range(4)
UNLIT, GREEN, AMBER, RED = range(4)
X, Z, _, LIMIT_MPS, ZONE, ARM, TO_ZONE_M, TO_EXIT_M, _ = map(int, LaneColumn)

SENSING_RANGE_M = 40  # along a vehicle's lane
STOPPING_GAP_M = 3.0  # between a stopped vehicle and the actor ahead
STOP_LINE_GAP_M = 4.0  # between a stopped vehicle's center and the stop line
CORRIDOR_HALF_WIDTH_M = 1.2  # an actor this close to a lane's centerline blocks it
MAX_INFLUENCE_M = 4.0  # no actor whose center is farther from a lane blocks it
MAX_ACCELERATION_MPS2 = 2.5
MAX_BRAKING_MPS2 = 8.0
STANDSTILL_MPS = 0.3

RESERVATION_RANGE_M = 5.5  # short, so that other vehicles almost stop where they must yield
EGO_RESERVATION_RANGE_M = 26.0
QUEUE_SPACING_M = 8.0  # between the centers of stopped vehicles
HALF_FIELD_OF_VIEW_RAD = math.radians(48)  # of the camera, less a margin

PEDESTRIAN_MARGIN_M = 4.0  # a pedestrian in the road this close to a lane's centerline may step onto it
#: The ego vehicle's camera is this far behind its bumper, and a pedestrian in between is not yet alongside.
EGO_PEDESTRIAN_OVERLAP_M = 1.2
SIDEWALK_OFFSET_M = 1.1  # from the curb to where pedestrians wait
WALKING_SPEED_MPS = 1.4

MIN_GREEN_S = 4.0
MAX_GREEN_S = 11.0
AMBER_S = 2.0
ALL_RED_S = 0.7
DETECTOR_RANGE_M = 13.0  # a traffic light detects vehicles this far before its stop line

DESPAWN_TIMEOUT_S = 60.0  # longer than any red light, so only a gridlocked vehicle is despawned
RESPAWN_STRIDE_M = 37  # along the lane, between successive respawn attempts
SPAWN_GAP_M = 8  # from other actors
SPAWN_ZONE_GAP_M = 5  # before a conflict zone
HIDDEN_HEIGHT_M = -1e4  # despawned actors are rendered below the ground, which keeps instance indices stable


@compile_kernel
def _get_row_index(actor: np.void, ahead_m: float) -> int:
    return actor["lane_start"] + math.floor(actor["station_m"] + ahead_m) % actor["lane_row_count"]


@compile_kernel
def _compute_approach_speed_mps(gap_m: float) -> float:
    """Return the highest speed from which a vehicle stops smoothly within `gap_m`."""
    return min(math.sqrt(2 * DECELERATION_MPS2 * max(gap_m, 0.0)), 1.5 * max(gap_m, 0.0))


@compile_kernel
def _get_path_m(vehicle: np.void, lanes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the x and the z of the next SENSING_RANGE_M rows of a vehicle's lane."""
    path_m = np.empty((2, SENSING_RANGE_M))
    row_index = _get_row_index(vehicle, 1)
    for row_offset in range(SENSING_RANGE_M):
        path_m[0, row_offset] = lanes[row_index, X]
        path_m[1, row_offset] = lanes[row_index, Z]
        row_index += 1
        if row_index == vehicle["lane_start"] + vehicle["lane_row_count"]:
            row_index = vehicle["lane_start"]
    return path_m[0], path_m[1]


@compile_kernel
def _get_bounds_m(coordinates_m: FloatArray) -> tuple[float, float]:
    """Return the minimum and the maximum. Unlike the array's own methods, this does not test for NaN."""
    min_m = max_m = coordinates_m[0]
    for coordinate_m in coordinates_m:
        min_m = min(min_m, coordinate_m)
        max_m = max(max_m, coordinate_m)
    return min_m, max_m


@compile_kernel
def compute_gaps_m(actors: RecordArray, lanes: FloatArray, index: int) -> tuple[float, float]:
    """Return the distances from a vehicle's bumper to the first actor in its lane, and to the first stationary one.

    Each is infinite if there is no such actor within `SENSING_RANGE_M`.
    """
    vehicle = actors[index]
    pedestrian_overlap_m = EGO_PEDESTRIAN_OVERLAP_M if index == 0 else 0.0
    path_x_m, path_z_m = _get_path_m(vehicle, lanes)
    min_x_m, max_x_m = _get_bounds_m(path_x_m)
    min_z_m, max_z_m = _get_bounds_m(path_z_m)
    min_gap_m = math.inf
    min_stationary_gap_m = math.inf
    for other_index in range(len(actors)):
        other = actors[other_index]
        x_m = other["x_m"]
        z_m = other["z_m"]
        outside_m = max(min_x_m - x_m, x_m - max_x_m, min_z_m - z_m, z_m - max_z_m)
        if outside_m > MAX_INFLUENCE_M or other_index == index or other["type"] == DESPAWNED:
            continue
        is_pedestrian = other["type"] == PEDESTRIAN
        if is_pedestrian and not 0.4 < other["station_m"] < other["crossing_length_m"] - 0.4:
            continue  # on the sidewalk
        sin = math.sin(other["heading_rad"])
        cos = math.cos(other["heading_rad"])
        gap_m = math.inf
        min_distance_m = PEDESTRIAN_MARGIN_M
        for row_offset in range(SENSING_RANGE_M):
            east_m = path_x_m[row_offset] - x_m
            north_m = path_z_m[row_offset] - z_m
            if is_pedestrian:
                distance_m = math.sqrt(east_m**2 + north_m**2)
                if distance_m < min_distance_m:
                    gap_m = row_offset + 1.0
                    min_distance_m = distance_m
                continue
            lateral_m = abs(east_m * cos - north_m * sin) - other["half_width_m"]
            longitudinal_m = abs(east_m * sin + north_m * cos) - other["half_length_m"]
            if max(lateral_m, 0.0) ** 2 + max(longitudinal_m, 0.0) ** 2 < CORRIDOR_HALF_WIDTH_M**2:
                gap_m = row_offset + 1.0 + (max(longitudinal_m, 0.0) if lateral_m < 0 else 0.6)
                break
        gap_m -= vehicle["station_m"] % 1 + vehicle["half_length_m"]
        if gap_m > (-pedestrian_overlap_m if is_pedestrian else -1.0):  # otherwise the actor is already alongside
            min_gap_m = min(min_gap_m, gap_m)
            if other["speed_mps"] < 1 and not is_pedestrian:
                min_stationary_gap_m = min(min_stationary_gap_m, gap_m)
    return min_gap_m, min_stationary_gap_m


@compile_kernel
def _is_reserved_by_other_arm(actors: RecordArray, zone: int, arm: int) -> bool:
    for other in actors:  # noqa: SIM110 (numba has no generator expressions)
        if other["zone"] == zone and other["arm"] != arm and other["type"] == VEHICLE:
            return True
    return False


@compile_kernel
def _get_exit_row(vehicle: np.void, lanes: FloatArray) -> FloatArray:
    """Return the first row after the conflict zone that the vehicle is in or is approaching."""
    return lanes[_get_row_index(vehicle, lanes[_get_row_index(vehicle, 0), TO_EXIT_M])]


@compile_kernel
def _has_room_after_zone(actors: RecordArray, lanes: FloatArray, index: int) -> bool:
    """Return whether a vehicle would be clear of its next zone if all those ahead queued at the zone after it.

    A vehicle that stops inside a zone blocks the other arms, and two such vehicles can block each other.
    """
    exit_row = _get_exit_row(actors[index], lanes)
    queued_count = 0
    for other in actors:
        if other["type"] != VEHICLE:
            continue
        row = lanes[_get_row_index(other, 0)]
        is_queued = row[TO_ZONE_M] > 0 and row[ZONE] == exit_row[ZONE] and row[ARM] == exit_row[ARM]
        if not is_queued and other["zone"] != NO_ZONE:
            row = _get_exit_row(other, lanes)
            is_queued = row[ZONE] == exit_row[ZONE] and row[ARM] == exit_row[ARM]
        queued_count += is_queued
    return queued_count * QUEUE_SPACING_M <= max(exit_row[TO_ZONE_M] - STOP_LINE_GAP_M, 0.0)


@compile_kernel
def compute_allowed_speed_mps(actors: RecordArray, lanes: FloatArray, lights: IntArray, index: int) -> float:
    """Return the speed that the rules allow a vehicle, and update its reservation of the next conflict zone."""
    vehicle = actors[index]
    row = lanes[_get_row_index(vehicle, 0)]
    gap_m, stationary_gap_m = compute_gaps_m(actors, lanes, index)
    speed_mps = min(row[LIMIT_MPS] * vehicle["speed_factor"], _compute_approach_speed_mps(gap_m - STOPPING_GAP_M))
    zone = int(row[ZONE])
    arm = int(row[ARM])
    to_zone_m = row[TO_ZONE_M] - vehicle["station_m"] % 1
    had_reservation = vehicle["zone"] == zone
    vehicle["zone"] = NO_ZONE
    vehicle["arm"] = arm
    if zone == NO_ZONE:
        return speed_mps
    if row[TO_ZONE_M] == 0:
        vehicle["zone"] = zone
        return speed_mps

    light = lights[zone, arm]
    can_enter = light in (UNLIT, GREEN) and (had_reservation or not _is_reserved_by_other_arm(actors, zone, arm))
    if index != 0 and can_enter and not had_reservation:
        ego_row = lanes[_get_row_index(actors[0], 0)]
        ego_has_priority = (
            light == UNLIT
            and ego_row[ZONE] == zone
            and ego_row[ARM] != arm
            and ego_row[TO_ZONE_M] < EGO_RESERVATION_RANGE_M
        )
        if ego_has_priority:  # unless the ego vehicle is queued behind another actor
            ego_has_priority = compute_gaps_m(actors, lanes, 0)[0] > ego_row[TO_ZONE_M]
        is_exit_clear = stationary_gap_m > row[TO_EXIT_M] + 3
        can_enter = is_exit_clear and not ego_has_priority and (light == GREEN or to_zone_m < RESERVATION_RANGE_M)
        can_enter = can_enter and _has_room_after_zone(actors, lanes, index)
    reservation_range_m = EGO_RESERVATION_RANGE_M if index == 0 else 2 * RESERVATION_RANGE_M
    if can_enter and gap_m > to_zone_m - 3 and to_zone_m < reservation_range_m:
        vehicle["zone"] = zone
    return speed_mps if can_enter else min(speed_mps, _compute_approach_speed_mps(to_zone_m - STOP_LINE_GAP_M))


@compile_kernel
def compute_visible_speed_mps(
    actors: RecordArray, lanes: FloatArray, lights: IntArray, camera_x_m: float, camera_z_m: float
) -> float:
    """Return the speed that the rules allow the ego vehicle among only the actors in its camera's field of view.

    It modifies `actors`, so pass a copy.
    """
    heading_rad = actors[0]["heading_rad"]
    for index in range(1, len(actors)):
        other = actors[index]
        is_visible = False
        for end_m in (-other["half_length_m"], other["half_length_m"]):
            east_m = other["x_m"] + end_m * math.sin(other["heading_rad"]) - camera_x_m
            north_m = other["z_m"] + end_m * math.cos(other["heading_rad"]) - camera_z_m
            ahead_m = east_m * math.sin(heading_rad) + north_m * math.cos(heading_rad)
            right_m = east_m * math.cos(heading_rad) - north_m * math.sin(heading_rad)
            is_visible |= abs(right_m) - other["half_width_m"] < ahead_m * math.tan(HALF_FIELD_OF_VIEW_RAD)
        if not is_visible:
            other["type"] = DESPAWNED
    return compute_allowed_speed_mps(actors, lanes, lights, 0)


@compile_kernel
def update_lights(actors: RecordArray, lanes: FloatArray, lights: IntArray, phases: FloatArray, step_s: float) -> None:
    """Advance the traffic lights, which serve one arm of a junction at a time.

    A green phase ends early if its arm is empty and another is not. The next arm with a vehicle is served next.
    `phases` is (zone_count, 2): the arm being served, and the seconds since its phase began.
    """
    is_occupied = np.zeros(lights.shape, np.bool_)
    for actor in actors:
        if actor["type"] == VEHICLE:
            row = lanes[_get_row_index(actor, 0)]
            if 0 < row[TO_ZONE_M] < DETECTOR_RANGE_M:
                is_occupied[int(row[ZONE]), int(row[ARM])] = True
    for zone in range(len(lights)):
        if lights[zone, 0] == UNLIT:
            continue
        arm = int(phases[zone, 0])
        arm_count = int(np.count_nonzero(lights[zone]))
        elapsed_s = phases[zone, 1] + step_s
        if MIN_GREEN_S < elapsed_s < MAX_GREEN_S and not is_occupied[zone, arm] and is_occupied[zone].any():
            elapsed_s = MAX_GREEN_S
        if elapsed_s > MAX_GREEN_S + AMBER_S + ALL_RED_S:
            next_offset = 1
            for offset in range(arm_count - 1, 0, -1):
                if is_occupied[zone, (arm + offset) % arm_count]:
                    next_offset = offset
            arm = (arm + next_offset) % arm_count
            elapsed_s = 0.0
        phases[zone, 0] = arm
        phases[zone, 1] = elapsed_s
        if elapsed_s < MAX_GREEN_S:
            lights[zone, arm] = GREEN
        elif elapsed_s < MAX_GREEN_S + AMBER_S:
            lights[zone, arm] = AMBER
        else:
            lights[zone, arm] = RED


@compile_kernel
def update_pose(vehicle: np.void, lanes: FloatArray) -> None:
    """Set a vehicle's pose from its station, with an axle on the lane 1 m behind and 1 m ahead of its center."""
    fraction = vehicle["station_m"] % 1
    rear = np.empty(3)
    front = np.empty(3)
    for axis in range(3):
        rear[axis] = (
            lanes[_get_row_index(vehicle, -1), axis] * (1 - fraction)
            + lanes[_get_row_index(vehicle, 0), axis] * fraction
        )
        front[axis] = (
            lanes[_get_row_index(vehicle, 1), axis] * (1 - fraction)
            + lanes[_get_row_index(vehicle, 2), axis] * fraction
        )
    vehicle["x_m"] = (rear[0] + front[0]) / 2
    vehicle["z_m"] = (rear[1] + front[1]) / 2
    vehicle["height_m"] = (rear[2] + front[2]) / 2
    vehicle["heading_rad"] = math.atan2(front[0] - rear[0], front[1] - rear[1])
    vehicle["grade"] = (front[2] - rear[2]) / 2


@compile_kernel
def _compute_clearance_m(actor: np.void, x_m: float, z_m: float) -> float:
    """Return the distance from a point to an actor's bounding rectangle."""
    sin = math.sin(actor["heading_rad"])
    cos = math.cos(actor["heading_rad"])
    east_m = x_m - actor["x_m"]
    north_m = z_m - actor["z_m"]
    return math.hypot(
        max(abs(east_m * cos - north_m * sin) - actor["half_width_m"], 0.0),
        max(abs(east_m * sin + north_m * cos) - actor["half_length_m"], 0.0),
    )


@compile_kernel
def _advance_pedestrian(actors: RecordArray, index: int, step_s: float) -> None:
    """Wait on the sidewalk, cross once every vehicle could stop in time, and later cross back."""
    pedestrian = actors[index]
    pedestrian["wait_time_s"] += step_s
    if pedestrian["wait_time_s"] < 0:
        return
    stride_m = WALKING_SPEED_MPS * pedestrian["speed_factor"] * step_s
    sin = math.sin(pedestrian["heading_rad"])
    cos = math.cos(pedestrian["heading_rad"])
    pedestrian["speed_mps"] = 0.0
    for other in actors:
        x_m = pedestrian["x_m"]
        z_m = pedestrian["z_m"]
        min_clearance_m = 4 + 1.8 * other["speed_mps"]
        distance_m = max(abs(other["x_m"] - x_m), abs(other["z_m"] - z_m))  # a lower bound, and cheap
        if distance_m > min_clearance_m + MAX_INFLUENCE_M or other["type"] != VEHICLE:
            continue
        clearance_m = _compute_clearance_m(other, x_m + stride_m * sin, z_m + stride_m * cos)
        if not pedestrian["station_m"] and clearance_m < min_clearance_m:
            return
        if pedestrian["station_m"] and clearance_m < min(0.5, _compute_clearance_m(other, x_m, z_m)):
            # Turn back to avoid a deadlock: the vehicle that blocks the crossing may be waiting for this pedestrian.
            pedestrian["station_m"] = pedestrian["crossing_length_m"] - pedestrian["station_m"]
            pedestrian["heading_rad"] += math.pi
            return
    pedestrian["x_m"] += stride_m * sin
    pedestrian["z_m"] += stride_m * cos
    pedestrian["station_m"] += stride_m
    pedestrian["speed_mps"] = stride_m / step_s
    if pedestrian["station_m"] >= pedestrian["crossing_length_m"]:
        pedestrian["station_m"] = 0.0
        pedestrian["speed_mps"] = 0.0
        pedestrian["heading_rad"] += math.pi
        # A pseudorandom pause of 8 to 38 s, which needs no generator.
        pedestrian["wait_time_s"] = -8 - 30 * ((pedestrian["wait_time_s"] * 7.3 + index * 0.618) % 1)


@compile_kernel
def _try_respawn(actors: RecordArray, lanes: FloatArray, index: int) -> None:
    """Move a despawned vehicle along its lane, and respawn it if that position is clear and far from the ego."""
    vehicle = actors[index]
    vehicle["station_m"] += RESPAWN_STRIDE_M
    update_pose(vehicle, lanes)
    for other_index in range(len(actors)):
        clearance_m = _compute_clearance_m(actors[other_index], vehicle["x_m"], vehicle["z_m"])
        min_clearance_m = 2 * SENSING_RANGE_M if other_index == 0 else SPAWN_GAP_M
        if actors[other_index]["type"] != DESPAWNED and clearance_m < min_clearance_m:
            return
    if lanes[_get_row_index(vehicle, 0), TO_ZONE_M] > SPAWN_ZONE_GAP_M:
        vehicle["type"] = VEHICLE
        vehicle["wait_time_s"] = 0.0
        vehicle["zone"] = NO_ZONE


@compile_kernel
def advance_actors(actors: RecordArray, lanes: FloatArray, lights: IntArray, step_s: float) -> None:
    """Advance every actor except the ego vehicle by `step_s`."""
    for index in range(1, len(actors)):
        actor = actors[index]
        if actor["type"] == PEDESTRIAN:
            _advance_pedestrian(actors, index, step_s)
        elif actor["type"] == VEHICLE:
            error_mps = compute_allowed_speed_mps(actors, lanes, lights, index) - actor["speed_mps"]
            actor["speed_mps"] += min(max(error_mps, -MAX_BRAKING_MPS2 * step_s), MAX_ACCELERATION_MPS2 * step_s)
            actor["station_m"] += actor["speed_mps"] * step_s
            actor["wait_time_s"] = actor["wait_time_s"] + step_s if actor["speed_mps"] < STANDSTILL_MPS else 0.0
            update_pose(actor, lanes)
            if actor["wait_time_s"] > DESPAWN_TIMEOUT_S:
                actor["type"] = DESPAWNED
        elif actor["type"] == DESPAWNED and actor["lane_row_count"]:
            _try_respawn(actors, lanes, index)


@compile_kernel
def fill_instances(actors: RecordArray, classes: IntArray, lamps: FloatArray, instances: RecordArray) -> None:
    """Write `actors` and then `lamps` into the renderer's `instances`. `classes` maps actor type to semantic class."""
    for index in range(len(actors)):
        actor = actors[index]
        instance = instances[index]
        instance["x_m"] = actor["x_m"]
        instance["z_m"] = actor["z_m"]
        instance["height_m"] = HIDDEN_HEIGHT_M if actor["type"] == DESPAWNED else actor["height_m"]
        instance["heading_rad"] = actor["heading_rad"]
        instance["grade"] = actor["grade"]
        instance["paint"] = actor["paint"]
        instance["class"] = classes[actor["type"]]
        is_striding = actor["type"] == PEDESTRIAN and actor["speed_mps"] > 0 and actor["station_m"] % 0.8 > 0.4
        instance["shape"] = actor["shape"] + 1 if is_striding else actor["shape"]  # the walking shape
    for index in range(len(lamps)):
        instances[len(actors) + index] = lamps[index]


@compile_kernel
def detect_contacts(actors: RecordArray) -> BoolArray:
    """Return a mask of the actors whose rectangles overlap the ego vehicle's, by the separating axis test."""
    ego = actors[0]
    is_overlapping = np.zeros(len(actors), np.bool_)
    for index in range(1, len(actors)):
        other = actors[index]
        east_m = other["x_m"] - ego["x_m"]
        north_m = other["z_m"] - ego["z_m"]
        if other["type"] == DESPAWNED or abs(east_m) + abs(north_m) > 12:
            continue
        is_overlapping[index] = True
        for axis_rad in (
            ego["heading_rad"],
            ego["heading_rad"] + math.pi / 2,
            other["heading_rad"],
            other["heading_rad"] + math.pi / 2,
        ):
            extent_m = 0.0
            for actor in (ego, other):
                angle_rad = actor["heading_rad"] - axis_rad
                length_extent_m = actor["half_length_m"] * abs(math.cos(angle_rad))
                width_extent_m = actor["half_width_m"] * abs(math.sin(angle_rad))
                extent_m += length_extent_m + width_extent_m
            if abs(east_m * math.sin(axis_rad) + north_m * math.cos(axis_rad)) > extent_m:
                is_overlapping[index] = False
    return is_overlapping
