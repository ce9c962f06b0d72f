"""Single-pass scoring of predicted maps, either from files in worker processes or from a stream of arrays."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.predictions import SavedMaps, find_predictions
from drivegaze.dataset.reader import Dataset, DatasetHandle
from drivegaze.gaze.map_arrays import as_array, as_map
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import validate_frame_indices
from vidsyn_eval.inputs.splits import resolve_split
from vidsyn_eval.saliency.accumulator import ClipSkipReason, FrameSkipReason, ScoreAccumulator
from vidsyn_eval.saliency.baselines import SplitBaselines, build_baselines
from vidsyn_eval.saliency.causal_boxes import compute_boxes_digest
from vidsyn_eval.saliency.clip_scorer import SaliencyScorer
from vidsyn_eval.saliency.frame_scores import read_annotations, resolve_breakdown_fields
from vidsyn_eval.saliency.messages import format_warnings
from vidsyn_eval.saliency.saved_run import SaliencyScores
from vidsyn_eval.saliency.summary import SaliencyResults, aggregate_scores, collect_frame_scores
from vidsyn_eval.settings import SaliencySettings

logger = logging.getLogger(__name__)

FRAMES_PER_TASK = 256
_SMALL_JOB_FRAMES = 200

PredictionItems = Iterable[tuple[str, Any, Any]]


@check_argument_types
def score_saliency(
    predictions: PathLike | PredictionItems | Mapping[str, Any],
    gaze: PathLike | Dataset,
    settings: SaliencySettings | None = None,
) -> SaliencyScores:
    """Score predicted gaze maps against a dataset, together with the center bias and the human ceiling.

    Args:
        predictions: A directory in the format of `data_specs/predictions.md`; an iterable of (clip_id, frames, maps),
            which is read one item at a time; or a mapping from clip ids to the maps of all frames. `frames` are
            indices from 0. Maps are arrays or tensors (frames, height, width), with or without a channel axis of size
            1. If a frame occurs more than once, its first map is scored.
        gaze: The dataset with the ground truth, or its directory.
        settings: The split, the scored size, the breakdowns and other options. The default is `SaliencySettings()`.

    Returns:
        The scores under the keys that `data_specs/scores.md` lists, such as "nss", "nss_centre" and "nss_human".
        The result is a dict that can also be saved, written as a table, and passed to `compare`.
    """
    settings, dataset = settings or SaliencySettings(), gaze if isinstance(gaze, Dataset) else Dataset(gaze)
    settings = replace(settings, split=resolve_split(dataset, settings.split))
    annotations = read_annotations(dataset)
    fields = resolve_breakdown_fields(settings.by, annotations)
    evaluator, name = _SaliencyEvaluator(dataset, settings), "model"
    if isinstance(predictions, str | os.PathLike):
        evaluator.score_files(Path(predictions))
        name = Path(predictions).resolve().name.encode(errors="backslashreplace").decode()  # JSON requires UTF-8
    elif isinstance(predictions, Mapping):
        evaluator.score_arrays((clip_id, None, maps) for clip_id, maps in predictions.items())
    else:
        evaluator.score_arrays(predictions)
    results = evaluator.collect_results()
    issues = results.count_issues(), results.list_skipped_inputs()
    if (frame_scores := collect_frame_scores(results, annotations)) is None:
        summary = f"No frame of --split {settings.split} has a prediction and gaze."
        raise InputError("\n".join([summary, *format_warnings(*issues, {})]))
    scores = aggregate_scores(results, frame_scores, fields)
    for message in format_warnings(*issues, scores["kld"].protocol["absent"]):
        logger.warning(message)
    return SaliencyScores(name, scores, frame_scores)


class _SaliencyEvaluator:
    """Accumulates the scores of one split, and tracks which frames have a prediction."""

    def __init__(self, dataset: Dataset, settings: SaliencySettings) -> None:
        self._dataset, self._settings, self._handle = dataset, settings, dataset.handle
        split_clips = dataset.select(settings.split)
        self._clips = {clip.clip_id: clip for clip in split_clips if clip.has_maps}
        if not self._clips:
            raise InputError(f"{dataset.path} has no gaze for --split {settings.split}. Import it with its gaze maps.")
        self._ids_without_gaze = [clip.clip_id for clip in split_clips if not clip.has_maps]
        self._boxes_digest = compute_boxes_digest(self._clips.values())
        self._unknown_names: list[str] = []
        self._unrequested_ids: set[str] = set()
        self._prediction_masks: dict[str, np.ndarray] = {}
        self._accumulators: dict[str, ScoreAccumulator] = defaultdict(ScoreAccumulator)
        self._duplicate_count = 0

    @property
    def _baselines(self) -> SplitBaselines:
        return build_baselines(self._handle, self._settings.split, self._settings.workers)

    def score_files(self, root: Path) -> None:
        """Score the predictions in the directory `root`, in worker processes."""
        index = find_predictions(root, self._dataset, list(self._clips.values()), self._settings)
        self._unknown_names, self._unrequested_ids = index.unknown_names, index.unrequested_ids
        tasks = []
        for clip_id, maps in index.maps_by_clip.items():
            self._register_frames(self._clips[clip_id], maps.frames)
            for start in range(0, len(maps.frames), FRAMES_PER_TASK):
                chunk = maps.select_range(start, start + FRAMES_PER_TASK)
                tasks.append((self._handle, clip_id, chunk, self._baselines, self._settings))
        is_small_job = sum(len(maps.frames) for maps in index.maps_by_clip.values()) <= _SMALL_JOB_FRAMES
        with WorkerPool(self._settings.workers) as pool:
            results = pool.map(_score_saved_maps, tasks, "Scoring", small=is_small_job)
            for (_, clip_id, *_), accumulator in zip(tasks, results, strict=True):
                self._accumulators[clip_id].update(accumulator)

    def score_arrays(self, items: PredictionItems) -> None:
        """Score (clip_id, frames, maps) `items` in this process. `frames` of None means all frames of the clip."""
        previous_clip, scorer = None, None
        for clip, frames, maps in self._validate_items(items):
            if scorer is None or clip is not previous_clip:
                previous_clip, scorer = clip, SaliencyScorer(clip, self._baselines, self._settings)
            new_indices = self._register_frames(clip, frames)
            images = (as_map(maps[index], f"Each map for clip '{clip.clip_id}'") for index in new_indices)
            self._accumulators[clip.clip_id].update(scorer.score_frames(frames[new_indices], images))

    def _validate_items(self, items: PredictionItems) -> Iterator[tuple[Clip, np.ndarray, Any]]:
        for clip_id, frames, maps in items:
            if not isinstance(clip_id, str) or clip_id not in self._dataset:
                examples = format_truncated_list(self._clips, 3)
                raise InputError(f"{self._dataset.path} has no clip {clip_id!r}. Expected one id, such as {examples}.")
            if (clip := self._clips.get(clip_id)) is None:
                self._unrequested_ids.add(clip_id)
                continue
            indices = np.arange(clip.num_frames) if frames is None else as_array(frames)
            if indices.ndim == 0:
                indices, maps = indices[None], [maps]
            if indices.shape != (len(maps),) or (indices.size and indices.dtype.kind not in "iu"):
                raise InputError(
                    f"Clip '{clip_id}' has {format_count(len(maps), 'map')} for {format_count(indices.size, 'frame')} "
                    f"({indices.dtype}). Expected (clip_id, frames, maps), with one integer frame index per map."
                )
            yield clip, validate_frame_indices(indices, clip.num_frames, f"Clip '{clip_id}'"), maps

    def _register_frames(self, clip: Clip, frames: np.ndarray) -> list[int]:
        """Mark `frames` as predicted, and return the indices into `frames` of those not marked before.

        Overlapping windows and padded samplers repeat frames.
        """
        is_predicted = self._prediction_masks.setdefault(clip.clip_id, np.zeros(clip.num_frames, bool))
        _, first_indices = np.unique(frames, return_index=True)
        new_indices = first_indices[~is_predicted[frames[first_indices]]]
        is_predicted[frames] = True
        self._duplicate_count += len(frames) - len(new_indices)
        return new_indices.tolist()

    def collect_results(self) -> SaliencyResults:
        """Return the accumulated values, with the clips and frames that were not scored."""
        for clip_id, is_predicted in self._prediction_masks.items():
            frames = np.setdiff1d(np.flatnonzero(~is_predicted), self._clips[clip_id].record.stored_missing or [])
            if len(frames):
                self._accumulators[clip_id].skipped_frames[FrameSkipReason.NO_PREDICTION] = frames.tolist()
        skipped_clips = {
            ClipSkipReason.NO_PREDICTION: [clip_id for clip_id in self._clips if clip_id not in self._prediction_masks],
            ClipSkipReason.NO_GAZE: self._ids_without_gaze,
            ClipSkipReason.OTHER_SPLIT: sorted(self._unrequested_ids - set(self._ids_without_gaze)),
            ClipSkipReason.UNKNOWN_CLIP: self._unknown_names,
        }
        clips = [clip for clip_id, clip in self._clips.items() if clip_id in self._prediction_masks]
        return SaliencyResults(
            clips,
            self._accumulators,
            skipped_clips,
            self._duplicate_count,
            self._baselines,
            self._settings,
            self._boxes_digest,
        )


def _score_saved_maps(task: tuple[DatasetHandle, str, SavedMaps, SplitBaselines, SaliencySettings]) -> ScoreAccumulator:
    handle, clip_id, maps, baselines, settings = task
    return SaliencyScorer(handle.open()[clip_id], baselines, settings).score_frames(maps.frames, maps.read())
