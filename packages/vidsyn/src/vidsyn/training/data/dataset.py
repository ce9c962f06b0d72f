"""Selection of the clips and windows that each stage can train on."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from pathlib import Path

import numpy as np

from drivegaze import Clip, Dataset, InputError
from drivegaze.dataset.windows import list_collision_windows
from drivegaze.formats.boxes import BoxTable, read_boxes
from drivegaze.formats.clip_ids import ClipIdResolver
from drivegaze.utils.errors import format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.logging import show_progress
from drivegaze.video import compute_content_digest
from vidsyn.settings import Settings
from vidsyn.training.loggers import log_on_main_process

_FRAMES_PER_CHUNK = 24


class ExclusionReason(Enum):
    """Why a clip cannot be used for training. The values appear in messages."""

    NO_PROMPT = "no cause or collision text, which --annotations provides"
    INVALID_VIDEO = "no usable video window"
    NO_PREVENTION = "no prevention text"
    NO_GAZE = "no gaze"
    NO_MAPS = "no maps in the training windows"
    NO_ANSWERS = "no cause or options"


@dataclass(frozen=True, eq=False)
class Example:
    """A training clip, with the content `digest` of its `video` and its candidate windows."""

    clip: Clip
    video: Path
    digest: str
    windows: np.ndarray
    """The frame indices of the candidate windows, (windows, frames)."""
    boxes: BoxTable | None = None
    """The table of `train.boxes`, which all examples share."""

    @property
    def identity(self) -> tuple[object, ...]:
        """All values that training reads from the clip. `run.json` stores their digest, so the format is fixed."""
        record, metadata = self.clip.record, self.clip.dataset.metadata
        texts = [self.clip.prompt, record.prevention, record.question, self.answers]
        kernel = metadata.parameters.sigma_px, metadata.parameters.radius_px
        map_parameters = metadata.cleaning.get_map_key(record) + (kernel if any(kernel) else ())
        boxes = [self.boxes.get_frame_boxes(self.clip.clip_id, self._frames.tolist())] if self.boxes else []
        return self.digest, record.gaze_digest, self.windows.tobytes(), texts, *map_parameters, *boxes

    @cached_property
    def _frames(self) -> np.ndarray:
        return np.unique(self.windows)

    def iter_chunks(self, window: Sequence[int]) -> Iterator[tuple[tuple[int, ...], list[int]]]:
        """Yield the frame indices of each cache chunk that overlaps `window`, with the window's rows in that chunk."""
        chunk_indices, rows = np.divmod(self._frames.searchsorted(window), _FRAMES_PER_CHUNK)
        for chunk_index in np.unique(chunk_indices):
            chunk = self._frames[chunk_index * _FRAMES_PER_CHUNK :][:_FRAMES_PER_CHUNK]
            yield tuple(chunk.tolist()), rows[chunk_indices == chunk_index].tolist()

    @cached_property
    def answers(self) -> list[str]:
        """The correct answer, followed by the clip's incorrect options, without duplicates."""
        record = self.clip.record
        correct_answer = record.options[record.answer or 0] if record.options else record.cause
        return deduplicate_texts([correct_answer, *(record.options or [])]) if correct_answer else []


def normalize_answer(text: str) -> str:
    """Return `text` in a form that ignores letter case and surrounding spaces and periods."""
    return text.casefold().strip(" .")


def deduplicate_texts(texts: Sequence[str]) -> list[str]:
    """Return the non-empty `texts`, keeping the first of those that are equal after normalization."""
    unique_texts: dict[str, str] = {}
    for text in filter(None, texts):
        unique_texts.setdefault(normalize_answer(text), text)
    return list(unique_texts.values())


def find_examples(dataset: Dataset, settings: Settings, stages: Sequence[int]) -> dict[int, list[Example]]:
    """Return the examples of each of `stages`, and log the clips that a stage cannot use."""
    # The default split, "train", stands for all clips in a dataset without splits.
    clips = dataset.select(settings.train.split if dataset.has_splits or settings.train.split != "train" else None)
    examples, exclusions = _filter_clips(clips, settings, stages, _read_training_boxes(dataset, clips, settings))
    messages = [message for stage, group in exclusions.items() for message in _format_exclusions(group, stage)]
    if empty_stages := [stage for stage in stages if not examples[stage]]:
        raise InputError("\n".join([f"{dataset.path} has no clip that stage {empty_stages[0]} can use.", *messages]))
    for message in messages:
        log_on_main_process(message, logging.WARNING)
    return examples


