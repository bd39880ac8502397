/* Runs TORCS 1.3.7 in lockstep with bridge.py, over a socket.
 *
 * This library is loaded twice: with LD_PRELOAD, to replace GLUT's event loop, and as the robot module that owns the
 * cars. The replacement loop starts a race without the menus, and then calls the physics and the renderer only on
 * request. So nothing depends on the wall clock, and no race rule applies (one eliminates cars below 10 m/s).
 *
 * TORCS's package has no headers, so its fields are addressed by byte offset on x86-64. `check_layout` tests those
 * that a known patch moves, and that the car's and the track's dimensions are plausible.
 */
#include <dlfcn.h>
#include <poll.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define FIELD(type, base, offset) (*(type *)((char *)(base) + (offset)))

enum { RACE_SITUATION = 8, RACE_TRACK = 16, RACE_PARAMETERS = 24, RACE_FILE_NAME = 256, RACE_NAME = 264 };
enum { SITUATION_CAR_COUNT = 0, SITUATION_STATE = 8, SITUATION_MAX_DAMAGE = 16, SITUATION_TIME = 40 };
enum { TRACK_LENGTH = 56, TRACK_LAST_SEGMENT = 144 };
enum { SEGMENT_TYPE = 12, SEGMENT_LENGTH = 24, SEGMENT_WIDTH = 28, SEGMENT_STATION = 40, SEGMENT_RADIUS = 44 };
enum { SEGMENT_SURFACE = 200, SEGMENT_NEXT = 232, SURFACE_FRICTION = 16 };
/* A car as robots and the renderer see it */
enum { CAR_CAMERA = 184, CAR_STEERING_LOCK = 200, CAR_CONTROLS = 1536, CAR_COLLISIONS = 1464, CAR_DAMAGE = 1496 };
/* The same car inside the physics module */
enum { BODY_SIZE = 3472, BODY_CONTROLS = 0, BODY_CAR = 16, BODY_LOCAL_MOTION = 2700, BODY_WORLD_MOTION = 2772 };
enum { BODY_TRACK_POSITION = 2944, BODY_WHEELBASE = 3304 };

enum { MAX_CAR_COUNT = 10, STRAIGHT_SEGMENT = 3, STATE_EVENT_INIT = 1, RACE_RUNNING = 1 };
enum { GL_BGRA = 0x80E1, GL_UNSIGNED_BYTE = 0x1401, GL_SCISSOR_TEST = 0x0C11 };
enum { GLUT_WINDOW_WIDTH = 102, GLUT_WINDOW_HEIGHT = 103 };
static const double PHYSICS_STEP_S = 0.002;

/* TORCS's types. Its x points east, y north and z up, and left is positive. */
typedef struct { float x, y, z, roll, pitch, yaw; } Vector6;
typedef struct { Vector6 position, velocity, acceleration; } Motion;
typedef struct { void *segment; int32_t type; float to_start, to_right, to_middle, to_left; } TrackPosition;
typedef struct { float steering, throttle, brake, clutch; int32_t gear; } Controls;
typedef struct { const char *name, *description; int (*initialize)(int, void *); int32_t id, index, unused[2]; } Module;
typedef struct { void *new_track, *new_race, *end_race, *drive, *pit, *shutdown; int32_t index; } Robot;

/* The messages, which bridge.py mirrors */
enum { STEP, RENDER, SET_POSE };
typedef struct { int32_t operation, argument; } Request;
typedef struct { int32_t sample_count; float steering_lock_rad, wheelbase_m; } Header;
typedef struct { float x_m, y_m, left_height_m, right_height_m, width_m, friction; } TrackSample;
typedef struct { float x_m, y_m, yaw_rad, speed_mps, to_left_m, to_right_m; int32_t damage, collisions; } CarState;
typedef struct { float station_m; Motion world, local; } Placement;
typedef struct { float position_m[3]; int32_t width, height; } Camera;

/* TORCS's functions, by their C++ symbols */
extern void *ReInfo;
void ReInit(void) __asm__("_Z6ReInitv");
void ReInitResults(void) __asm__("_Z13ReInitResultsv");
void ReStateApply(intptr_t state) __asm__("_Z12ReStateApplyPv");
char *GetLibDir(void) __asm__("_Z9GetLibDirv");
void *GfParmReadFile(const char *path, int mode) __asm__("_Z14GfParmReadFilePKci");
float RtTrackHeightL(TrackPosition *) __asm__("_Z14RtTrackHeightLP10tTrkLocPos");
void RtTrackLocal2Global(TrackPosition *, float *x, float *y, int) __asm__("_Z19RtTrackLocal2GlobalP10tTrkLocPosPfS1_i");
int glutGet(unsigned property);
void glReadPixels(int x, int y, int width, int height, unsigned format, unsigned type, void *pixels);
void glScissor(int x, int y, int width, int height);
void glEnable(unsigned capability);

