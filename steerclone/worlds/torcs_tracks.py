"""The names of TORCS's tracks, and their split. This module imports nothing slow, so that `--help` can use it."""

PREFIX = "torcs:"  #: starts the name of a TORCS track in commands and in the API
#: The only tracks that this project's models and settings are trained or tuned on
DEVELOPMENT_TRACKS = (
    *("aalborg", "alpine-1", "e-track-1", "e-track-4", "eroad"),
    *("forza", "g-track-1", "g-track-2", "ole-road-1", "wheel-1"),
)
#: The other road tracks, which `--suite torcs` drives
TEST_TRACKS = (
    *("alpine-2", "brondehach", "corkscrew", "e-track-2", "e-track-3", "e-track-6"),
    *("g-track-3", "ruudskogen", "spring", "street-1", "wheel-2"),
)
