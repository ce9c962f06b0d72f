"""Resuming and branching a run: which settings may change, and which steps remain."""

import filecmp
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, compute_digest, write_atomically
from vidsyn.runs import STAGES, Run, RunRecord, open_run, read_checkpoint_metadata
from vidsyn.settings import (
    CausalSettings,
    SamplingSettings,
    Settings,
    SettingsSection,
    TrainSettings,
    VideoSettings,
    load_preset,
)
from vidsyn.training.data.dataset import Example
from vidsyn.training.loggers import log_on_main_process


def _get_section_keys(name: str, section: type[SettingsSection]) -> set[str]:
    return {f"{name}.{field}" for field in section.model_fields}


_EXECUTION_KEYS = _get_section_keys("sampling", SamplingSettings) | {
    "train.stages",
    "train.steps",
    "train.accumulation",
    "train.activation_checkpointing",
    "train.compile",
    "train.cuda_graph",
    "train.cache_clip_tokens",
    "train.checkpoint_every",
    "train.watch_every",
    "train.watch_clips",
    "train.loader_workers",
}
"""Settings that do not affect a step's result, except that learning rate decay depends on `train.steps`."""
_RECOVERY_KEYS = {
    "train.learning_rate",
    "causal.learning_rate",
    "train.max_gradient_norm",
    "train.precision",
    "train.batch_size",
    "model.pretrained",
    "model.vae",
    "clip.pretrained",
    "clip.model",
    "train.boxes",
}
"""Settings that an explicit override may change, to recover from divergence, an out-of-memory error or a moved file."""
_SUPERVISION_KEYS = {
    "causal.gaze",
    "causal.gaze_prior",
    "causal.gaze_emphasis",
    "causal.gaze_spread",
    "causal.learning_rate",
    "causal.entity_mask_probability",
}
"""Settings of stage 2 that do not affect the shapes of its weights, so that fine-tuning may change them."""


def resolve_run_config(
    run: Run | None,
    start_from: PathLike | None,
    preset: PathLike | None,
    steps: int | None,
    overrides: Mapping[str, Any] | None,
    world_size: int,
) -> RunRecord:
    """Return the run's record with the requested settings. Once the run has weights, changing the model is an error."""
    overrides, step_override = overrides or {}, {} if steps is None else {"train.steps": steps}
    record = run.read() if run and (run.exists() or run.has_weights()) else None
    last_stage = max(_read_completed_steps(run), default=None) if run else None
    if start_from is not None and last_stage is None:
        record = _create_branch_record(Path(start_from))
        last_stage = record.shared_stage
    elif record and record.shared_stage is not None and last_stage is None:
        raise InputError(f"The run has not copied stage {record.shared_stage} from its source run. Pass --from again.")
    elif run and record and record.fine_tunes and last_stage != STAGES[-1]:
        _require_start_weights(run)
    base_settings = record.settings if record and not preset else load_preset(preset or "paper")
    settings = (
        base_settings.apply_overrides(overrides, "--set").apply_overrides(step_override, "--steps").resolve_paths()
    )
    _check_batch_size(settings, world_size)
    if settings.train.boxes and not settings.model.is_mask_conditioned:
        raise InputError(
            f"--boxes {settings.train.boxes} provides masks, but model.backbone '{settings.model.backbone}' is not "
            "mask-conditioned. Use --preset wan-vace or miniature."
        )
    if record is None or (last_stage is None and not record.fine_tunes):
        return RunRecord(settings=settings)
    old_values, new_values = record.settings.resolve_paths().to_flat_dict(), settings.to_flat_dict()
    changes = {
        name: f"{name} was {old_values.get(name)!r} and is now {new_values.get(name)!r}"
        for name in sorted(old_values | new_values)
        if old_values.get(name) != new_values.get(name)
    }
    mutable_keys = get_mutable_keys(last_stage, record.fine_tunes)
    restricted_changes = {name: text for name, text in changes.items() if name not in mutable_keys}
    overridden_keys = overrides.keys() & _RECOVERY_KEYS
    if not any(values["clip.model"].startswith("local-dir:") for values in (old_values, new_values)):
        overridden_keys.discard("clip.model")  # only a `local-dir:` model can be moved; another name is another model
    if rejected_changes := [text for name, text in restricted_changes.items() if name not in overridden_keys]:
        raise InputError(
            f"The settings differ from the run's: {'; '.join(rejected_changes)}. Restore them, or start a new run."
        )
    record.changes += restricted_changes.values()
    for text in changes.values():
        _log_change(text)
    return record.model_copy(update={"settings": settings})


def get_mutable_keys(last_stage: int | None, fine_tunes: bool) -> set[str]:
    """Return the settings that may change once `last_stage` has started. Those of later stages are still mutable."""
    if last_stage is None:  # before the first checkpoint, only a fine-tuning run has fixed settings
        data_keys = _get_section_keys("train", TrainSettings) | _get_section_keys("video", VideoSettings)
        return _EXECUTION_KEYS | _SUPERVISION_KEYS | data_keys
    causal_keys = _SUPERVISION_KEYS if fine_tunes else _get_section_keys("causal", CausalSettings)
    keys_by_stage = {1: {"train.rpfd", "train.rpfd_weight"}, 2: {"train.ara_weight", *causal_keys}}
    return _EXECUTION_KEYS.union(*(keys for stage, keys in keys_by_stage.items() if stage > last_stage))


def _require_start_weights(run: Run) -> None:
    """Raise unless `run.start` exists. Without it, stage 2 would start with untrained causal token selection."""
    if not run.start.is_file():
        raise InputError(f"{run.start} is missing. Restore it from the stage-2.safetensors that this run fine-tunes.")


