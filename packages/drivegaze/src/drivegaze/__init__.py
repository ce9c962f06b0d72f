"""Convert eye-tracker logs to per-frame gaze maps, and load them for training attention models."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from drivegaze.utils.errors import InputError

if TYPE_CHECKING:
    from drivegaze.builder import build_maps, remove_recordings
    from drivegaze.dataset.box_import import add_boxes
    from drivegaze.dataset.clip import Clip
    from drivegaze.dataset.reader import Dataset, open
    from drivegaze.dataset.splitting import split_dataset
    from drivegaze.dataset.upgrade import upgrade_dataset
    from drivegaze.event_table import compute_event_table, write_event_table
    from drivegaze.gaze.visual_angle import ViewingGeometry

__version__ = "0.2.0"

__all__ = [
    "Clip",
    "Dataset",
    "InputError",
    "ViewingGeometry",
    "add_boxes",
    "build_maps",
    "compute_event_table",
    "open",
    "remove_recordings",
    "split_dataset",
    "upgrade_dataset",
    "write_event_table",
]

_DEFINING_MODULES = {
    "Clip": "dataset.clip",
    "Dataset": "dataset.reader",
    "ViewingGeometry": "gaze.visual_angle",
    "add_boxes": "dataset.box_import",
    "build_maps": "builder",
    "compute_event_table": "event_table",
    "open": "dataset.reader",
    "remove_recordings": "builder",
    "split_dataset": "dataset.splitting",
    "upgrade_dataset": "dataset.upgrade",
    "write_event_table": "event_table",
}


def __getattr__(name: str) -> Any:
    """Import public names and submodules on first use, so that `--help` and worker processes start quickly."""
    if name in _DEFINING_MODULES:
        return getattr(import_module(f"drivegaze.{_DEFINING_MODULES[name]}"), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"drivegaze.{name}"):
        return import_module(f"drivegaze.{name}")
    raise AttributeError(f"module 'drivegaze' has no attribute '{name}'")
