"""Tests of steerclone.datasets.calibration. As a package, it can have a conftest.py of its own."""