static void (*update_physics)(void *situation, double step_s, int telemetry);
static int (*draw_scene)(void *situation);
static void *situation, *track, *cars[MAX_CAR_COUNT];
static char *bodies;
static int car_count, connection;

/* Python has closed the socket or died if either of these fails. */
static void receive_bytes(void *buffer, ssize_t size) {
    if (recv(connection, buffer, size, MSG_WAITALL) != size) _exit(0);
}

static void send_bytes(const void *buffer, ssize_t size) {
    if (send(connection, buffer, size, MSG_NOSIGNAL) != size) _exit(0);
}

static void exit_unless(int condition, const char *message) {
    if (condition) return;
    fprintf(stderr, "%s\n", message);
    _exit(1);
}

/* Runs in a thread, so that even a TORCS that hangs exits with Python. */
static void *exit_on_hangup(void *unused) {
    while (poll(&(struct pollfd){.fd = connection}, 1, -1) < 1) continue;
    _exit(0);
}

/* The robot module. Its cars have the default setup, and their controls are written by `step_physics`. */

static void ignore_event(void) {}

static void select_setup(int index, void *track, void *specification, void **setup) { *setup = NULL; }

static void register_car(int index, void *car) { cars[index] = car; }

static int initialize_robot(int index, void *robot) {
    *(Robot *)robot = (Robot){select_setup, register_car, ignore_event, ignore_event, ignore_event, ignore_event, index};
    return 0;
}

int steerclone(Module modules[MAX_CAR_COUNT]) {
    for (int index = 0; index < MAX_CAR_COUNT; index++)
        modules[index] = (Module){strdup("steerclone"), strdup(""), initialize_robot, .index = index};
    return 0;
}

/* Start-up */

/* Replaces TORCS's function, which gets the screen's size from an event of the replaced loop. */
void GfScrGetSize(int *, int *, int *, int *) __asm__("_Z12GfScrGetSizePiS_S_S_");
void GfScrGetSize(int *screen_width, int *screen_height, int *view_width, int *view_height) {
    *screen_width = *view_width = glutGet(GLUT_WINDOW_WIDTH);
    *screen_height = *view_height = glutGet(GLUT_WINDOW_HEIGHT);
}

static void *find_symbol(const char *module, const char *name) {
    char path[4096];
    snprintf(path, sizeof path, "%smodules/%s", GetLibDir(), module);
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
    exit_unless(handle && dlsym(handle, name), "the race did not start, or a module lacks an expected symbol");
    return dlsym(handle, name);
}

static void start_race(const char *race_path) {
    ReInit();
    FIELD(void *, ReInfo, RACE_PARAMETERS) = GfParmReadFile(race_path, 1);
    FIELD(char *, ReInfo, RACE_FILE_NAME) = FIELD(char *, ReInfo, RACE_NAME) = strdup("steerclone");
    ReInitResults();
    ReStateApply(STATE_EVENT_INIT);

    update_physics = find_symbol("simu/simuv2.so", "_Z9SimUpdateP9Situationdi");
    bodies = *(char **)find_symbol("simu/simuv2.so", "SimCarTable");
    draw_scene = find_symbol("graphic/ssggraph.so", "_Z7refreshP9Situation");
    situation = FIELD(void *, ReInfo, RACE_SITUATION);
    track = FIELD(void *, ReInfo, RACE_TRACK);
    car_count = FIELD(int32_t, situation, SITUATION_CAR_COUNT);
    FIELD(int32_t, situation, SITUATION_STATE) = RACE_RUNNING;
    FIELD(int32_t, situation, SITUATION_MAX_DAMAGE) = 0; /* no limit */
    FIELD(double, situation, SITUATION_TIME) = 0;
}

/* Patched builds, such as SCR's, insert fields, which moves the controls and changes the size of a body. */
static void check_layout(void) {
    const char *message = "its memory layout is not that of an unpatched TORCS 1.3.7";
    for (int index = 0; index < car_count; index++) {
        void *body = bodies + index * BODY_SIZE;
        exit_unless(FIELD(void *, body, BODY_CAR) == cars[index], message);
        exit_unless(FIELD(void *, body, BODY_CONTROLS) == &FIELD(Controls, cars[index], CAR_CONTROLS), message);
        float wheelbase_m = FIELD(float, body, BODY_WHEELBASE), lock_rad = FIELD(float, cars[index], CAR_STEERING_LOCK);
        exit_unless(wheelbase_m > 2 && wheelbase_m < 4 && lock_rad > 0.2 && lock_rad < 1, message);
    }
    exit_unless(FIELD(float, track, TRACK_LENGTH) > 100 && FIELD(float, track, TRACK_LENGTH) < 1e6, message);
}