def _read_training_boxes(dataset: Dataset, clips: Sequence[Clip], settings: Settings) -> BoxTable | None:
    if not settings.train.boxes:
        return None
    if not (path := Path(settings.train.boxes)).is_file():
        raise InputError(f"--boxes {path} is not a file. If it has moved, pass its new path.")
    boxes = read_boxes(path, ClipIdResolver(clip.clip_id for clip in dataset))
    if {clip_id for clip_id, _ in boxes.by_clip_and_frame}.isdisjoint({None, *(clip.clip_id for clip in clips)}):
        raise InputError(f"--boxes {path} has no box of a causal entity for any training clip of {dataset.path}.")
    return boxes


def find_validation_examples(dataset: Dataset, settings: Settings) -> list[Example]:
    """Return evenly spaced examples of the split "val" to validate stage 2 on, or none if that split is trained on."""
    clips = [] if settings.train.split.lower() in ("all", "val") else [clip for clip in dataset if clip.split == "val"]
    selected_clips = clips[:: max(1, len(clips) // settings.train.watch_clips)]
    examples, _ = _filter_clips(selected_clips, settings, [2])
    return examples[2]


def _filter_clips(
    clips: list[Clip], settings: Settings, stages: Sequence[int], boxes: BoxTable | None = None
) -> tuple[dict[int, list[Example]], dict[int | None, list[Exclusion]]]:
    """Return the examples and the exclusions by stage. The key None holds the exclusions from every stage."""
    examples: dict[int, list[Example]] = {stage: [] for stage in stages}
    exclusions = defaultdict[int | None, list[Exclusion]](list)
    for clip in show_progress(clips, "Checking clips"):
        if not clip.prompt:
            exclusions[None].append(Exclusion(clip.clip_id, ExclusionReason.NO_PROMPT))
            continue
        try:
            windows = list_collision_windows(
                clip.collision_frame, settings.video.frames, clip.num_frames, clip.fps, settings.video.fps
            )
            video = clip.get_verified_video()
            example = Example(
                clip, video, compute_content_digest(video), _filter_windows(np.array(windows, np.int32), clip), boxes
            )
        except InputError as error:
            exclusions[None].append(Exclusion(clip.clip_id, ExclusionReason.INVALID_VIDEO, str(error)))
            continue
        for stage in stages:
            if reason := _find_exclusion_reason(example, stage, settings):
                exclusions[stage].append(Exclusion(clip.clip_id, reason))
            else:
                examples[stage].append(example)
    return examples, exclusions


def _format_exclusions(exclusions: list[Exclusion], stage: int | None) -> Iterator[str]:
    """Yield one message per reason, with the first few clips."""
    scope = "every stage" if stage is None else f"stage {stage}"
    for reason in ExclusionReason:
        matches = [exclusion for exclusion in exclusions if exclusion.reason is reason]
        if names := [f"{match.item} ({match.detail})" if match.detail else match.item for match in matches]:
            count = format_count(len(names), "clip")
            yield f"Excluded {count} from {scope} for having {reason.value}: {format_truncated_list(names, 3)}"


def _find_exclusion_reason(example: Example, stage: int, settings: Settings) -> ExclusionReason | None:
    if settings.uses_rpfd(stage) and not example.clip.record.prevention:
        return ExclusionReason.NO_PREVENTION
    if settings.uses_grounding(stage) and settings.causal.gaze != "none":
        if not example.clip.has_gaze:
            return ExclusionReason.NO_GAZE
        if not example.clip.find_complete_windows(example.windows).any():
            return ExclusionReason.NO_MAPS
    return ExclusionReason.NO_ANSWERS if settings.uses_grounding(stage) and not example.answers else None


def _filter_windows(windows: np.ndarray, clip: Clip) -> np.ndarray:
    """Return the rows of `windows` that have a gaze map for every frame, or all rows if none has."""
    is_complete = clip.find_complete_windows(windows)
    return windows[is_complete] if is_complete.any() else windows
