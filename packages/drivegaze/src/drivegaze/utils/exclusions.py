"""The record of an input that was excluded from a job."""

from dataclasses import dataclass
from enum import Enum


@dataclass(frozen=True)
class Exclusion:
    """An `item`, such as a clip id, that was excluded for `reason`. `detail` holds the values specific to the item."""

    item: str
    reason: Enum
    detail: str = ""
