"""Solvers, guidance and the sampler. They work on tensors only, and serve both training and generation."""
