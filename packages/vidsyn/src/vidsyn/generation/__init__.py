"""Editing and generating videos: requests, regions, the loaded model, output files, resuming and processes."""
