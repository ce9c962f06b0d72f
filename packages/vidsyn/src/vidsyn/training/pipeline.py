"""`train`: resolve the settings, check the data and the disk space, fill the cache, and train the remaining stages."""

import logging
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

import drivegaze
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, lock_output_directory
from vidsyn.backbones import load_backbone
from vidsyn.checkpoints import check_frozen_digest, remove_temporary_files
from vidsyn.compilation import optimize_backbone
from vidsyn.model_source import log_miniature_notice
from vidsyn.precision import compute_dtype
from vidsyn.runs import Run
from vidsyn.settings import Settings
from vidsyn.training import disk
from vidsyn.training.data.batches import FeatureStore
from vidsyn.training.data.cache import UndecodableClipsError
from vidsyn.training.data.cache_plan import create_cache_plan, load_encoders
from vidsyn.training.data.sampler import TrainingSampler, create_samplers
from vidsyn.training.devices import create_accelerator
from vidsyn.training.loggers import log_on_main_process
from vidsyn.training.model_wrappers import cast_frozen
from vidsyn.training.objectives import Objective
from vidsyn.training.resume import get_resume_steps, initialize_run, record_examples, resolve_run_config, select_stages
from vidsyn.training.trainer import Trainer
from vidsyn_eval.models.model_loading import translate_oom_errors

_OOM_HINT = "batch per forward pass, with --set train.accumulation=2, or --set train.activation_checkpointing=true"


@check_argument_types
def train(
    dataset: PathLike,
    out: PathLike,
    *,
    preset: PathLike | None = None,
    stage: int | None = None,
    steps: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    cache: PathLike | None = None,
    start_from: PathLike | None = None,
    device: str = "auto",
) -> Path:
    """Train the run `out`, resuming from its checkpoint if it has one.

    Args:
        dataset: The directory of a dataset from `drivegaze build-maps` or `drivegaze import`.
        out: The run directory to create or resume.
        preset: A preset name or a TOML file. The default is "paper" for a new run, and else the run's settings.
        stage: The only stage to train: 0, 1 or 2. The default is all stages in `train.stages`.
        steps: The number of steps per stage. The default is `train.steps`.
        overrides: Settings to change, by dotted name, such as {"train.seed": 1}.
        cache: The directory of the frozen encoders' outputs, which runs can share. The default is `out`/cache.
        start_from: Another run, or one of its stages' weights files. After stage 0 or 1, this run trains the later
            stages with its own settings. After stage 2, it fine-tunes in all stages.
        device: "auto" (default), "cpu", "cuda", "cuda:N" or "mps". A multi-process launch assigns a device to each
            process, and accepts only the first three.

    Returns:
        The path of the last stage's weights file.
    """
    run, data, accelerator = Run(Path(out)), drivegaze.open(dataset), create_accelerator(device)
    is_main_process = accelerator.is_main_process
    with (
        lock_output_directory(run.directory, "vidsyn train", "run.json") if is_main_process else nullcontext(),
        # CUDA graphs and synchronization act on the current device.
        torch.cuda.device(accelerator.device) if accelerator.device.type == "cuda" else nullcontext(),
    ):
        accelerator.wait_for_everyone()
        if not run.directory.is_dir() or not any(run.directory.iterdir()):
            raise InputError(f"--out {run.directory} is not visible on this machine. All machines must share it.")
        record = resolve_run_config(run, start_from, preset, steps, overrides, accelerator.num_processes)
        resume_steps = get_resume_steps(run, select_stages(record, stage), record.settings.train.steps)
        samplers = create_samplers(data, record.settings, list(resume_steps)) if resume_steps else []
        accelerator.wait_for_everyone()  # all processes read the run before the main process writes to it
        if is_main_process:
            log_miniature_notice(record.settings)
            remove_temporary_files(run.directory)
            initialize_run(run, record, start_from)
        if not resume_steps:
            log_on_main_process(f"{run.directory} has already finished the requested steps.")
            return run.get_weights_path(run.list_finished_stages()[-1])
        trainer, samplers = prepare_trainer(
            accelerator, run, record.settings, samplers, Path(cache or run.directory / "cache")
        )
        record_examples(record, {sampler.stage: sampler.examples for sampler in samplers}, resume_steps)
        if is_main_process:
            run.write(record)
        for sampler in samplers:
            with translate_oom_errors(_OOM_HINT):
                trainer.train_stage(sampler, resume_steps[sampler.stage])
    return run.get_weights_path(max(resume_steps))


def prepare_trainer(
    accelerator: Accelerator, run: Run, settings: Settings, samplers: list[TrainingSampler], cache: Path
) -> tuple[Trainer, list[TrainingSampler]]:
    """Load the models, fill the cache, and return the trainer and the samplers.

    Corruption inside a video is detected only while it is decoded, so the returned samplers exclude such clips.
    """
    dtype, stages = compute_dtype(settings.train.precision, accelerator.device), [sampler.stage for sampler in samplers]
    log_on_main_process("Loading the models. On first use, models are downloaded from the hub, which can be slow.")
    backbone = load_backbone(settings)
    frozen_digest = backbone.compute_frozen_digest()
    for path in run.list_weight_files() + [run.start] * run.start.is_file():  # fail before hours of caching
        check_frozen_digest(path, frozen_digest)
    encoders = load_encoders(backbone, stages, dtype)
    compiles_blocks = optimize_backbone(
        backbone, settings.train.compile, dtype, accelerator.device, encoders.autoencoder
    )
    checkpoint_bytes = disk.estimate_checkpoint_bytes(
        Objective(stage, backbone, encoders.clip, encoders.text.hidden_size) for stage in stages
    )
    while True:
        features = FeatureStore.from_directory(cache, backbone, encoders)
        missing_entries = features.locate(create_cache_plan(samplers, encoders.by_window))
        cache_bytes = missing_entries.estimate_bytes(encoders, settings)
        log_on_main_process(disk.format_disk_usage(cache_bytes, checkpoint_bytes))
        disk.check_free_space(run, checkpoint_bytes, cache, cache_bytes)
        try:
            with translate_oom_errors("video.height or video.width"):
                features.fill(missing_entries, encoders, accelerator.device)
            break
        except UndecodableClipsError as error:
            excluded_ids = {exclusion.item for exclusion in error.exclusions}
            if any(sampler.get_clip_ids() <= excluded_ids for sampler in samplers):
                raise
            samplers = [sampler.exclude_clips(excluded_ids) for sampler in samplers]
            log_on_main_process(f"{error} Training continues with the other clips.", logging.WARNING)
    cast_frozen(backbone, dtype)
    components = features, encoders.autoencoder, encoders.clip, encoders.text.hidden_size
    return Trainer(accelerator, run, backbone, frozen_digest, dtype, *components, compiles_blocks), samplers
