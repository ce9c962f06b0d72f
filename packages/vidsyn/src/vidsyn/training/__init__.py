"""Training: the data, the cache of the frozen encoders' outputs, the objectives and the training loop."""
