"""Building a dataset from eye-tracker logs, and removing recordings from it."""

from drivegaze.builder.pipeline import build_maps
from drivegaze.builder.removal import remove_recordings
from drivegaze.builder.summary import BuildSummary

__all__ = ["BuildSummary", "build_maps", "remove_recordings"]
