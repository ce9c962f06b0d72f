"""Packs: a dataset's frames and gaze at one size, in a few large files. `data_specs/pack.md` defines the format."""

from drivegaze.packs.reader import Pack
from drivegaze.packs.schema import is_pack
from drivegaze.packs.writer import PackSummary, write_pack

__all__ = ["Pack", "PackSummary", "is_pack", "write_pack"]
