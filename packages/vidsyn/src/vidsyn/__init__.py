"""Causal-VidSyn: train the gaze-grounded video diffusion model, and edit and generate accident clips."""

lazy from vidsyn.generation.loading import estimate_generation, load
lazy from vidsyn.generation.model import VideoModel
lazy from vidsyn.generation.path_previews import preview_trajectories
lazy from vidsyn.generation.results import Result
lazy from vidsyn.generation.tasks import edit, n2a, protocol_table, t2v
lazy from vidsyn.pipeline_export import export
lazy from vidsyn.tracking import track
lazy from vidsyn.training.dry_run import estimate
lazy from vidsyn.training.pipeline import train

__version__ = "0.2.0"

__all__ = [
    "Result",
    "VideoModel",
    "edit",
    "estimate",
    "estimate_generation",
    "export",
    "load",
    "n2a",
    "preview_trajectories",
    "protocol_table",
    "t2v",
    "track",
    "train",
]