def _check_batch_size(settings: Settings, world_size: int) -> None:
    train = settings.train
    if train.batch_size % (world_size * train.accumulation):
        raise InputError(
            f"`train.batch_size` ({train.batch_size}) must be divisible by the world size ({world_size}) times "
            f"`train.accumulation` ({train.accumulation})."
        )


def _create_branch_record(origin: Path) -> RunRecord:
    """Return the record of a new run that starts from a stage of `origin`. From stage 2, it fine-tunes all stages."""
    record, weights = open_run(origin)
    stage = read_checkpoint_metadata(weights).stage
    if weights != Run(weights.parent).get_weights_path(stage):
        raise InputError(f"--from {origin} must be a run or a finished stage's file, such as stage-0.safetensors.")
    if stage == STAGES[-1]:
        return RunRecord(settings=record.settings, clips=record.clips, fine_tunes=True)
    if record.fine_tunes:
        _require_start_weights(Run(weights.parent))
    examples = {index: digest for index, digest in record.examples.items() if index <= stage}
    return record.model_copy(update={"examples": examples, "shared_stage": stage})


def initialize_run(run: Run, record: RunRecord, start_from: PathLike | None) -> None:
    """Store a new run's settings for later resumption, and copy the weights that `start_from` names."""
    if not run.has_weights():
        if not record.fine_tunes:
            run.start.unlink(missing_ok=True)  # an earlier command may have copied one
        run.write(record)
    if start_from is None:
        return
    _, weights = open_run(Path(start_from))
    stage = read_checkpoint_metadata(weights).stage
    local_copy = run.start if stage == STAGES[-1] else run.get_weights_path(stage)
    if not run.has_weights():
        copies = {run.start: Run(weights.parent).start} if record.fine_tunes else {}
        for target, source in (copies | {local_copy: weights}).items():
            with write_atomically(target) as temporary_path:
                shutil.copyfile(source, temporary_path)
    elif not local_copy.is_file() or not filecmp.cmp(local_copy, weights, shallow=False):
        raise InputError(f"{run.directory} did not begin from {weights}. Omit --from, or pass a new --out.")


def select_stages(record: RunRecord, stage: int | None) -> list[int]:
    """Return `stage`, or by default `train.stages`, without the stages that were copied from another run."""
    if stage not in (None, *STAGES):
        raise InputError(f"`stage` must be 0, 1, 2 or None for all stages, got {stage}.")
    stages = sorted(set(record.settings.train.stages)) if stage is None else [stage]
    if trainable_stages := [index for index in stages if record.shared_stage is None or index > record.shared_stage]:
        return list(trainable_stages)
    raise InputError(f"This run copied stage {record.shared_stage} with --from, so it trains only the stages after it.")


def record_examples(
    record: RunRecord, examples: Mapping[int, Sequence[Example]], completed_steps: Mapping[int, int]
) -> None:
    """Add the training clips to `record`, and record a change if a stage resumes on different data."""
    for stage, stage_examples in examples.items():
        record.clips |= {example.digest: example.clip.clip_id for example in stage_examples}
        digest = compute_digest(*(example.identity for example in stage_examples))
        if completed_steps[stage] and record.examples.get(stage) != digest:
            record.changes.append(
                f"the clips, texts or gaze of stage {stage} changed at step {completed_steps[stage] + 1}"
            )
            _log_change(record.changes[-1])
        record.examples[stage] = digest


def _log_change(text: str) -> None:
    log_on_main_process(f"Changed since the run began: {text}.", logging.WARNING)


def _read_completed_steps(run: Run) -> dict[int, int]:
    """Return the number of completed steps of each stage that has a weights file or a checkpoint."""
    return {metadata.stage: metadata.step for metadata in map(read_checkpoint_metadata, run.list_weight_files())}


def get_resume_steps(run: Run, stages: Sequence[int], steps: int) -> dict[int, int]:
    """Return the number of completed steps of each unfinished stage in `stages`, given `steps` per stage."""
    finished_steps = {
        stage: read_checkpoint_metadata(run.get_weights_path(stage)).step for stage in run.list_finished_stages()
    }
    checkpoint = read_checkpoint_metadata(run.checkpoint) if run.checkpoint.exists() else None
    completed_steps = _read_completed_steps(run)
    interrupted_stage = (
        checkpoint.stage if checkpoint and checkpoint.step != finished_steps.get(checkpoint.stage) else None
    )
    pending_stages = [stage for stage in stages if finished_steps.get(stage, 0) < steps or stage == interrupted_stage]
    if pending_stages and max(completed_steps, default=0) > pending_stages[0]:
        raise InputError(
            f"Stage {pending_stages[0]} cannot be trained further in {run.directory}, "
            f"since stage {max(completed_steps)} "
            f"has started from it. Continue with --stage {max(completed_steps)}, or pass a new --out."
        )
    if pending_stages and interrupted_stage is not None and interrupted_stage < pending_stages[0]:
        raise InputError(
            f"Stage {interrupted_stage} of {run.directory} is unfinished. Run --stage {interrupted_stage} first."
        )
    if (
        pending_stages
        and pending_stages[0] in finished_steps
        and (checkpoint is None or checkpoint.stage != pending_stages[0])
    ):
        raise InputError(f"Stage {pending_stages[0]} cannot be continued without {run.checkpoint}. Pass a new --out.")
    return {stage: completed_steps.get(stage, 0) for stage in pending_stages}
