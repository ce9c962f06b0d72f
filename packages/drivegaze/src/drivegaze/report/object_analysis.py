"""The report's tables of gaze on objects: hit rates and lead times, or fractions of the map."""

import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from drivegaze.aoi import compute_aoi_table, summarize_aoi
from drivegaze.aoi.map_measures import measure_maps
from drivegaze.aoi.objects import ObjectBatch
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.utils.commands import allow_pandas_import
from drivegaze.utils.errors import InputError
from drivegaze.utils.logging import show_progress

if TYPE_CHECKING:
    import pandas as pd

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ObjectSummary:
    """The `rows` of `summarize_aoi` for the column `by`, or for one group if None, with the group under "group"."""

    by: str | None
    causal_only: bool
    rows: list[dict[Any, Any]]


def summarize_sample_objects(dataset: Dataset, seed: int, thread_count: int) -> list[ObjectSummary]:
    """Summarize the fixations on the causal objects, or on all objects if none is causal."""
    allow_pandas_import()
    try:
        table = compute_aoi_table(dataset, workers=thread_count)
    except InputError as error:  # the other sections need neither fixations nor boxes
        logger.warning(f"The report omits the gaze on objects. {error}")
        return []
    return _summarize_table(table, dataset, seed, with_all_objects=not table["causal"].any())


def summarize_map_objects(
    dataset: Dataset, clip_ids: Collection[str], seed: int, thread_count: int
) -> list[ObjectSummary]:
    """Summarize the fractions of the map on the causal objects and on all objects of the clips `clip_ids`."""

    def measure_clip(clip: Clip) -> pa.Table:
        return measure_maps(clip, ObjectBatch.from_tables([clip.read_box_table()], margins=np.zeros((1, 2))))

    if not (clips := [dataset[clip_id] for clip_id in clip_ids if dataset[clip_id].has_boxes]):
        return []
    allow_pandas_import()
    with ThreadPoolExecutor(thread_count) as executor:
        tables = list(show_progress(executor.map(measure_clip, clips), "Measuring gaze", len(clips)))
    return _summarize_table(pa.concat_tables(tables).to_pandas(), dataset, seed, with_all_objects=True)


def _summarize_table(table: "pd.DataFrame", dataset: Dataset, seed: int, with_all_objects: bool) -> list[ObjectSummary]:
    groupings: list[tuple[str | None, bool]] = [(None, True), ("kind", True)]
    if any(clip.record.accident_type for clip in dataset):
        groupings.append(("accident_type", True))
    if with_all_objects and not table["causal"].all():
        groupings.append(("kind", False))
    summaries = []
    for by, causal_only in groupings:
        groups = summarize_aoi(table, dataset, by, causal_only=causal_only, seed=seed).rename(columns={by: "group"})
        if len(groups):
            summaries.append(ObjectSummary(by, causal_only, groups.to_dict("records")))
    return summaries
