"""Validation of a dataset against `data_specs/dataset.md`."""

from drivegaze.validation.checks import validate
from drivegaze.validation.problems import Problem, ValidationResult

__all__ = ["Problem", "ValidationResult", "validate"]
