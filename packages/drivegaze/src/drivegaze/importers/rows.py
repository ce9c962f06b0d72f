"""Creating the record of a validated clip. Where the files and the annotations disagree, the files take precedence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from drivegaze.dataset import schema
from drivegaze.dataset.annotations import KEY_FRAME_COLUMNS, clamp_key_frames, is_similar_length
from drivegaze.dataset.precomputed_maps import get_map_video_frames
from drivegaze.dataset.records import ClipRecord
from drivegaze.gaze.alignment import compute_letterbox, parse_frame_rate
from drivegaze.importers.base import ClipSource, ImportedSamples
from drivegaze.importers.media_validation import ImageSequence, ValidatedMedia
from drivegaze.importers.subclips import SUBCLIP_DIRECTORY
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import compute_digest
from drivegaze.video import Size, VideoInfo


def _is_beyond_tolerance(count: int, num_frames: int) -> bool:
    """Return whether `count` missing or surplus maps are too many for rounding or a few lost files to explain."""
    return count > max(3, num_frames // 10)


def _get_frame_count(source: ClipSource, media: ValidatedMedia) -> int:
    """Return the clip's length from its video, else from its annotations, else from its gaze data."""
    if media.video:
        return media.video.num_frames
    if source.num_frames:
        return source.num_frames
    gaze = media.samples or media.maps
    assert gaze
    return gaze.max_number + (gaze.min_number == 0) if isinstance(gaze, ImageSequence) else gaze.num_frames


