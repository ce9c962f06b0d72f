"""Evaluation of downstream uses of generated accidents: accident anticipation, and difference maps of the cause."""
