"""Fixed-length windows with and without an accident, which provide negatives for a dataset of only accidents."""

from typing import NamedTuple

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.windows import compute_window_span, select_window_ending_at
from drivegaze.utils.arguments import check_argument_types


class LabeledWindow(NamedTuple):
    """The frame indices of a window, and whether its last frame is a collision."""

    frames: list[int]
    accident: bool


@check_argument_types
def labelled_windows(clip: Clip, length: int) -> list[LabeledWindow]:
    """List a clip's accident window and accident-free window, sampled at up to 30 fps.

    The accident window ends at the collision. If the clip has an `abnormal_frame`, the accident-free window is the last
    one before both that frame and the accident window. A clip without a collision has only its last window.

    Args:
        clip: A clip of a dataset.
        length: The number of frames in a window.

    Returns:
        A pair (frames, accident) for each window that fits in the clip.
    """
    span, collision, abnormal = compute_window_span(length, clip.fps), clip.collision_frame, clip.record.abnormal_frame
    if collision is None:
        ends = [(clip.valid_frame_range[-1], False)]
    else:
        ends = [(collision, True)] + ([] if abnormal is None else [(min(abnormal - 1, collision - span), False)])
    return [
        LabeledWindow(select_window_ending_at(last_frame, length, clip.num_frames, clip.fps), is_accident)
        for last_frame, is_accident in ends
        if last_frame >= span - 1
    ]


@check_argument_types
def source_clip(clip: Clip) -> str:
    """Return the id of the real clip that `clip` was generated from, or its own id if it is real.

    Clips with the same source are not independent.
    """
    return str(clip.record.get_column("source_clip") or clip.clip_id)
