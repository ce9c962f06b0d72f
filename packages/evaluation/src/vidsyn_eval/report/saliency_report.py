"""The HTML report of one attention model, with its scores and its best and worst clips."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.predictions import find_predictions
from drivegaze.dataset.reader import Dataset
from drivegaze.report import drawing
from drivegaze.report.charts import encode_data_url
from drivegaze.report.panels import BOX_COLORS
from drivegaze.report.predicted_maps import ClipPrediction
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from vidsyn_eval.metrics.saliency import METRIC_LABELS
from vidsyn_eval.metrics.sampling import select_evenly_spaced
from vidsyn_eval.output_files import REPORT_FILE
from vidsyn_eval.report import formatting
from vidsyn_eval.report.pages import write_page
from vidsyn_eval.report.saliency import CEILING_LEGEND, build_sections
from vidsyn_eval.saliency.causal_boxes import read_causal_boxes
from vidsyn_eval.saliency.frame_scores import FrameScores
from vidsyn_eval.saliency.messages import format_warnings
from vidsyn_eval.saliency.saved_run import SaliencyScores
from vidsyn_eval.settings import SaliencySettings

RANKING_METRIC = "cc"
"""CC is defined for every dataset, and it is bounded, so that a single frame cannot determine a clip's rank."""
CLIPS_PER_SECTION, FRAMES_PER_CLIP = 4, 4
_MAX_PANEL_SIZE = (270, 480)


@dataclass(frozen=True)
class _FrameExample:
    """One frame with the gaze and with the prediction overlaid, as data URLs."""

    frame: int
    time_to_collision_s: float | None
    value: float
    gaze_url: str
    prediction_url: str


@dataclass(frozen=True)
class _ClipExample:
    """A clip with its `means` by score key. `video_error` says why its frames are not shown, if they are not."""

    clip: Clip
    means: dict[str, float]
    frames: list[_FrameExample]
    video_error: str | None


@check_argument_types
def write_saliency_report(
    path: PathLike,
    scores: SaliencyScores,
    predictions: PathLike,
    gaze: PathLike | Dataset,
    settings: SaliencySettings | None = None,
) -> None:
    """Write a self-contained HTML page with a model's scores, and frames of its best and worst clips by CC.

    Args:
        path: The output file, which must end in .html. An existing file is replaced only if it is such a report.
        scores: The result of `score_saliency` or `SaliencyScores.load`.
        predictions: The directory of predictions that was scored.
        gaze: The dataset that was scored against, or its directory.
        settings: The settings that were passed to `score_saliency`. The default is `SaliencySettings()`.
    """
    REPORT_FILE.check_path(Path(path))
    dataset, protocol = gaze if isinstance(gaze, Dataset) else Dataset(gaze), scores["kld"].protocol
    if dataset.metadata.revision != protocol["dataset_revision"]:
        raise InputError(
            f"{dataset.path} has the revision {dataset.metadata.revision}, but `scores` were computed against "
            f"{protocol['dataset_revision']}. Score the predictions again."
        )
    # All clips are indexed, because the numbering of the files is inferred from all of them.
    clips = dataset.select(protocol["split"])
    maps_by_clip = find_predictions(
        Path(predictions), dataset, [clip for clip in clips if clip.has_maps], settings or SaliencySettings()
    ).maps_by_clip
    frame_scores, clip_ids = scores.frame_scores, scores.frame_scores.clip_ids
    if missing_ids := sorted(set(clip_ids) - maps_by_clip.keys()):
        raise InputError(f"{predictions} has no prediction for the scored clips {format_truncated_list(missing_ids)}.")
    keys = [key for key in (*METRIC_LABELS, f"{RANKING_METRIC}_centre") if key in frame_scores.values]
    means = {key: frame_scores.compute_clip_means(key) for key in keys}

    def render_example(index: int) -> _ClipExample:
        prediction = ClipPrediction(scores.name, maps_by_clip[clip_ids[index]], protocol["log_density"])
        clip_means = {key: float(values[index]) for key, values in means.items() if not np.isnan(values[index])}
        return _render_clip(dataset[clip_ids[index]], prediction, frame_scores, index, clip_means)

    write_page(
        Path(path),
        "saliency.html",
        scores=scores,
        dataset_name=dataset.name,
        metrics=[metric for metric in METRIC_LABELS if metric in scores],
        ranking_metric=RANKING_METRIC,
        sections=build_sections(scores),
        ceiling_legend=CEILING_LEGEND,
        abbreviations=formatting.list_abbreviations(scores),
        warnings=format_warnings(protocol["counts"], protocol.get("left_out", {}), protocol.get("absent", {})),
        box_color=BOX_COLORS[True],
        examples={title: list(map(render_example, indices)) for title, indices in _rank_clips(means[RANKING_METRIC])},
    )


def _rank_clips(means: np.ndarray) -> Iterator[tuple[str, list[int]]]:
    """Yield the title and the indices into `means` of the best clips and of the worst, none of them twice."""
    ranking = np.argsort(-means, kind="stable")[: np.count_nonzero(~np.isnan(means))].tolist()
    best_count = min(CLIPS_PER_SECTION, (len(ranking) + 1) // 2)
    yield "Best", ranking[:best_count]
    yield "Worst", ranking[best_count:][::-1][:CLIPS_PER_SECTION]


def _render_clip(
    clip: Clip, prediction: ClipPrediction, scores: FrameScores, clip_index: int, means: dict[str, float]
) -> _ClipExample:
    start, stop = scores.clip_offsets[clip_index : clip_index + 2]
    rows = start + np.array(select_evenly_spaced(stop - start, FRAMES_PER_CLIP))
    frames, size = scores.frames[rows], drawing.fit_size(clip, _MAX_PANEL_SIZE)
    images, video_error = np.stack([drawing.create_background(size)] * len(frames)), None
    try:
        images = clip.frames(frames, size)
    except InputError, OSError:  # the message has local paths, which do not belong in a page that is shared
        video_error = "Its video is missing or unreadable." if clip.video else "The dataset has no video for it."
    box_frames, boxes = read_causal_boxes(clip)

    def render_panel(image: np.ndarray, heatmap: np.ndarray | None, frame: int) -> str:
        panel = image.copy() if heatmap is None else drawing.blend_heatmap(image, heatmap)
        for box in boxes[box_frames == frame]:
            drawing.draw_box(panel, box, BOX_COLORS[True], 2)
        _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(panel, cv2.COLOR_RGB2BGR), [cv2.IMWRITE_JPEG_QUALITY, 85])
        return encode_data_url("jpeg", jpeg.tobytes())

    examples = []
    for row, image, *maps in zip(
        rows, images, clip.maps(frames, size), prediction.iter_maps(frames, size), strict=True
    ):
        frame, time_s = int(scores.frames[row]), float(scores.times_to_collision_s[row])
        gaze_url, prediction_url = (render_panel(image, heatmap, frame) for heatmap in maps)
        value = float(scores.values[RANKING_METRIC][row])
        examples.append(_FrameExample(frame, None if np.isnan(time_s) else time_s, value, gaze_url, prediction_url))
    return _ClipExample(clip, means, examples, video_error)
