"""Training data: window selection, seeded sampling, the feature cache and batches."""
