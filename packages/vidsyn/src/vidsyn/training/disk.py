"""Estimation of a run's disk usage, and the check that the disks have enough free space."""

import shutil
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from rich.filesize import decimal

from drivegaze.utils.errors import InputError
from vidsyn.runs import Run
from vidsyn.training.objectives import Objective


def estimate_checkpoint_bytes(objectives: Iterable[Objective]) -> int:
    """Return the peak bytes of all stages' weights files plus two checkpoints, which coexist during a replacement."""
    sizes = [
        [
            sum(tensor.nbytes for tensor in tensors)
            for tensors in (objective.get_stored_weights().values(), objective.get_trainable_parameters())
        ]
        for objective in objectives
    ]
    return sum(stored for stored, _ in sizes) + 2 * max(stored + 2 * trainable for stored, trainable in sizes)


def format_disk_usage(cache_bytes: Mapping[str, int], checkpoint_bytes: int) -> str:
    """Return a sentence with the size of each part of the cache and of the checkpoints."""
    parts = ", ".join(f"{name} {decimal(size)}" for name, size in cache_bytes.items() if size)
    cache_text = f"{decimal(sum(cache_bytes.values()))} of cache ({parts})" if parts else "no cache"
    return f"On disk: {cache_text}, and up to {decimal(checkpoint_bytes)} of checkpoints."


def check_free_space(run: Run, checkpoint_bytes: int, cache_directory: Path, cache_bytes: Mapping[str, int]) -> None:
    """Raise an InputError if the file system of `run` or of `cache_directory` is too small for the new files."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    replaced_bytes = run.checkpoint.stat().st_size if run.checkpoint.exists() else 0
    bytes_by_disk = Counter({run.directory.stat().st_dev: checkpoint_bytes - replaced_bytes})
    bytes_by_disk[cache_directory.stat().st_dev] += sum(cache_bytes.values())
    for directory in (run.directory, cache_directory):
        required_bytes, free_bytes = bytes_by_disk[directory.stat().st_dev], shutil.disk_usage(directory).free
        if required_bytes > free_bytes:
            hint = " --set train.cache_clip_tokens=false runs CLIP on every step instead of caching its tokens."
            raise InputError(
                f"{directory} has {decimal(free_bytes)} free, and needs {decimal(required_bytes)}. Free some space, or "
                f"select a larger disk with --out or --cache.{hint if cache_bytes['CLIP tokens'] else ''}"
            )