def infer_first_map_numbers(
    clips: Sequence[tuple[ClipSource, ValidatedMedia]], override: int | None, summary: ImportSummary
) -> dict[str, int]:
    """Return the number in the file name of frame 0's map, by clip id. `override` is the value of --first-map.

    It is 0 if a map has that number, and 1 if the highest number reaches the frame count. A clip for which neither
    holds gets the value of the other clips from its source dataset.
    """
    first_numbers, ambiguous = {}, []
    clip_ids: defaultdict[str | None, defaultdict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
    sequences = [(source, media, media.maps) for source, media in clips if isinstance(media.maps, ImageSequence)]
    # An override that is meant for Drive-Gaze's maps must not shift DADA's maps in the same import.
    are_all_one_based = all(source.has_one_based_maps for source, _, _ in sequences)
    for source, media, maps in sequences:
        frame_count = _get_frame_count(source, media)
        if override is not None and (are_all_one_based or not source.has_one_based_maps):
            first_numbers[source.clip_id] = override
        elif not source.has_strict_numbering and maps.max_number - maps.min_number + 1 == frame_count:
            first_numbers[source.clip_id] = maps.min_number
        elif source.has_one_based_maps and maps.min_number == 0 and maps.max_number >= frame_count:
            # There is one surplus map, and the dataset's authors pair maps and frames that have equal numbers.
            first_numbers[source.clip_id] = media.first_frame_number
        elif maps.min_number == 0 or source.has_one_based_maps or maps.max_number >= frame_count:
            first_numbers[source.clip_id] = min(maps.min_number, 1)
            clip_ids[source.annotations.get("source")][min(maps.min_number, 1)].append(source.clip_id)
        else:
            ambiguous.append(source)
    if unresolved := [source.maps for source in ambiguous if len(clip_ids[source.annotations.get("source")]) != 1]:
        raise InputError(
            "These maps are numbered either from 0 with the first missing, or from 1 with the last missing: "
            f"{format_truncated_list(unresolved, 3)}. Pass --first-map 0 or --first-map 1."
        )
    for ids_by_first_number in clip_ids.values():
        if len(ids_by_first_number) > 1:
            first_number, minority_ids = min(ids_by_first_number.items(), key=lambda item: len(item[1]))
            warning = f"its maps are numbered from {first_number}, unlike most (see --first-map)"
            summary.clip_warnings[warning] |= dict.fromkeys(minority_ids, "")
    return first_numbers | {source.clip_id: min(clip_ids[source.annotations.get("source")]) for source in ambiguous}


def split_validation_frames(
    clip: ClipRecord, samples: ImportedSamples | None, val_frames: range
) -> Iterator[tuple[ClipRecord, ImportedSamples | None]]:
    """Yield a training clip without the gaze of `val_frames`, and a `val` clip of the same video with only that gaze.

    This is needed because a clip is a complete video in one split. Any other clip is yielded unchanged.
    """
    if clip.split != "train" or not val_frames or clip.num_frames < val_frames.stop:
        yield clip, samples
        return
    frames = np.arange(clip.num_frames)
    for is_val, clip_id, split in ((False, clip.clip_id, "train"), (True, f"{clip.clip_id}_val", "val")):
        # Clips with samples need `stored_missing` too: it distinguishes the other split's frames from a blink.
        missing = frames[(np.isin(frames, val_frames) != is_val) | np.isin(frames, clip.stored_missing or [])].tolist()
        part = replace(clip, clip_id=clip_id, split=split, extra_columns=dict(clip.extra_columns))
        part.stored_missing, part.gaze_digest = missing, compute_digest(clip.gaze_digest, missing)
        yield part, samples and samples.select_samples(np.isin(samples.frames, val_frames) == is_val)


@dataclass
class ClipRecordFactory:
    """Creates clip records with paths relative to `roots`, and reports exclusions and warnings to `summary`."""

    roots: dict[str, Path]
    default_fps: float
    summary: ImportSummary

    def create_record(self, source: ClipSource, media: ValidatedMedia, first_map: int) -> ClipRecord | None:
        """Return the record of a clip whose frame 0 has the map numbered `first_map`, or None if it is excluded."""
        clip = ClipRecord.from_row({**source.annotations, **media.footage_columns, "clip_id": source.clip_id})
        clip.has_points = media.samples is not None
        self._set_size_and_timing(clip, source, media)
        if source.video:
            clip.video_root, clip.video = self._split_at_root(
                source.video, SUBCLIP_DIRECTORY if source.write_subclip else "clips"
            )
        if media.maps and not self._add_maps(clip, source, media, first_map):
            return None
        frame_count, length = clip.num_frames, format_count(clip.num_frames, "frame")
        stated_count = source.num_frames or (media.samples.num_frames if media.samples else frame_count)
        mismatch = f"{length}, not {stated_count:,}"
        if source.tentative_annotations and is_similar_length(stated_count, frame_count):
            clip.set_columns(source.tentative_annotations)
        elif source.tentative_annotations:
            self._add_warning(
                "not annotated, since the workbook's clip with that id has another length", clip, mismatch
            )
        elif (collision := clip.collision_frame or 0) >= frame_count and not is_similar_length(
            collision, frame_count - 1
        ):
            detail = f"{source.video or clip.clip_id} has {length}, but the collision is on frame {collision:,}."
            self.summary.exclude_clips(ImportExclusionReason.ENDS_BEFORE_COLLISION, {clip.clip_id: detail})
            return None
        elif not is_similar_length(stated_count, frame_count):
            self._add_warning("its length differs from its annotations or gaze, and is used as it is", clip, mismatch)
        key_frames = {column: clip.get_column(column) for column in KEY_FRAME_COLUMNS}
        if clamped_columns := clamp_key_frames(key_frames, frame_count):
            clip.set_columns(key_frames)
            warning = "key frames past the end were moved to the last frame or cleared"
            self._add_warning(warning, clip, format_truncated_list(clamped_columns))
        return clip

    def _add_warning(self, warning: str, clip: ClipRecord, detail: str) -> None:
        self.summary.clip_warnings[warning][clip.clip_id] = detail

    def _split_at_root(self, path: Path, preferred: str) -> tuple[str, str]:
        """Return the name of the root that contains `path` (`preferred`, or else "clips"), and the path below it."""
        root_name = preferred if preferred in self.roots and path.is_relative_to(self.roots[preferred]) else "clips"
        return root_name, path.relative_to(self.roots[root_name]).as_posix()

    def _set_size_and_timing(self, clip: ClipRecord, source: ClipSource, media: ValidatedMedia) -> None:
        size = (media.video.height, media.video.width) if media.video else source.size
        assert size
        # A clip without its video has one frame for each frame of its map video.
        info = media.video or (media.maps if isinstance(media.maps, VideoInfo) and source.align_maps_by_time else None)
        fps = (info.fps if info else None) or source.fps
        clip.height, clip.width = size
        clip.num_frames = _get_frame_count(source, media)
        clip.fps, clip.fps_assumed = float(parse_frame_rate(fps or self.default_fps)), not fps
        clip.frame_edges_us = info.uneven_edges_us.tolist() if info and info.uneven_edges_us is not None else None

    def _add_maps(self, clip: ClipRecord, source: ClipSource, media: ValidatedMedia, first_map: int) -> bool:
        """Fill in the `stored_*` columns. If the maps do not match the frames, exclude the clip and return False."""
        maps, frames = media.maps, np.arange(clip.num_frames)
        assert maps and source.maps
        length = format_count(clip.num_frames, "frame")
        if isinstance(maps, ImageSequence):
            path, size, num_bytes = maps.get_path(first_map), maps.size, maps.num_bytes
            is_missing = ~np.isin(frames + first_map, maps.readable_numbers)
            surplus_count = maps.max_number + 1 - first_map - clip.num_frames
            map_count = format_count(len(maps.readable_numbers), "readable map")
            detail = f"{map_count}, numbered {maps.min_number} to {maps.max_number}, for {length}"
        else:
            path, size, num_bytes = source.maps, (maps.height, maps.width), source.maps.stat().st_size
            maps_fps = float(maps.fps or clip.fps)
            clip.stored_fps = maps_fps if source.align_maps_by_time else None
            map_frames = get_map_video_frames(clip, frames, maps)
            is_missing = map_frames >= maps.num_frames
            surplus_count = (maps.num_frames - 1 - map_frames[-1]) * (
                clip.fps / maps_fps if source.align_maps_by_time else 1
            )
            detail = f"{format_count(maps.num_frames, 'map')} at {maps_fps:.4g} fps for {length} at {clip.fps:.4g} fps"
        if is_missing.all() or _is_beyond_tolerance(max(int(is_missing.sum()), int(surplus_count)), clip.num_frames):
            self.summary.exclude_clips(
                ImportExclusionReason.MAP_COUNT_MISMATCH, {clip.clip_id: f"{source.maps}: {detail}."}
            )
            return False
        clip.stored_root, clip.stored_maps = self._split_at_root(path, "gaze")
        is_missing |= self._add_fixations(clip, media.fixations, frames + first_map)
        if is_missing.any():
            clip.stored_missing = frames[is_missing].tolist()
            detail = f"frames {format_truncated_list(frames[is_missing], 20)}"
            self._add_warning("some frames have no map, and read as black", clip, detail)
        self._add_crop(clip, size, source.is_letterboxed)
        clip.gaze_digest = compute_digest(num_bytes, *map(clip.get_column, schema.PRECOMPUTED_MAPS.names))
        return True

    def _add_fixations(
        self, clip: ClipRecord, masks: ImageSequence | str | None, file_numbers: np.ndarray
    ) -> np.ndarray:
        """Fill in `stored_fixations` if `masks` are usable, and return which frames then have no mask."""
        if isinstance(masks, ImageSequence):
            is_missing = ~np.isin(file_numbers, masks.readable_numbers)
            if not is_missing.all() and not _is_beyond_tolerance(int(is_missing.sum()), len(file_numbers)):
                _, clip.stored_fixations = self._split_at_root(
                    masks.get_path(int(file_numbers[0])), clip.stored_root or ""
                )
                return is_missing
            masks = f"{masks.directory} is missing {is_missing.sum():,} of {format_count(len(file_numbers), 'mask')}."
        if masks:
            self._add_warning("imported without its fixation masks, which cannot be used", clip, masks)
        return np.zeros(len(file_numbers), bool)

    def _add_crop(self, clip: ClipRecord, map_size: Size, is_letterboxed: bool) -> None:
        """Fill in `stored_crop` for letterboxed maps, or warn if the maps have another aspect ratio than the frames."""
        height, width = map_size
        frame_rect = compute_letterbox((clip.height, clip.width), map_size)
        if frame_rect.width * frame_rect.height > 0.98:
            return
        if is_letterboxed:
            clip.stored_crop = [round(part * side) for part, side in zip(frame_rect, (width, height) * 2, strict=True)]
        else:
            detail = f"{width}x{height} for {clip.width}x{clip.height}"
            self._add_warning("its maps have another aspect ratio than its frames, and are stretched", clip, detail)
