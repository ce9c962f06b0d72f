"""Discovery and validation of the videos, predictions and reference data. This package loads no model."""
