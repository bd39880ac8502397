"""The release number. It is in the lowest layer, because stored files record it."""

__version__ = "0.5.0"