/* Return the point on the centerline at `station_m`, which is from 0 to the track's length. */
static TrackPosition locate_station(float station_m) {
    void *last = FIELD(void *, track, TRACK_LAST_SEGMENT), *segment = FIELD(void *, last, SEGMENT_NEXT);
    while (segment != last && station_m >= FIELD(float, FIELD(void *, segment, SEGMENT_NEXT), SEGMENT_STATION))
        segment = FIELD(void *, segment, SEGMENT_NEXT);
    float to_start = station_m - FIELD(float, segment, SEGMENT_STATION);
    if (FIELD(int32_t, segment, SEGMENT_TYPE) != STRAIGHT_SEGMENT) to_start /= FIELD(float, segment, SEGMENT_RADIUS);
    float half_width_m = FIELD(float, segment, SEGMENT_WIDTH) / 2;
    return (TrackPosition){segment, 0, to_start, half_width_m, 0, half_width_m};
}

static void send_track(float sample_spacing_m) {
    float length_m = FIELD(float, track, TRACK_LENGTH);
    Header header = {length_m / sample_spacing_m, FIELD(float, cars[0], CAR_STEERING_LOCK),
                     FIELD(float, bodies, BODY_WHEELBASE)};
    send_bytes(&header, sizeof header);
    TrackSample *samples = calloc(header.sample_count, sizeof *samples);
    for (int index = 0; index < header.sample_count; index++) {
        TrackSample *sample = &samples[index];
        TrackPosition position = locate_station((double)length_m * index / header.sample_count);
        RtTrackLocal2Global(&position, &sample->x_m, &sample->y_m, 0);
        sample->width_m = FIELD(float, position.segment, SEGMENT_WIDTH);
        sample->friction = FIELD(float, FIELD(void *, position.segment, SEGMENT_SURFACE), SURFACE_FRICTION);
        position.to_right = 0;
        sample->right_height_m = RtTrackHeightL(&position);
        position.to_right = sample->width_m;
        sample->left_height_m = RtTrackHeightL(&position);
    }
    send_bytes(samples, header.sample_count * sizeof *samples);
    free(samples);
}

/* The requests */

static void step_physics(int step_count) {
    Controls controls[MAX_CAR_COUNT];
    CarState states[MAX_CAR_COUNT] = {0};
    receive_bytes(controls, car_count * sizeof *controls);
    for (int step = 0; step < step_count; step++) {
        for (int index = 0; index < car_count; index++) FIELD(Controls, cars[index], CAR_CONTROLS) = controls[index];
        FIELD(double, situation, SITUATION_TIME) += PHYSICS_STEP_S;
        update_physics(situation, PHYSICS_STEP_S, -1);
        for (int index = 0; index < car_count; index++)
            states[index].collisions |= FIELD(int32_t, cars[index], CAR_COLLISIONS);
    }
    for (int index = 0; index < car_count; index++) {
        void *body = bodies + index * BODY_SIZE;
        Motion motion = FIELD(Motion, body, BODY_LOCAL_MOTION); /* its position is in the world frame */
        TrackPosition position = FIELD(TrackPosition, body, BODY_TRACK_POSITION);
        states[index] = (CarState){motion.position.x, motion.position.y, motion.position.yaw, motion.velocity.x,
                                   position.to_left, position.to_right, FIELD(int32_t, cars[index], CAR_DAMAGE),
                                   states[index].collisions};
    }
    send_bytes(states, car_count * sizeof *states);
}

/* Send the bottom rows of the window, from bottom to top. The other rows are not drawn. */
static void render_frame(void) {
    static void *pixels;
    Camera camera;
    receive_bytes(&camera, sizeof camera);
    memcpy(&FIELD(float, cars[0], CAR_CAMERA), camera.position_m, sizeof camera.position_m);
    glScissor(0, 0, camera.width, camera.height);
    glEnable(GL_SCISSOR_TEST);
    draw_scene(situation);
    size_t size = 4 * camera.width * camera.height;
    pixels = realloc(pixels, size);
    glReadPixels(0, 0, camera.width, camera.height, GL_BGRA, GL_UNSIGNED_BYTE, pixels);
    send_bytes(pixels, size);
}

static void set_car_pose(int index) {
    Placement placement;
    receive_bytes(&placement, sizeof placement);
    void *body = bodies + index * BODY_SIZE;
    FIELD(Motion, body, BODY_WORLD_MOTION) = placement.world;
    FIELD(Motion, body, BODY_LOCAL_MOTION) = placement.local;
    FIELD(TrackPosition, body, BODY_TRACK_POSITION) = locate_station(placement.station_m); /* where searches start */
}

void glutMainLoop(void) {
    connection = atoi(getenv("STEERCLONE_SOCKET"));
    pthread_create(&(pthread_t){0}, NULL, exit_on_hangup, NULL);
    start_race(getenv("STEERCLONE_RACE"));
    check_layout();
    send_track(0.5f);
    for (;;) {
        Request request;
        receive_bytes(&request, sizeof request);
        if (request.operation == STEP) step_physics(request.argument);
        if (request.operation == RENDER) render_frame();
        if (request.operation == SET_POSE) set_car_pose(request.argument);
    }
}
