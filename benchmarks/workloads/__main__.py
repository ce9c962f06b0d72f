"""`python -m workloads MODULE:NAME SHAPE SEED [ARGUMENT...]` calls a job function and prints its time in seconds."""

import sys
import time
from importlib import import_module

from workloads.shapes import SHAPES

if __name__ == "__main__":
    job, shape_name, seed, *arguments = sys.argv[1:]
    module_name, function_name = job.split(":")
    function = getattr(import_module(f"workloads.{module_name}"), function_name)
    start_s = time.perf_counter()
    reported_s = function(SHAPES[shape_name], int(seed), *arguments)  # a job may time itself, to exclude its setup
    print(reported_s or time.perf_counter() - start_s)
