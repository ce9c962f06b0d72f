"""Following one road user through a video with SAM 2. Torch is imported only when a track is computed."""

from vidsyn.tracking.errors import TrackingError
from vidsyn.tracking.pipeline import track
from vidsyn.tracking.propagation import Track
from vidsyn.tracking.target_tracker import TargetTracker
from vidsyn.tracking.targets import Target, parse_target

__all__ = ["Target", "TargetTracker", "Track", "TrackingError", "parse_target", "track"]
