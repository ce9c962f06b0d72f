"""The paper's three experiments (section 5.1) as lists of requests, each with a clip, a window and a prompt.

The experiments are accident editing (AEdit), normal-to-accident (N2A) and text-to-video (T2V). A list depends only on
the annotations and the seed, not on the model or on which video files exist.
"""

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset, is_dataset
from drivegaze.dataset.windows import compute_window_span, select_window_ending_at
from drivegaze.formats.prompts import SWAP_GROUPS, find_entities, find_main_entity, get_collision_clause
from drivegaze.tables.values import escape_formula
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import compute_digest, write_text
from vidsyn.generation.requests import Request, build_swap_request
from vidsyn.generation.sources import (
    Source,
    find_normal_window,
    get_last_normal_frame,
    get_other_clip_frames,
    select_clips,
)

logger = logging.getLogger(__name__)

EDITS_PER_GROUP, N2A_WINDOW_COUNT, T2V_PROMPT_COUNT = 500, 2000, 500
ACCIDENT_SOURCE, NORMAL_SOURCE = "DADA", "BDD-A"
"""The values of the `source` column for the paper's datasets."""
_WINDOW_FRAMES = 16
_COLLISION_OFFSETS = range(-12, 4)
"""The offsets from the collision at which a window may end, in frames at the window's frame rate."""


def select_protocol_clips(path: Path, split: str | None, paper_source: str) -> list[Clip]:
    """Return the clips of `split`. "auto" selects all clips from `paper_source`, or `test` if there are none."""
    if not is_dataset(path):
        raise InputError(f"--protocol requires a dataset, got {path}. Run `drivegaze import` on it first.")
    dataset = Dataset(path)
    if split != "auto":
        return dataset.select(split)
    if clips := [clip for clip in dataset if clip.record.source == paper_source]:
        return clips
    logger.info(f"{path} has no clips from {paper_source}, so the paper's procedure is applied to other data.")
    return select_clips(dataset, "auto")


def build_aedit_protocol(clips: Sequence[Clip], seed: int) -> list[Request]:
    """Return the entity swaps. The swap groups are interleaved, so that every prefix of the list is balanced."""
    accidents, use_counts, groups = _filter_accidents(clips), Counter[str](), {}
    for group, (old, new) in SWAP_GROUPS.items():
        # If the collision already involves the new category, the unedited source would score as a successful edit.
        clip_categories = ((clip, find_entities(get_collision_clause(clip.prompt))) for clip in accidents)
        eligible_clips = (clip for clip, categories in clip_categories if old in categories and new not in categories)
        candidates = sorted(_shuffle_clips(eligible_clips, seed, group), key=lambda clip: use_counts[clip.clip_id])
        swaps = {clip: build_swap_request(_to_source(clip), clip.prompt, old, new) for clip in candidates}
        requests = {clip: request for clip, request in swaps.items() if request}
        windows = _assign_windows(list(requests), EDITS_PER_GROUP, use_counts, seed)
        groups[group] = [replace(requests[clip], last_frame=last_frame) for clip, last_frame in windows]
    if empty_groups := [group for group, group_requests in groups.items() if not group_requests]:
        if len(empty_groups) == len(groups):
            raise InputError("No clip's collision involves a pedestrian, a car or a motorbike, so no swap applies.")
        skipped = format_count(len(empty_groups), "swap group")
        logger.warning(f"Skipped {skipped} without a matching clip: {format_truncated_list(empty_groups)}.")
    return _assign_names(filter(None, chain(*zip_longest(*groups.values()))))


def build_n2a_protocol(clips: Sequence[Clip], accidents: Sequence[Clip], seed: int) -> list[Request]:
    """Return each clip's last normal window, then its preceding window, and so on, with prompts from `accidents`."""
    clip_windows = []
    for clip in _shuffle_clips(clips, seed, "n2a"):
        span = compute_window_span(_WINDOW_FRAMES, clip.fps)
        last_frames = range(
            get_last_normal_frame(clip, span), span - 2, 1 - compute_window_span(_WINDOW_FRAMES + 1, clip.fps)
        )
        foreign_frames = get_other_clip_frames(clip)
        valid_ends = (end for end in last_frames if foreign_frames.isdisjoint(range(end - span + 1, end + 1)))
        clip_windows.append([(clip, last_frame) for last_frame in islice(valid_ends, N2A_WINDOW_COUNT)])
    if not (windows := list(islice(filter(None, chain(*zip_longest(*clip_windows))), N2A_WINDOW_COUNT))):
        raise InputError(f"No clip has {_WINDOW_FRAMES} frames of normal driving.")
    prompts = cycle(clip.prompt for clip in _shuffle_clips(_filter_accidents(accidents), seed, "prompts"))
    return _assign_names(
        Request("", prompt, source=_to_source(clip), source_prompt=clip.prompt or None, last_frame=last_frame)
        for (clip, last_frame), prompt in zip(islice(cycle(windows), N2A_WINDOW_COUNT), prompts, strict=False)
    )


