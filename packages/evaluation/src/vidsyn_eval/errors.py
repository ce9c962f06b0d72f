"""Errors that affect only some metrics, so that an evaluation of all metrics can continue with the others."""

from drivegaze.utils.errors import InputError


class MetricUnavailableError(InputError):
    """The inputs are valid, but do not provide what a metric requires, such as prompts or enough frames."""


class ModelError(InputError):
    """A model cannot be loaded, or its output is not finite."""
