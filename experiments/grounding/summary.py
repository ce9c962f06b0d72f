"""Scoring the selected tokens against the true boxes and the swaps with the entity judge, as results.json."""

import json
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from scipy import stats

import drivegaze
import vidsyn_eval
from drivegaze.formats.manifest import read_manifest
from drivegaze.video import read_frames
from study import read_entity_tracks
from vidsyn.generation.preview import draw_outline
from vidsyn.settings import load_preset

SELECTED_FRACTION, _SHEET_FRAME, _SHEET_COLUMNS = 0.25, 10, 3


def get_entity_tokens(tracks: np.ndarray, grid: Sequence[int]) -> np.ndarray:
    """Return bool (clips, frames, tokens): the cells that a box covers at least half of, or else its best cell."""
    overlaps = []
    for axis, cell_count in ((1, grid[0]), (0, grid[1])):
        start, end, cells = (
            tracks[..., axis, None] * cell_count,
            tracks[..., axis + 2, None] * cell_count,
            np.arange(cell_count),
        )
        overlaps.append((np.minimum(end, cells + 1) - np.maximum(start, cells)).clip(min=0))
    coverage = (overlaps[0][..., None] * overlaps[1][..., None, :]).reshape(*tracks.shape[:2], -1)
    return coverage >= np.minimum(0.5, coverage.max(axis=-1, keepdims=True))


def compute_recall(scores: np.ndarray, is_entity: np.ndarray) -> np.ndarray:
    """Return, for each clip, the mean fraction of the entity's tokens among a frame's top-scoring quarter."""
    ranks = (-scores.reshape(is_entity.shape)).argsort(axis=-1, kind="stable").argsort(axis=-1)
    is_selected = ranks < round(SELECTED_FRACTION * is_entity.shape[-1])
    return ((is_selected & is_entity).sum(axis=-1) / is_entity.sum(axis=-1)).mean(axis=1)


def compute_interval(values: np.ndarray) -> list[float]:
    """Return the mean and its 95% t interval, in percent."""
    bounds = stats.t.interval(0.95, len(values) - 1, values.mean(), max(stats.sem(values), 1e-12))
    return [round(100 * float(value), 1) for value in (values.mean(), *bounds)]


def summarize_tokens(work_directory: Path) -> dict[str, dict[str, list[float]]]:
    tracks, training_tracks = (
        read_entity_tracks(directory, drivegaze.open(directory / "dataset").select(split))
        for directory, split in ((work_directory / "held-out", "all"), (work_directory / "training", "train"))
    )
    rows = {}
    for path in sorted(work_directory.glob("variants/*.npz")):
        arrays = np.load(path)
        is_entity = get_entity_tokens(tracks[:, arrays["frame_indices"]], arrays["prompted"].shape[2:])
        row = {name: compute_recall(arrays[name], is_entity) for name in ("prompted", "unprompted")}
        rows[path.stem] = row | {"answer_accuracy": arrays["is_answer_correct"] * 1.0}
    grid = load_preset("miniature").causal.grid
    is_entity, is_training_entity = get_entity_tokens(tracks, grid), get_entity_tokens(training_tracks, grid)
    position_prior = (is_training_entity / is_training_entity.sum(axis=-1, keepdims=True)).mean(axis=(0, 1))
    rows["usual position"] = {"prompted": compute_recall(np.broadcast_to(position_prior, is_entity.shape), is_entity)}
    rows["upper bound"] = {"prompted": compute_recall(is_entity * 1.0, is_entity)}
    return {name: {key: compute_interval(values) for key, values in row.items()} for name, row in rows.items()}


def summarize_swaps(edits_directory: Path, held_out_directory: Path) -> dict[str, list[float]]:
    settings = vidsyn_eval.Settings(detector="synthetic")
    scores = vidsyn_eval.evaluate(
        edits_directory, ["entity", "afd"], gaze=held_out_directory / "dataset", settings=settings
    )
    return {name: [round(value, 1) for value in (score.value, score.low, score.high)] for name, score in scores.items()}


def write_contact_sheet(edits_directory: Path, path: Path, limit: int | None = None) -> None:
    """Write one frame of each edit, unselected and in order, beside its source with the region outlined."""
    tiles = []
    for entry in read_manifest(edits_directory)[:limit]:
        (source,) = read_frames(entry.source, [entry.source_frames[_SHEET_FRAME]])
        (edit,), (mask,) = (
            read_frames(edits_directory / name, [_SHEET_FRAME]) for name in (entry.video, entry.region.masks)
        )
        tile = np.pad(np.hstack([draw_outline(source, mask[..., 0] > 0), edit]), ((24, 0), (0, 6), (0, 0)))
        tiles.append(
            cv2.putText(tile, entry.group, (4, 17), cv2.FONT_HERSHEY_SIMPLEX, 0.55, (255, 255, 255), 1, cv2.LINE_AA)
        )
    tiles += [np.zeros_like(tiles[0])] * (-len(tiles) % _SHEET_COLUMNS)
    rows = [np.hstack(tiles[index : index + _SHEET_COLUMNS]) for index in range(0, len(tiles), _SHEET_COLUMNS)]
    cv2.imwrite(str(path), np.vstack(rows)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 85])


def write_summary(work_directory: Path) -> None:
    results = {"tokens": summarize_tokens(work_directory), "swaps": {}}
    for directory in sorted((work_directory / "edits").iterdir()):
        results["swaps"][directory.name] = summarize_swaps(directory, work_directory / "held-out")
        write_contact_sheet(directory, work_directory / f"{directory.name}.jpg")
    (work_directory / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    for table in results.values():
        print(pd.DataFrame(table).T.to_string(), end="\n\n")
