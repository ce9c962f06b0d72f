"""The fractions of the gaze maps and of the frames that lie on each object."""

import numpy as np
import pyarrow as pa

from drivegaze.aoi.objects import ObjectBatch
from drivegaze.dataset.clip import Clip
from drivegaze.gaze.aoi import compute_map_fractions

_BATCH_PIXELS = 1 << 24


def measure_maps(clip: Clip, objects: ObjectBatch) -> pa.Table:
    """Return the rows of the AOI table for one clip without samples of individual subjects, one for each object."""
    frames, starts = np.unique(objects.frames, return_index=True)
    stops, map_fractions = np.append(starts[1:], len(objects.frames)), np.full(len(objects.frames), np.nan)
    batch_size, object_count = max(_BATCH_PIXELS // (clip.height * clip.width), 1), len(objects.labels)
    for offset in range(0, len(frames), batch_size):
        for index, gaze_map in enumerate(clip.float_maps(frames[offset : offset + batch_size]), offset):
            if gaze_map.any():
                rows = slice(starts[index], stops[index])
                map_fractions[rows] = compute_map_fractions(gaze_map, objects.boxes[rows])
    has_map = ~np.isnan(map_fractions)
    indices, boxes = objects.box_objects[has_map], objects.boxes[has_map].astype(np.float64)
    frame_counts = np.bincount(indices, minlength=object_count)
    divisors = np.where(frame_counts, frame_counts, np.nan)
    return pa.table(
        {
            "clip_id": pa.repeat(clip.clip_id, object_count),
            **{name: objects.labels[name] for name in objects.labels.column_names},
            "frame_count": frame_counts,
            "map_fraction": np.bincount(indices, map_fractions[has_map], object_count) / divisors,
            "area_fraction": np.bincount(indices, (boxes[:, 2:] - boxes[:, :2]).prod(axis=1), object_count) / divisors,
        }
    )
