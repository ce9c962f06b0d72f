"""The studies, jobs and baselines of `benchmarks/end_to_end.py`.

A job function takes the study's shape and seed, and runs with the study as its working directory.
"""
