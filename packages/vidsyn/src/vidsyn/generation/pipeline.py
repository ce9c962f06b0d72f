"""Generates the requested videos into a directory: resolves the model, plans, resumes and shards the jobs."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from drivegaze.formats.generated_labels import COCO_DIRECTORY, check_boxes_table, write_boxes_table, write_coco_dataset
from drivegaze.formats.manifest import MANIFEST_FILE, GeneratedVideo, LoraRecord, read_manifest
from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, lock_output_directory
from drivegaze.utils.logging import show_progress
from vidsyn.generation.labeling import Labeler, LabelOptions, log_verification_summary
from vidsyn.generation.manifest_writer import COMMAND, ManifestWriter
from vidsyn.generation.options import (
    Options,
    apply_options,
    get_default_settings,
    get_lora_file,
    is_inverting,
)
from vidsyn.generation.outputs import write_auxiliary_videos
from vidsyn.generation.plan import Job, Planner, Task
from vidsyn.generation.region_sources import RegionSource, TrackRegions
from vidsyn.generation.requests import MISSING_SELECTOR, Request
from vidsyn.model_source import ModelSource, compute_model_digest, log_miniature_notice, open_model
from vidsyn.settings import Settings
from vidsyn_eval.models.distributed import DistributedContext
lazy from vidsyn.causal.weights import find_selector_weights
lazy from vidsyn.generation import runner
lazy from vidsyn.generation.model import VideoModel
lazy from vidsyn_eval.models.model_loading import resolve_device, translate_oom_errors

logger = logging.getLogger(__name__)

_PAPER_STRENGTH = 0.5


def generate_videos(
    task: Task,
    model: PathLike,
    requests: Sequence[Request],
    output_directory: Path,
    options: Options,
    is_protocol: bool,
    region_source: RegionSource | None,
    labels: LabelOptions | None = None,
) -> list[GeneratedVideo]:
    """Generate the requested videos missing from `output_directory`, and return the entries of all requested videos."""
    if is_protocol and options.get("samples", 1) > 1:
        raise InputError("--samples cannot be combined with --protocol, whose list of videos is fixed.")
    source, lora = open_model(model), get_lora_file(options)
    if is_protocol and options.get("seconds"):
        raise InputError("--seconds cannot be combined with --protocol, whose videos are one window long.")
    _check_mask_conditioning(
        source.settings.apply_overrides(options.get("overrides", {}), "--set"), requests[0], options
    )
    is_continuing, has_region = requests[0].is_continued, bool(region_source or requests[0].insertion)
    is_editing = task != "t2v" and not is_continuing
    settings = _resolve_settings(source, task, options, is_protocol, has_region, is_editing)
    if options.get("samples", 1) > 1 and is_editing and is_inverting(settings):
        raise InputError("--samples would produce identical videos, since inversion is deterministic. Change --editor.")
    context = DistributedContext(options.get("device", "auto"))
    planner = Planner(
        task,
        settings,
        compute_model_digest(settings, source.run_weights),
        lora and LoraRecord(sha256=get_cached_sha256(lora.path), scale=lora.scale),
        source.training_digests,
        options,
        region_source,
        f"{task}-seed{options.get('seed', 0)}" if is_protocol else None,
        labels.get_detector_name(settings) if labels else None,
        labels.geometry if labels and is_continuing else None,
    )
    # Repeating the entire list keeps the earlier videos' names and seeds when `samples` is raised later.
    plan = planner.create_plan([*requests] * options.get("samples", 1))
    writer = ManifestWriter(output_directory, context.rank)
    with lock_output_directory(output_directory, COMMAND) if context.is_main_process else nullcontext():
        if context.is_main_process:
            if labels:
                check_boxes_table(output_directory, writer.work_directory)
            log_miniature_notice(settings)
            for warning in plan.warnings:
                logger.warning(warning)
            writer.merge_manifests(plan)
        context.wait_for_everyone()
        if not (output_directory / MANIFEST_FILE).is_file():
            raise InputError(f"This machine cannot access {output_directory}. --out must be on a shared file system.")
        finished = {entry.video: entry for entry in read_manifest(output_directory)}
        context.wait_for_everyone()  # Every process must have read the manifest before one appends to it.
        _write_missing_outputs(context.get_shard(plan.jobs), finished, output_directory, settings)
        attempts = {name: entry.attempt + 1 for name, entry in finished.items() if labels and labels.needs_retry(entry)}
        pending = context.get_shard(
            [job for job in plan.jobs if job.entry.video not in finished or job.entry.video in attempts]
        )
        if pending and isinstance(region_source, TrackRegions):
            pending = runner.track_targets(pending, region_source, context.device)
        if pending:
            categories = [job.entry.entity or "" for job in pending]
            labeler = Labeler(labels, settings, context.device, categories) if labels else None
            with translate_oom_errors("model"):
                video_model = VideoModel(settings, source.run_weights, resolve_device(context.device), lora)
            runner.JobRunner(
                video_model, labeler, output_directory, options.get("batch_size"), writer.append_entry
            ).run_jobs([(job, attempts.get(job.entry.video, 1)) for job in pending])
        context.wait_for_everyone()
        if context.is_main_process:
            writer.merge_manifests(plan)
            if labels:
                _write_labels(output_directory, writer.work_directory, labels.coco)
        context.wait_for_everyone()
    planned_videos = {job.entry.video for job in plan.jobs}
    if not (entries := [entry for entry in read_manifest(output_directory) if entry.video in planned_videos]):
        raise InputError("No source could be used. The preceding warnings list the reasons.")
    return entries


def _check_mask_conditioning(settings: Settings, request: Request, options: Options) -> None:
    """Reject the options that keep part of a video, for a model that cannot be conditioned on that part."""
    values = {"--insert": request.insertion, "--continue": request.is_continued, "--image": request.image}
    names = [name for name, value in (values | {"--seconds": options.get("seconds")}).items() if value]
    if names and not settings.model.is_mask_conditioned:
        raise InputError(
            f"{names[0]} needs a model with mask conditioning, which model.backbone '{settings.model.backbone}' lacks. "
            "Use wan-vace, miniature, or a run trained from one of them."
        )


def _write_labels(output_directory: Path, work_directory: Path, writes_coco: bool) -> None:
    """An existing COCO dataset is updated too, so that it does not contradict the videos."""
    entries = read_manifest(output_directory)
    write_boxes_table(output_directory, work_directory, entries)
    if writes_coco or (output_directory / COCO_DIRECTORY).is_dir():
        write_coco_dataset(output_directory, entries)
    log_verification_summary(entries)


def _resolve_settings(
    source: ModelSource, task: Task, options: Options, is_protocol: bool, has_region: bool, is_editing: bool
) -> Settings:
    """Replace the model's defaults that do not suit the task, and apply the options."""
    settings, selects_tokens = get_default_settings(source, options), source.settings.sampling.region == "tokens"
    # The paper's experiments add noise to the entire frame, and normal driving has no causal tokens.
    if is_protocol or (selects_tokens and task == "n2a"):
        settings = settings.apply_overrides({"sampling.editor": "noise"})
    if is_protocol and selects_tokens:
        settings = settings.apply_overrides({"sampling.strength": _PAPER_STRENGTH})
    settings = apply_options(settings, options, has_region)
    sampling = settings.sampling
    needs_selector = is_editing and not has_region and (sampling.editor, sampling.region) == ("local", "tokens")
    if needs_selector and not find_selector_weights(settings, source.run_weights):
        raise InputError(MISSING_SELECTOR)
    return settings


def _write_missing_outputs(
    jobs: Sequence[Job], finished: dict[str, GeneratedVideo], output_directory: Path, settings: Settings
) -> None:
    """Write the previews and real windows that are missing for finished videos."""
    incomplete_jobs = [
        job
        for job in jobs
        if job.entry.video in finished
        and any(path and not (output_directory / path).exists() for path in (job.real_video_path, job.preview_path))
    ]
    for job in show_progress(incomplete_jobs, "Adding previews and real windows") if incomplete_jobs else ():
        write_auxiliary_videos(job, finished[job.entry.video], output_directory, settings.video.size)
