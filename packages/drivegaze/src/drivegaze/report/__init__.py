"""Visual checks of a dataset: the HTML quality report, and videos and figures of gaze and predictions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drivegaze.report.html_report import write_report
    from drivegaze.report.overlay import write_overlay
    from drivegaze.report.predicted_maps import PredictionSource

__all__ = ["PredictionSource", "write_overlay", "write_report"]
_MODULES = {"PredictionSource": "predicted_maps", "write_overlay": "overlay", "write_report": "html_report"}


def __getattr__(name: str) -> Any:
    """Import on first use, because the report's charts take a second to import and overlays and workers need none."""
    if name not in __all__:
        raise AttributeError(f"module 'drivegaze.report' has no attribute '{name}'")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
