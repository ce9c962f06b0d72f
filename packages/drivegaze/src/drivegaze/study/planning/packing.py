"""Assignment of clips to playlists of similar length, keeping the clips of an accident type together."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Sequence

from drivegaze.utils.errors import InputError
from drivegaze.utils.files import compute_digest

MAX_PLAYLISTS = 2000
LENGTH_TOLERANCE = 0.08
"""The fraction by which a playlist may differ from the mean length, if that avoids splitting an accident type."""


def pack_playlists(
    clip_ids: Sequence[str], accident_types: Sequence[str], lengths: Sequence[int], target_length: float, seed: int
) -> list[list[int]]:
    """Return the clip indices of each playlist. `lengths` and `target_length` have the same unit; no clip is split.

    Within a playlist the clips are grouped by accident type, and those of one type are shuffled with `seed`.
    """
    # Sorting by a hash is reproducible, whereas a random generator's output may change between Python versions.
    shuffled = sorted(range(len(clip_ids)), key=lambda clip: compute_digest(seed, clip_ids[clip]))
    type_ranks = {name: rank for rank, name in enumerate(sorted(set(accident_types), key=_get_type_sort_key))}
    clips_by_rank: dict[int, deque[int]] = defaultdict(deque)
    playlists = []
    for clip in shuffled:
        if lengths[clip] >= target_length:
            playlists.append([clip])
        else:
            clips_by_rank[type_ranks[accident_types[clip]]].append(clip)
    unassigned = _UnassignedClips(clips_by_rank, lengths)
    remaining_count = _choose_playlist_count(unassigned.total_length, target_length)
    if (count := remaining_count + len(playlists)) > MAX_PLAYLISTS:
        raise InputError(f"The plan needs {count:,} playlists, but the limit is {MAX_PLAYLISTS:,}. Increase --minutes.")
    while unassigned.total_length:
        playlists.append(unassigned.take_playlist(unassigned.total_length / remaining_count))
        remaining_count = max(1, remaining_count - 1)
    _merge_short_playlists(playlists, lengths, target_length)
    sort_keys = {clip: (type_ranks[accident_types[clip]], position) for position, clip in enumerate(shuffled)}
    playlists = [sorted(playlist, key=sort_keys.__getitem__) for playlist in playlists]
    return sorted(playlists, key=lambda playlist: sort_keys[playlist[0]])


def _get_type_sort_key(accident_type: str) -> tuple[bool, str, str]:
    """Sort numerically (2 before 10), since similar types of MM-AU have adjacent ids. The empty type sorts last."""
    return not accident_type, re.sub(r"\d+", lambda digits: digits[0].zfill(20), accident_type), accident_type


def _choose_playlist_count(total_length: int, target_length: float) -> int:
    """Return the playlist count for which the ratio of the mean playlist length to `target_length` is closest to 1."""
    count = math.floor(total_length / target_length)
    return count if count and total_length / target_length <= math.sqrt(count * (count + 1)) else count + 1


class _UnassignedClips:
    """The indices of the clips that are in no playlist yet, by the sort rank of their accident type."""

    def __init__(self, clips_by_rank: dict[int, deque[int]], lengths: Sequence[int]) -> None:
        self._clips, self._lengths = clips_by_rank, lengths
        self._type_lengths = {rank: sum(lengths[clip] for clip in self._clips[rank]) for rank in sorted(self._clips)}
        self._split_ranks: set[int] = set()
        self.total_length = sum(self._type_lengths.values())

    def take_playlist(self, length: float) -> list[int]:
        """Remove and return clips that add up to about `length`.

        The largest type that fits is taken first, then the types of the nearest ranks that fit, then part of a type.
        """
        type_lengths, initial_length = self._type_lengths, self.total_length
        playlist: list[int] = []
        fitting_ranks = [rank for rank in type_lengths if type_lengths[rank] <= length * (1 + LENGTH_TOLERANCE)]
        first_rank = max(fitting_ranks, key=type_lengths.__getitem__, default=min(type_lengths))
        for rank in sorted(fitting_ranks, key=lambda rank: abs(rank - first_rank)):
            capacity = length - (initial_length - self.total_length)
            if type_lengths[rank] <= capacity + min(capacity, length * LENGTH_TOLERANCE):
                playlist += [self._take_clip(rank) for _ in range(len(self._clips[rank]))]
        # Prefer types that are already split or too long for one playlist, so that the others need not be split.
        intact_ranks = set(fitting_ranks) - self._split_ranks
        for rank in sorted(
            type_lengths, key=lambda rank: (rank in intact_ranks, rank not in self._split_ranks, abs(rank - first_rank))
        ):
            if initial_length - self.total_length >= length * (1 - LENGTH_TOLERANCE):
                break
            while (clips := self._clips[rank]) and (
                not playlist or self._lengths[clips[0]] < 2 * (length - (initial_length - self.total_length))
            ):
                self._split_ranks.add(rank)
                playlist.append(self._take_clip(rank))
        return playlist

    def _take_clip(self, rank: int) -> int:
        clip = self._clips[rank].popleft()
        self.total_length -= self._lengths[clip]
        self._type_lengths[rank] -= self._lengths[clip]
        if not self._clips[rank]:
            del self._type_lengths[rank]
        return clip


def _merge_short_playlists(playlists: list[list[int]], lengths: Sequence[int], target_length: float) -> None:
    """Merge each playlist that is shorter than half of `target_length` into the next shortest one, in place."""

    def get_length(playlist: list[int]) -> int:
        return sum(lengths[clip] for clip in playlist)

    while len(playlists) > 1:
        playlists.sort(key=get_length, reverse=True)
        if get_length(playlists[-1]) >= target_length / 2:
            return
        shortest = playlists.pop()
        playlists[-1] += shortest
