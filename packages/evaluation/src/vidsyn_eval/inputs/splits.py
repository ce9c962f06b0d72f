"""Resolution of the default split."""

from drivegaze.dataset.reader import Dataset
from vidsyn_eval.settings import AUTO_SPLIT


def resolve_split(dataset: Dataset, split: str | None) -> str:
    """Return `split`, where "auto" means "test" for a dataset that has splits and "all" for one that has none."""
    if split == AUTO_SPLIT:
        return "test" if dataset.has_splits else "all"
    return split or "all"
