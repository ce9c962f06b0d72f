"""Baselines for a synthetic study: how often heuristics on the boxes alone select the causal entity."""

from pathlib import Path
from typing import TYPE_CHECKING

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike

if TYPE_CHECKING:
    import pandas as pd

_MIN_VISIBLE_FRACTION = 0.5
_WINDOW_LENGTH = 16


@check_argument_types
def shortcut_scores(study: PathLike) -> "pd.DataFrame":
    """Score heuristics that select a box without modeling the accident, such as the largest or the lowest box.

    In each frame, the candidates are the causal entity and the road users that are at least half visible.

    Args:
        study: A directory that `write_study` or `drivegaze demo` wrote.

    Returns:
        A table with a row for each heuristic and a column for each phase of the clips. A value is the fraction of the
        frames, from 0 to 1, in which the heuristic selects the causal entity, with ties split equally. The last row is
        the mean fraction of the entity's box that lies in the central quarter of the image.
    """
    import pandas as pd  # deferred, because it is slow to import and the rendering workers do not need it

    paths = [Path(study) / name for name in ("boxes.csv", "annotations.csv")]
    if missing := [path.name for path in paths if not path.is_file()]:
        raise InputError(f"{study} has no {' or '.join(missing)}. Specify a directory that `drivegaze demo` wrote.")
    boxes, clips = map(pd.read_csv, paths)
    boxes = boxes[(boxes.visible >= _MIN_VISIBLE_FRACTION) | (boxes.causal == 1)]
    boxes = boxes.merge(clips[["clip_id", "abnormal_frame", "collision_frame"]])
    frames_to_collision = boxes.collision_frame - boxes.frame
    phase_masks = {
        "before abnormal": boxes.frame < boxes.abnormal_frame,
        "abnormal to collision": (boxes.frame >= boxes.abnormal_frame) & (frames_to_collision >= 0),
        f"last {_WINDOW_LENGTH} frames": frames_to_collision.between(0, _WINDOW_LENGTH - 1),
        "collision frame": frames_to_collision == 0,
    }
    return pd.DataFrame({name: _score_heuristics(boxes[mask]) for name, mask in phase_masks.items()})


def _score_heuristics(boxes: "pd.DataFrame") -> dict[str, float]:
    area, frame_keys = (boxes.x1 - boxes.x0) * (boxes.y1 - boxes.y0), [boxes.clip_id, boxes.frame]
    priorities = {
        "largest box": area,
        "box nearest the centre": -((boxes.x0 + boxes.x1 - 1) ** 2) - (boxes.y0 + boxes.y1 - 1) ** 2,
        "lowest box": boxes.y1,
        "commonest kind": area.groupby([*frame_keys, boxes.kind]).transform("size"),
        "random box": area * 0,
    }
    scores = {}
    for name, priority in priorities.items():
        is_selected = priority == priority.groupby(frame_keys).transform("max")
        scores[name] = float(boxes[is_selected].groupby(["clip_id", "frame"]).causal.mean().mean())
    clipped = boxes[["x0", "y0", "x1", "y1"]].clip(0.25, 0.75)
    central_fraction = (clipped.x1 - clipped.x0) * (clipped.y1 - clipped.y0) / area
    return scores | {"share of its box in the middle quarter": float(central_fraction[boxes.causal == 1].mean())}
