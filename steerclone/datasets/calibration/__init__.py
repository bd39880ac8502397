"""Self-calibration: the camera, the vehicle and the speed, from the motion between frames."""
