"""Checks of the rows of `clips.parquet` and `recordings.parquet`. Any field of a record may be None until checked."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import pairwise

from drivegaze.dataset import schema
from drivegaze.dataset.annotations import KEY_FRAME_COLUMNS
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.schema import CLIPS_FILE, RECORDINGS_FILE, DatasetMetadata
from drivegaze.gaze.alignment import MAX_FPS
from drivegaze.gaze.maps import MAX_SIDE_PX
from drivegaze.utils.files import is_safe_relative_path
from drivegaze.validation.problems import ProblemCollector

_Ranges = dict[str, tuple[float, float]]

SHARD_NAME_PATTERN = re.compile(r"gaze/[0-9a-f]{16}\.parquet")
_COUNT_COLUMNS = ("num_samples", "num_valid", "num_off_picture", "num_past_end", "num_used")
_CLIP_RANGES: _Ranges = {
    "width": (1, MAX_SIDE_PX),
    "height": (1, MAX_SIDE_PX),
    "fps": (0.01, MAX_FPS),
    "stored_fps": (0.01, MAX_FPS),
    "num_frames": (1, schema.MAX_FRAMES),
    "gaze_row_group": (0, math.inf),
    "left_out_row_group": (0, math.inf),
}
_NON_NEGATIVE_COLUMNS = ("presentation", "duration_us", "rate_hz", "precision_px", "accuracy_deg", *_COUNT_COLUMNS)
_TRIAL_RANGES: _Ranges = {**dict.fromkeys(_NON_NEGATIVE_COLUMNS, (0, math.inf)), "data_loss": (0, 1)}
_CLIP_REQUIRED = ("clip_id", "width", "height", "fps", "fps_assumed", "num_frames", "has_points")
_TRIAL_REQUIRED = [name for name in schema.RECORDINGS.names if name not in {"precision_px", *schema.OPTIONAL_COLUMNS}]
_IMPORTED_TRIAL_REQUIRED = ("clip_id", "subject", "presentation", "num_used")
_PRESENTATION_COLUMNS = ("subject", "recording", "stimulus", "onset_us")
"""The columns that must be equal in all trials of one presentation."""
_ANNOTATION_HINT = "Correct annotations.csv, and run `drivegaze build-maps --out DATASET --annotations FILE`."


def check_clips(
    clips: list[ClipRecord], metadata: DatasetMetadata | None, problems: ProblemCollector
) -> dict[str, ClipRecord]:
    """Check the rows of `clips.parquet`, and return by id those that are valid enough to check files against."""
    clip_ids = [clip.clip_id for clip in clips if clip.clip_id is not None]
    id_counts = Counter(clip_ids)
    if not clips:
        problems.add_problem(CLIPS_FILE, "has no rows")
    problems.add_if_any(CLIPS_FILE, "has duplicate ids", [clip_id for clip_id, count in id_counts.items() if count > 1])
    problems.add_if_any(
        CLIPS_FILE, "is not sorted by id", [right for left, right in pairwise(clip_ids) if right < left]
    )
    valid_clips = {}
    for index, clip in enumerate(clips):
        location = clip.clip_id or f"row {index}"
        errors = list(_find_value_errors(clip, _CLIP_REQUIRED, _CLIP_RANGES)) or list(_find_clip_errors(clip, metadata))
        for error in errors:
            problems.add_problem(CLIPS_FILE, error, location)
        if not errors and id_counts[clip.clip_id] == 1:
            valid_clips[clip.clip_id] = clip
            for error in _find_annotation_errors(clip):
                problems.add_problem(CLIPS_FILE, error, location, hint=_ANNOTATION_HINT)
    return valid_clips


def _find_value_errors(record: ClipRecord | TrialRecord, required: Iterable[str], ranges: _Ranges) -> Iterator[str]:
    yield from (f"{column} is empty" for column in required if getattr(record, column) in (None, ""))
    for column, (low, high) in ranges.items():
        if (value := getattr(record, column)) is not None and not (low <= value <= high and math.isfinite(value)):
            yield f"{column} must be " + (f"finite and >= {low:,}" if high == math.inf else f"from {low:,} to {high:,}")


def _find_clip_errors(clip: ClipRecord, metadata: DatasetMetadata | None) -> Iterator[str]:
    for root_column, columns in (("video_root", ["video"]), ("stored_root", ["stored_maps", "stored_fixations"])):
        root = clip.get_column(root_column)
        paths = {column: path for column in columns if (path := clip.get_column(column)) is not None}
        if bool(paths) != (root is not None):
            yield f"only one of {columns[0]} and {root_column} is set"
        elif paths and metadata and root not in metadata.roots:
            yield f"{root_column} is not one of the roots in dataset.json"
        for column, path in paths.items():
            if not is_safe_relative_path(path):
                yield f"{column} is not a relative path inside its root"
    crop, edges_us = clip.stored_crop, clip.frame_edges_us
    if crop is not None and (len(crop) != 4 or None in crop or min(crop) < 0 or min(crop[2:]) < 1):
        yield "stored_crop is not a valid [left, top, width, height]"
    if any(frame is None or not 0 <= frame < clip.num_frames for frame in clip.stored_missing or []):
        yield "stored_missing has frames outside the clip"
    if edges_us is not None:
        is_complete = len(edges_us) == clip.num_frames + 1 and None not in edges_us
        if not is_complete or edges_us[0] or any(end <= start for start, end in pairwise(edges_us)):
            yield "frame_edges_us must have num_frames + 1 values that increase from 0"
    if clip.has_points and not SHARD_NAME_PATTERN.fullmatch(clip.gaze_shard or ""):
        yield "gaze_shard is not gaze/<digest>.parquet"
    if not clip.has_points and any(value is not None for value in (clip.gaze_shard, clip.gaze_row_group, clip.maps)):
        yield "has_points is false, but gaze_shard, gaze_row_group or maps is set"
    if clip.maps not in (None, schema.get_maps_directory(clip.clip_id)):
        yield "maps is not clips/<clip_id>/maps"


def _find_annotation_errors(clip: ClipRecord) -> Iterator[str]:
    # Without a video, num_frames counts only the frames that were presented, so annotations may exceed it.
    stop = clip.num_frames if clip.video else math.inf
    yield from (
        f"{name} is outside the clip" for name in KEY_FRAME_COLUMNS if not 0 <= (clip.get_column(name) or 0) < stop
    )
    options, answer = clip.options or [], clip.answer
    if (options or answer is not None) and (len(options) < 2 or None in options or answer not in range(len(options))):
        yield "answer is not the index of one of two or more options"
    if clip.split and clip.split != clip.split.lower():
        yield "split is not lowercase"


def check_trials(
    trials: list[TrialRecord], clip_ids: set[str] | None, metadata: DatasetMetadata | None, problems: ProblemCollector
) -> dict[str, list[TrialRecord]]:
    """Check the rows of `recordings.parquet` against `clip_ids`, if available, and return them by clip id."""
    trials_by_clip, trial_keys = defaultdict(list), set()
    first_trials: dict[int, TrialRecord] = {}
    required = _IMPORTED_TRIAL_REQUIRED if metadata and metadata.imported else _TRIAL_REQUIRED
    for trial in trials:
        errors = list(_find_value_errors(trial, required, _TRIAL_RANGES)) or list(_find_trial_errors(trial, metadata))
        if clip_ids is not None and trial.clip_id not in clip_ids:
            errors.append("refers to clips that are not in clips.parquet")
        if (key := (trial.clip_id, trial.presentation)) in trial_keys:
            errors.append("has duplicate trials")
        trial_keys.add(key)
        first = first_trials.setdefault(trial.presentation, trial)
        if any(getattr(trial, name) != getattr(first, name) for name in _PRESENTATION_COLUMNS if name in required):
            errors.append("one presentation has several subjects, recordings, stimuli or onsets")
        for error in errors:
            problems.add_problem(RECORDINGS_FILE, error, f"{trial.clip_id} (presentation {trial.presentation})")
        trials_by_clip[trial.clip_id].append(trial)
    return trials_by_clip


def _find_trial_errors(trial: TrialRecord, metadata: DatasetMetadata | None) -> Iterator[str]:
    # A value that an imported dataset does not have becomes NaN, for which all comparisons below are false.
    values = (getattr(trial, column) for column in (*_COUNT_COLUMNS, "duration_us", "rate_hz", "data_loss"))
    sample_count, valid_count, off_stimulus_count, past_end_count, used_count, duration_us, rate_hz, data_loss = (
        math.nan if value is None else value for value in values
    )
    if abs(valid_count - off_stimulus_count - past_end_count - used_count) > 0:
        yield "num_valid is not the sum of num_off_picture, num_past_end and num_used"
    if valid_count > sample_count:
        yield "num_valid exceeds num_samples"
    # The expected sample count is an integer, so a difference of up to two samples is a rounding error.
    if abs((1 - data_loss) * max(duration_us * rate_hz / 1e6, sample_count, 1) - valid_count) > 2.01:
        yield "data_loss is inconsistent with num_valid, duration_us and rate_hz"
    if trial.left_out == "":
        yield "left_out must be null or a reason, not an empty string"
    if metadata and not metadata.imported and not metadata.parameters.subject_names:
        match = re.fullmatch(r"(S\d+)-R\d+", trial.recording)
        if not match or match[1] != trial.subject:
            yield "subject or recording is not a code, although subject_names is false in dataset.json"
