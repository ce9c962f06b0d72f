"""The error of a clip that cannot be tracked."""

from drivegaze.utils.errors import InputError


class TrackingError(InputError):
    """No road user is at the target, or its track is lost. Unlike a missing model, this affects only one clip."""
