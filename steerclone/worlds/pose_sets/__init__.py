"""Demonstrations that are independently sampled poses, not episodes.

Successive frames of an episode are near duplicates, and expert driving never shows a recovery. These sets therefore
label independent poses on many circuits, and keep resampling their appearance. A model that cannot rely on any color
or texture also transfers to other simulators.
"""