def build_t2v_protocol(clips: Sequence[Clip], seed: int) -> list[Request]:
    """Return the prompts of sampled clips, so that prompts have the same distribution as in the real accidents."""
    windows = _assign_windows(_shuffle_clips(_filter_accidents(clips), seed, "t2v"), T2V_PROMPT_COUNT, Counter(), seed)
    return _assign_names(Request("", clip.prompt, reference=_to_source(clip), last_frame=end) for clip, end in windows)


def write_prompts_table(
    requests: Sequence[Request], frame_count: int, fps: float, seed: int, path: Path, is_normal: bool
) -> None:
    """Write `requests` for windows of `frame_count` frames at `fps`, which precede any accident if `is_normal`."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["video", "prompt", "entity", "clip_id", "start_frame", "source_prompt", "group", "seed"])
    for index, request in enumerate(requests):
        clip_id = start = None
        if request.source and isinstance(clip := request.source.origin, Clip):
            try:
                if is_normal:
                    window = find_normal_window(clip, frame_count, request.last_frame, fps)
                else:
                    window = select_window_ending_at(
                        request.last_frame or 0, frame_count, clip.num_frames, clip.fps, fps
                    )
            except InputError as error:
                logger.warning(f"Skipped {request.name}: {clip.clip_id} ({error}).")
                continue
            clip_id, start = clip.clip_id, window[0]
        entity = request.entity or find_main_entity(request.prompt)
        cells = f"{request.name}.mp4", request.prompt, entity, clip_id, start, request.source_prompt, request.group
        writer.writerow([*map(escape_formula, cells), seed + index])
    if path.exists() and (path.is_dir() or path.read_bytes().splitlines() != text.getvalue().encode().splitlines()):
        raise InputError(f"{path} already exists with different contents. Specify a new file.")
    write_text(path, text.getvalue())


def _to_source(clip: Clip) -> Source:
    return Source(clip.clip_id, clip)


def _filter_accidents(clips: Sequence[Clip]) -> list[Clip]:
    if accidents := [clip for clip in clips if clip.collision_frame is not None and clip.record.collision]:
        return accidents
    raise InputError(
        f"No clip of {clips[0].dataset.path} has both `collision_frame` and `collision`. DADA-2000's collision texts "
        "are in MM-AU's cap_text_annotations.xls, so import it with both workbooks. For n2a, pass it as --prompts."
    )


def _shuffle_clips(clips: Iterable[Clip], seed: int, salt: str) -> list[Clip]:
    """Sort `clips` by a seeded hash, so that the order does not depend on a library's version."""
    return sorted(clips, key=lambda clip: compute_digest(int(seed), salt, clip.clip_id))


def _assign_windows(clips: Sequence[Clip], count: int, use_counts: Counter[str], seed: int) -> list[tuple[Clip, int]]:
    """Return `count` pairs of a clip and its next window's last frame, in round-robin order. Updates `use_counts`.

    A window is repeated only after all windows of all `clips` have been used.
    """
    last_frames, windows = {clip: _list_window_ends(clip, seed) for clip in clips}, list[tuple[Clip, int]]()
    while clips and len(windows) < count:
        available_clips = [clip for clip in clips if use_counts[clip.clip_id] < len(last_frames[clip])]
        for clip in (available_clips or clips)[: count - len(windows)]:
            windows.append((clip, last_frames[clip][use_counts[clip.clip_id] % len(last_frames[clip])]))
            use_counts[clip.clip_id] += 1
    return windows


def _list_window_ends(clip: Clip, seed: int) -> list[int]:
    """Return the last frames of the clip's windows: the collision, then the frames near it in a seeded order."""
    first_end = compute_window_span(_WINDOW_FRAMES, clip.fps) - 1
    collision_frame, stride = max(clip.collision_frame or 0, first_end), first_end / (_WINDOW_FRAMES - 1)
    min_end = max(first_end, clip.record.abnormal_frame or 0)
    candidates = (collision_frame + round(offset * stride) for offset in _COLLISION_OFFSETS if offset)
    valid_ends = [end for end in candidates if min_end <= end < clip.num_frames]
    return [collision_frame, *sorted(valid_ends, key=lambda end: compute_digest(int(seed), clip.clip_id, end))]


def _assign_names(unnamed_requests: Iterable[Request]) -> list[Request]:
    """Name each request by its index, and warn if windows are repeated."""
    requests = [replace(request, name=f"{index:04d}") for index, request in enumerate(unnamed_requests)]
    windows = {
        (source.name, request.last_frame) for request in requests if (source := request.source or request.reference)
    }
    if len(windows) < len(requests):
        window_count = format_count(len(windows), "distinct window")
        logger.warning(f"The clips have only {window_count}, so the {len(requests):,} requests contain repeats.")
    return requests
