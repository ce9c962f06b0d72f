"""Errors, logging, atomic files, worker processes and prefetching."""
