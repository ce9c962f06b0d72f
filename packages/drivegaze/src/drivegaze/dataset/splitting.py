"""`drivegaze split`: assigning a dataset's clips to train, val and test."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.writer import edit_dataset
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count
from drivegaze.utils.files import PathLike, compute_digest

_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class SplitSummary:
    """The result of `split_dataset`."""

    dataset: Path
    assigned: dict[str, str]
    """The split that this call assigned, by clip id."""
    clip_counts: dict[str, int]
    """The number of clips in the entire dataset, by split."""

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {split}" for split, count in sorted(self.clip_counts.items()))
        return f"Assigned a split to {format_count(len(self.assigned), 'clip')}. {self.dataset} now has {counts}."


@check_argument_types
def split_dataset(
    dataset: PathLike, *, val: float = 0.1, test: float = 0.2, seed: int = 0, overwrite: bool = False
) -> SplitSummary:
    """Assign the clips that have no split to `train`, `val` and `test`, and store the assignment in the dataset.

    Each accident type is divided in the requested proportions to within one clip. Clips of one video, or generated
    from one source clip, get the same split and count as one.

    Args:
        dataset: The directory of a built or imported dataset.
        val: The fraction of the clips to assign to `val`. Defaults to 0.1.
        test: The fraction of the clips to assign to `test`. Defaults to 0.2. The remainder is assigned to `train`.
        seed: The random seed. The result depends only on `seed` and on the clips. Defaults to 0.
        overwrite: Whether to replace existing splits too. Defaults to False.

    Returns:
        The new assignments, and the number of clips in each split.
    """
    for name, fraction in {"val": val, "test": test}.items():
        if not 0 <= fraction < 1:
            raise InputError(f"--{name} must be a fraction >= 0 and < 1, such as 0.2, got {fraction}.")
    if not 0 < val + test < 1:
        raise InputError(f"--val ({val}) and --test ({test}) must sum to more than 0 and less than 1.")
    if seed < 0:
        raise InputError(f"--seed must be >= 0, got {seed}.")
    with edit_dataset(Path(dataset)) as (source, transaction):
        clips = list(source)
        existing = {clip.clip_id: clip.split for clip in clips if clip.split and not overwrite}
        if len(existing) == len(clips):
            raise InputError(f"Every clip of {dataset} already has a split. Pass --overwrite to replace the splits.")
        assigned = _assign_splits(_group_clips(clips), existing, np.array([1 - val - test, val, test]), seed)
        transaction.update_clips({clip_id: {"split": split} for clip_id, split in assigned.items()})
    return SplitSummary(Path(dataset), assigned, dict(Counter((existing | assigned).values())))


def _group_clips(clips: list[Clip]) -> list[list[Clip]]:
    """Group the clips that share footage: the same path, identical content, or the same source clip."""
    related = DisjointSet(range(len(clips)))
    first_indices: dict[object, int] = {}
    for index, clip in enumerate(clips):
        for key in filter(None, (clip.video, clip.record.video_digest, clip.record.get_column("source_clip"))):
            related.merge(first_indices.setdefault(key, index), index)
    return [[clips[index] for index in sorted(indices)] for indices in related.subsets()]


def _assign_splits(
    groups: list[list[Clip]], existing: dict[str, str], fractions: np.ndarray, seed: int
) -> dict[str, str]:
    """Return a split for each clip that is not in `existing`. `fractions` is in the order of `_SPLITS`."""
    assigned: dict[str, str] = {}
    group_counts: Counter[str] = Counter()
    strata: defaultdict[str, list[list[Clip]]] = defaultdict(list)
    for group in sorted(groups, key=lambda group: compute_digest(seed, group[0].clip_id)):
        if split := next((existing[clip.clip_id] for clip in group if clip.clip_id in existing), None):
            assigned |= {clip.clip_id: split for clip in group if clip.clip_id not in existing}
            group_counts[split] += 1
        else:
            strata[next(filter(None, (clip.record.accident_type for clip in group)), "")].append(group)
    existing_counts = np.array([group_counts[split] for split in _SPLITS])
    quotas = _allocate_quotas([len(stratum) for stratum in strata.values()], existing_counts, fractions)
    for stratum, stratum_quotas in zip(strata.values(), quotas, strict=True):
        for group, split in zip(stratum, np.repeat(_SPLITS, stratum_quotas).tolist(), strict=True):
            assigned |= {clip.clip_id: split for clip in group}
    return dict(sorted(assigned.items()))


def _allocate_quotas(stratum_sizes: list[int], existing_counts: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return (strata, splits) counts. Each stratum's remainder goes to the splits that are furthest below target."""
    exact = np.outer(stratum_sizes, fractions).round(9)
    quotas, totals = np.floor(exact).astype(int), existing_counts.copy()
    for size, stratum_exact, stratum_quotas in zip(stratum_sizes, exact, quotas, strict=True):
        deficits = (totals.sum() + size) * fractions - totals - stratum_quotas
        deficits[stratum_exact == stratum_quotas] = -np.inf
        stratum_quotas[np.argsort(-deficits, kind="stable")[: size - stratum_quotas.sum()]] += 1
        totals += stratum_quotas
    for empty_split in np.flatnonzero((totals == 0) & (fractions > 0)):
        donors = quotas * (totals > 1)
        if not donors.any():
            raise InputError(
                f"The split '{_SPLITS[empty_split]}' would be empty: the clips to assign have only "
                f"{format_count(sum(stratum_sizes), 'distinct video')}. "
                "Pass --val 0, or --overwrite to assign all clips again."
            )
        stratum, donor_split = np.unravel_index(donors.argmax(), donors.shape)
        quotas[stratum, [donor_split, empty_split]] += (-1, 1)
        totals[[donor_split, empty_split]] += (-1, 1)
    return quotas
