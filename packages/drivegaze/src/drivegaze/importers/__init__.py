"""Importers of the public datasets, in the layouts in which they are published."""

from drivegaze.importers.pipeline import import_dataset

__all__ = ["import_dataset"]
