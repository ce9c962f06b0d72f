"""Evaluation of an attention model's predicted maps against a dataset's gaze. This package does not import torch."""
