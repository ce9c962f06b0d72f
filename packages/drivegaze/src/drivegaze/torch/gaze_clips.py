"""`GazeClips`, the PyTorch dataset of video windows and their gaze."""

import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, cast

import numpy as np
import torch

from drivegaze.dataset.clip import Clip
from drivegaze.gaze.maps import GaussianKernel, validate_size
from drivegaze.packs.reader import Pack
from drivegaze.torch import clip_filters
from drivegaze.torch.annotations import BoxReader, ColumnReader, compute_time_to_collision
from drivegaze.torch.clip_filters import ClipExclusionReason, DatasetSource, ExcludedClip, FilterValues
from drivegaze.torch.item import GazeItem
from drivegaze.torch.seeding import EpochSeeder
from drivegaze.torch.shared_batches import WorkerItem, allocate_tensor
from drivegaze.torch.transforms import sample_transform, swap_left_and_right
from drivegaze.torch.window_sampler import WindowMode, WindowSampler
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.logging import show_progress
from drivegaze.video import Size

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_READ_ERRORS = 8

_ClipWindows = list[tuple[Clip, np.ndarray]]
"""Clips, each with the frames at which its windows can start."""


class GazeClips(torch.utils.data.Dataset[GazeItem]):
    """A PyTorch dataset of windows of consecutive frames with their gaze maps. Each item is a `GazeItem`.

    The filters from `split` to `subjects` take one value or a list, in any letter case, and select everything by
    default. A value that no clip has is an error.

    Args:
        dataset: A dataset or a pack, as a path or already open, or a list of them.
        num_frames: The count of frames in a window. The default is 16.
        size: The (height, width) to stretch the frames to, one integer for a square, or None for the native size of
            each clip. The default is (224, 224). A pack requires its own size, which None selects.
        stride: The distance in frames between consecutive frames of a window. The default is 1.
        hop: The distance in frames between the starts of sliding windows. The default is `num_frames * stride`.
        fps: The frame rate to resample the clips to, by skipping or repeating frames. `stride` and `hop` then count
            frames at this rate. By default, each clip keeps its rate.
        windows: "sliding" (the default), "random" for new starts in each epoch, or "collision" for windows that are
            positioned relative to the collision frame.
        per_clip: The count of "random" or "collision" items per clip and epoch. By default, a clip yields as many
            random windows as it has sliding ones, or one collision window.
        after_collision: The count of a "collision" window's frames that follow the collision, or a (min, max) range.
            With 0 the window ends on the collision, and with -1 just before it; clips where it does not fit are
            excluded. By default, the collision is in the last quarter of the window, or as close as the clip allows.
        skip_empty: Whether to skip windows whose last map is zero. A random crop then contains that map's peak. The
            default is False.
        split: The splits to select, or "all". Any other value is an error if one of the datasets has no splits.
        accident_type: The values of the `accident_type` annotation to select.
        weather: The values of the `weather` annotation to select.
        light: The values of the `light` annotation to select.
        scene: The values of the `scene` annotation to select.
        clip_ids: The ids of the clips to select.
        subjects: The subjects whose gaze is used, as the datasets store them. A code applies to every dataset.
        sigma_px: The standard deviation of the Gaussian kernel, in pixels of the clip. The default is the dataset's.
        scale: "peak" (the default) to normalize each map to a maximum of 1, or "density" for a sum of 1.
        flip: The probability of a horizontal flip, which also swaps "left" and "right" in the prompt. The default is 0.
        crop: The (height, width) of a random crop, or one integer for a square. It is applied after resizing. By
            default, there is no crop.
        centre_crop: Whether `crop` is centered instead of random. The default is False.
        seed: The seed for windows, crops and flips. The default is the one that `torch.manual_seed` set.
        video: Whether items contain `video`, which is the default. If not, the video files are not required.
        gaze: Whether items contain `gaze` and `fixations`, which is the default.
        fixations: Whether items contain `fixations`, which is the default.
        boxes: Whether items contain the bounding boxes, moved with the flip and clipped to the crop. The default is
            False.
        columns: The columns of `dataset.clips` to add to each item under their names, such as ["weather", "answer"].
            A missing value is "", -1, NaN or False, depending on the type, and lists are padded with it to one length.
            A flip swaps "left" and "right" in `cause`, `collision`, `prevention`, `question` and `options`.
        transform: A function that receives each finished item and returns the value to use instead. It must be
            picklable unless the DataLoader's workers are forked. By default, items are returned unchanged.
        uint8: Whether `video` is uint8 from 0 to 255, which reduces the data that workers send. The default is False.
        strict: Whether an unreadable file raises an error. By default, a warning is logged and a window of the next
            clip is returned, unless eight consecutive clips are unreadable.

    Attributes:
        left_out: The `dataset`, `clip_id` and `reason` of each clip that matches the filters but yields no item, and of
            each clip that a pack omits.
        box_kinds: The sorted `kind` values of all boxes, regardless of the filters. Empty unless `boxes` is True.
    """

    @check_argument_types
    def __init__(
        self,
        dataset: DatasetSource | Sequence[DatasetSource],
        num_frames: int = 16,
        size: Size | int | None = (224, 224),
        *,
        stride: float = 1,
        hop: float | None = None,
        fps: float | None = None,
        windows: WindowMode = "sliding",
        per_clip: int | None = None,
        after_collision: int | tuple[int, int] | None = None,
        skip_empty: bool = False,
        split: FilterValues | None = None,
        accident_type: FilterValues | None = None,
        weather: FilterValues | None = None,
        light: FilterValues | None = None,
        scene: FilterValues | None = None,
        clip_ids: FilterValues | None = None,
        subjects: FilterValues | None = None,
        sigma_px: float | None = None,
        scale: Literal["peak", "density"] = "peak",
        flip: float = 0.0,
        crop: Size | int | None = None,
        centre_crop: bool = False,
        seed: int | None = None,
        video: bool = True,
        gaze: bool = True,
        fixations: bool = True,
        boxes: bool = False,
        columns: Collection[str] = (),
        transform: Callable[[GazeItem], Any] | None = None,
        uint8: bool = False,
        strict: bool = False,
    ) -> None:
        hop = num_frames * stride if hop is None else hop
        self._sampler = WindowSampler(num_frames, stride, hop, fps, windows, per_clip, after_collision)
        self.size, self.crop, self._transform = _parse_size("size", size), _parse_size("crop", crop), transform
        self.subjects, self.sigma_px, self.scale, self.skip_empty = subjects, sigma_px, scale, skip_empty
        self.flip, self.centre_crop, self.strict = flip, centre_crop, strict
        self.video, self.gaze, self.uint8 = video, gaze, uint8
        self._check_arguments()
        self.datasets = clip_filters.open_datasets(dataset)
        self.dataset = self.datasets[0]
        self._dataset_names = clip_filters.get_unique_names(self.datasets)
        self._dataset_subjects = clip_filters.select_subjects(self.datasets, subjects)
        self.left_out: list[ExcludedClip] = []
        filters = {"split": split, "accident_type": accident_type, "weather": weather, "light": light, "scene": scene}
        clips = self._build_index(clip_filters.filter_clips(self.datasets, filters | {"clip_id": clip_ids}))
        self._check_sizes(clips)
        self._column_reader = ColumnReader(self.datasets, columns, GazeItem.__optional_keys__)
        self._box_reader = BoxReader(self.datasets) if boxes else None
        self.box_kinds = self._box_reader.kinds if self._box_reader else []
        self.fixations = gaze and fixations and any(clip.has_fixations for clip in clips)
        is_random = windows != "sliding" or flip > 0 or (crop is not None and not centre_crop)
        self._seeder = EpochSeeder(seed, len(self)) if is_random else None
        self._unreadable_indices: set[int] = set()
        self._log_exclusions()

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that determines the random windows, crops and flips, also in workers that are running.

        Args:
            epoch: The epoch, from 0. Set it before each epoch, as for a `DistributedSampler`. Until it is set, each
                fetch of an item counts as that item's next epoch.
        """
        if self._seeder:
            self._seeder.set_epoch(epoch)

    def __len__(self) -> int:
        return int(self._item_offsets[-1])

    def __getitem__(self, index: int) -> GazeItem:
        item = self._load_readable_item(index)
        if self._transform is not None:
            item = self._transform(item)
        return cast(GazeItem, WorkerItem(item)) if type(item) is dict and torch.utils.data.get_worker_info() else item

    def _load_readable_item(self, index: int) -> GazeItem:
        index, clip_count = range(len(self))[index], len(self._clip_ids)
        clip_index = int(self._item_offsets.searchsorted(index, "right")) - 1
        window_index = index - int(self._item_offsets[clip_index])
        rng = self._seeder.create_rng(index) if self._seeder else None
        for _ in range(0 if self.strict else min(_MAX_CONSECUTIVE_READ_ERRORS, clip_count) - 1):
            try:
                return self._load_item(clip_index, window_index, rng)
            except (InputError, OSError) as error:
                self._warn_unreadable(clip_index, error)
                clip_index = (clip_index + 1) % clip_count
        return self._load_item(clip_index, window_index, rng)

    def _load_item(self, clip_index: int, window_index: int, rng: np.random.Generator | None) -> GazeItem:
        dataset_index = self._dataset_indices[clip_index]
        clip = self.datasets[dataset_index][str(self._clip_ids[clip_index])]
        subjects = self._dataset_subjects[dataset_index]
        starts = self._starts[self._start_offsets[clip_index] : self._start_offsets[clip_index + 1]]
        if rng is not None and self._sampler.windows != "sliding":
            window_index = int(rng.integers(len(starts)))
        frames = self._sampler.get_frames(clip, starts[[window_index % len(starts)]])[0]
        size = self._get_size(clip)
        maps: Iterable[np.ndarray] = clip.iter_float_maps(frames, size, self.sigma_px, subjects) if self.gaze else ()
        target_map = None
        if self.skip_empty and self.crop:
            target_map = (maps := list(maps))[-1]
        transform = sample_transform(size, self.crop, self.flip, rng, self.centre_crop, target_map)
        item = GazeItem(
            frames=torch.from_numpy(frames),
            time_to_collision_s=torch.from_numpy(compute_time_to_collision(clip, frames)),
            dataset=self._dataset_names[dataset_index],
            clip_id=clip.clip_id,
            prompt=swap_left_and_right(clip.prompt) if transform.is_flipped else clip.prompt,
            flipped=transform.is_flipped,
            crop_corner=torch.tensor([transform.top, transform.left]),
        )
        annotations = self._column_reader.read_columns(clip, transform.is_flipped)
        if self._box_reader:
            annotations |= self._box_reader.read_boxes(clip, frames, transform)
        item.update(cast(GazeItem, annotations))
        map_shape = (len(frames), 1, *transform.size)
        if self.gaze:
            item["gaze"] = allocate_tensor(map_shape, torch.float32)
            transform.transform_maps(maps, self.scale == "density", item["gaze"].numpy()[:, 0])
        if self.fixations:
            item["fixations"], item["has_fixations"] = allocate_tensor(map_shape, torch.bool), clip.has_fixations
            masks = clip.fixations(frames, size, subjects=subjects) if clip.has_fixations else None
            item["fixations"].numpy()[:, 0] = False if masks is None else transform.transform_images(masks)
        if self.video:
            dtype = torch.uint8 if self.uint8 else torch.float32
            item["video"] = allocate_tensor((len(frames), 3, *transform.size), dtype)
            transform.transform_video(clip.iter_fast_frames(frames, size), item["video"].numpy())
        return item

    def _get_size(self, clip: Clip) -> Size:
        """Return the size of the frames of `clip` before cropping."""
        return self.size or (clip.dataset.size if isinstance(clip.dataset, Pack) else (clip.height, clip.width))

    def _check_sizes(self, clips: list[Clip]) -> None:
        sizes = sorted(set(map(self._get_size, clips)))
        if self.crop:
            heights, widths = zip(*sizes, strict=True)
            validate_size("crop", self.crop, (min(heights), min(widths)))
        elif len(sizes) > 1:
            logger.warning(
                f"With size=None, items have the sizes {format_truncated_list(map(str, sizes))}, which a DataLoader "
                "cannot batch together. Use batch_size=1, or pass `size` or `crop`."
            )

    def _check_arguments(self) -> None:
        GaussianKernel(self.sigma_px)  # raises for an invalid sigma
        if self.scale not in ("peak", "density"):
            raise InputError(f"`scale` must be 'peak' or 'density', got {self.scale!r}.")
        if isinstance(self.flip, bool) or not 0 <= self.flip <= 1:
            raise InputError(f"`flip` must be a probability from 0 to 1, such as flip=0.5, got {self.flip}.")
        if self.centre_crop and not self.crop:
            raise InputError("centre_crop=True requires `crop`, such as crop=(224, 224), got crop=None.")
        if not self.gaze and (self.skip_empty or self.sigma_px is not None or not self.video):
            raise InputError("gaze=False cannot be combined with skip_empty=True, `sigma_px` or video=False.")

    def _build_index(self, clips_by_dataset: list[list[Clip]]) -> list[Clip]:
        """Build the arrays that map an item index to its clip and window, and return the clips that yield items."""
        entries = [
            (dataset_index, clip, starts)
            for dataset_index, clips in enumerate(clips_by_dataset)
            for clip, starts in self._find_windows(dataset_index, clips)
        ]
        if not entries:
            paths = format_truncated_list(dataset.path for dataset in self.datasets)
            details = clip_filters.format_exclusions(self.left_out) or "none matches all filters"
            reasons = {clip.reason for clip in self.left_out}
            hints = "".join(f" {hint}" for reason, hint in clip_filters.EXCLUSION_HINTS.items() if reason in reasons)
            raise InputError(f"No clip of {paths} yields a window ({details}).{hints}")
        dataset_indices, clips, starts = zip(*entries, strict=True)
        # These are arrays because reference counting would make forked workers copy the memory pages of lists.
        self._dataset_indices, self._clip_ids = np.array(dataset_indices), np.array([clip.clip_id for clip in clips])
        self._starts, self._start_offsets = np.concatenate(starts), np.cumsum([0, *map(len, starts)])
        self._item_offsets = np.cumsum([0, *map(self._sampler.count_items, clips, starts)])
        return list(clips)

    def _find_windows(self, dataset_index: int, clips: list[Clip]) -> _ClipWindows:
        """Return those `clips` of one dataset that have windows, and add the others to `left_out`."""
        dataset, subjects = self.datasets[dataset_index], self._dataset_subjects[dataset_index]
        if isinstance(dataset, Pack):
            dataset.check_size(self.size or dataset.size)
            for clip_id in dataset.manifest.left_out:
                self._record_exclusion(dataset_index, Exclusion(clip_id, ClipExclusionReason.NOT_PACKED))
        allowed_ids, windows = None if subjects is None else dataset.find_clips_viewed_by(subjects), []
        for clip in clips:
            exclusion = clip_filters.find_exclusion(clip, self.video, self.gaze, allowed_ids)
            if isinstance(result := exclusion or self._sampler.find_starts(clip), Exclusion):
                self._record_exclusion(dataset_index, result)
            elif self.sigma_px is not None and not clip.has_points:
                raise InputError(f"`sigma_px` cannot change the precomputed maps of {dataset.path}. Pass None.")
            else:
                windows.append((clip, result))
        return self._drop_empty_windows(dataset_index, windows) if self.skip_empty and windows else windows

    def _drop_empty_windows(self, dataset_index: int, windows: _ClipWindows) -> _ClipWindows:
        """Return the `windows` whose last map is nonzero, and add the clips that have none to `left_out`."""
        get_gaze_mask, remaining = (
            self.datasets[dataset_index].make_gaze_frame_finder(self._dataset_subjects[dataset_index]),
            [],
        )
        for clip, starts in show_progress(windows, "Finding empty maps"):
            try:
                last_frames = self._sampler.get_frames(clip, starts)[:, -1]
                starts, reason = starts[get_gaze_mask(clip)[last_frames]], ClipExclusionReason.EMPTY_MAPS
            except (InputError, OSError):
                if self.strict:
                    raise
                starts, reason = starts[:0], ClipExclusionReason.UNREADABLE
            if len(starts):
                remaining.append((clip, starts))
            else:
                self._record_exclusion(dataset_index, Exclusion(clip.clip_id, reason))
        return remaining

    def _record_exclusion(self, dataset_index: int, exclusion: Exclusion) -> None:
        self.left_out.append(ExcludedClip(self._dataset_names[dataset_index], exclusion.item, exclusion.reason.value))

    def _log_exclusions(self) -> None:
        # The level is WARNING so that the messages reach stderr in a script that does not configure logging.
        if self.left_out:
            details = clip_filters.format_exclusions(self.left_out)
            logger.warning(f"GazeClips excludes {format_count(len(self.left_out), 'clip')} ({details}).")
        for dataset_index, name in enumerate(self._dataset_names):
            if dataset_index not in self._dataset_indices:
                logger.warning(f"GazeClips uses no clip of the dataset {name}.")

    def _warn_unreadable(self, clip_index: int, error: Exception) -> None:
        if clip_index not in self._unreadable_indices:
            self._unreadable_indices.add(clip_index)
            clip_id, name = self._clip_ids[clip_index], self._dataset_names[self._dataset_indices[clip_index]]
            logger.warning(f"The clip '{clip_id}' of {name} cannot be read, so the next clip is used instead. {error}")


def _parse_size(name: str, size: Size | int | None) -> Size | None:
    if isinstance(size, bool):
        raise InputError(f"`{name}` must be (height, width), an integer or None, got {size}.")
    return None if size is None else validate_size(name, cast(Size, (size, size) if np.ndim(size) == 0 else size))
