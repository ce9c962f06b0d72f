"""`train --dry-run`: a run's resource requirements, estimated from the dataset and the model configurations."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

import drivegaze
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.files import PathLike
from drivegaze.utils.logging import show_progress
from vidsyn.precision import compute_dtype
from vidsyn.runs import Run
from vidsyn.training import disk
from vidsyn.training.data.cache_plan import create_cache_plan
from vidsyn.training.data.sampler import create_samplers
from vidsyn.training.devices import check_device_name, create_accelerator
from vidsyn.training.memory import MemoryEstimator
from vidsyn.training.resume import resolve_run_config, select_stages


@dataclass(frozen=True)
class StageEstimate:
    """One stage's clip count, trainable parameter count, and peak memory without and with checkpointing."""

    clips: int
    trainable_parameters: int
    memory_bytes: int
    checkpointed_memory_bytes: int


@dataclass(frozen=True)
class TrainingEstimate:
    """The requirements of a run. Memory is per device, and disk usage is for a new run with an empty cache."""

    dtype: torch.dtype
    stages: dict[int, StageEstimate]
    cache_bytes: dict[str, int]
    checkpoint_bytes: int

    def __str__(self) -> str:
        rows = [("stage", "clips", "trainable parameters", "memory", "with checkpointing")]
        for stage, result in self.stages.items():
            memory = decimal(result.memory_bytes), decimal(result.checkpointed_memory_bytes)
            rows.append((str(stage), f"{result.clips:,}", f"{result.trainable_parameters:,}", *memory))
        table = ["  ".join(map(str.rjust, row, (5, 7, 20, 9, 18), strict=True)) for row in rows]
        footnote = f"Memory is an estimate of the tensors on one device in {str(self.dtype).removeprefix('torch.')}."
        return "\n".join([*table, footnote, disk.format_disk_usage(self.cache_bytes, self.checkpoint_bytes)])


@check_argument_types
def estimate(
    dataset: PathLike,
    out: PathLike | None = None,
    *,
    preset: PathLike | None = None,
    stage: int | None = None,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    start_from: PathLike | None = None,
    device: str = "auto",
) -> TrainingEstimate:
    """Estimate the memory and disk space that `train` would need. No weights are downloaded and nothing is written.

    Args:
        dataset, preset, stage, steps, overrides, start_from: The same as in `train`.
        out: An existing run whose settings apply. The default is a new run.
        device: The device to plan for: "auto" (default), "cpu", "cuda", "cuda:N" or "mps". On a machine without a
            CUDA GPU, "auto" and the CUDA names plan for a GPU with bfloat16.

    Returns:
        The estimate, with sizes in bytes. `str` formats it as a table.
    """
    check_device_name(device)
    plans_for_gpu = device not in ("cpu", "mps")
    accelerator = create_accelerator("auto" if plans_for_gpu and not torch.cuda.is_available() else device)
    data, run, world_size = drivegaze.open(dataset), None if out is None else Run(Path(out)), accelerator.num_processes
    record = resolve_run_config(run, start_from, preset, steps, overrides, world_size)
    settings, precision = record.settings, record.settings.train.precision
    if precision == "auto" and plans_for_gpu and accelerator.device.type != "cuda":
        precision = "bf16"
    dtype, estimators, stages = compute_dtype(precision, accelerator.device), [], {}
    samplers = create_samplers(data, settings, select_stages(record, stage))
    for sampler in show_progress(samplers, "Estimating memory"):
        estimators.append(estimator := MemoryEstimator(settings, sampler.stage, dtype))
        peaks = (estimator.estimate_peak_bytes(world_size, fraction) for fraction in (0, 1))
        parameter_count = sum(map(torch.numel, estimator.objective.get_trainable_parameters()))
        stages[sampler.stage] = StageEstimate(len(sampler.examples), parameter_count, *peaks)
    encoders = estimators[-1].encoders
    cache_bytes = create_cache_plan(samplers, encoders.by_window).estimate_bytes(encoders, settings)
    checkpoint_bytes = disk.estimate_checkpoint_bytes(estimator.objective for estimator in estimators)
    return TrainingEstimate(dtype, stages, cache_bytes, checkpoint_bytes)
