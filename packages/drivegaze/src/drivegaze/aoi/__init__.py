"""Areas of interest: whether, when and for how long subjects looked at each road user. See `data_specs/aoi.md`."""

from drivegaze.aoi.summary import summarize_aoi
from drivegaze.aoi.table import compute_aoi_table

__all__ = ["compute_aoi_table", "summarize_aoi"]
