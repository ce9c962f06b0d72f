"""The clips of a study, with the accident type, frame count and frame rate of each."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from pathlib import Path

from drivegaze.dataset.annotations import read_annotations
from drivegaze.dataset.mmau_workbook import read_workbook
from drivegaze.dataset.playlists import parse_fps_cell
from drivegaze.dataset.schema import MAX_FRAMES
from drivegaze.formats.clip_ids import ClipIdResolver, find_clips, normalize_name
from drivegaze.gaze.alignment import MAX_FPS, parse_frame_rate
from drivegaze.study.planning.summary import ClipWarning, PlanExclusionReason, StudyPlan
from drivegaze.tables import TableRow
from drivegaze.tables.workbooks import WORKBOOK_SUFFIXES
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import VideoInfo, compute_content_digest, read_video_info


@dataclass(frozen=True)
class ClipVideo:
    """The video file or frame directory of a clip, with the `digest` of its contents."""

    path: Path
    info: VideoInfo
    digest: str


@dataclass(frozen=True)
class PlannedClip:
    """A clip to present. `accident_type` is empty if unknown, and `video` is None in a plan without `--clips`."""

    clip_id: str
    accident_type: str
    num_frames: int
    fps: Fraction
    video: ClipVideo | None = None


@dataclass(frozen=True)
class _ClipAnnotation:
    row: TableRow
    accident_type: str | None
    num_frames: int | None
    fps: Fraction | None = None
    is_optional: bool = False
    """Whether the video may be missing, as for MM-AU's workbook, of which a study may present only a subset."""

    def fill_missing_values(self, previous: "_ClipAnnotation | None") -> "_ClipAnnotation":
        """Return this annotation with its missing values taken from the `previous` one of the same clip."""
        if previous is None:
            return self
        return replace(
            self,
            accident_type=self.accident_type or previous.accident_type,
            num_frames=self.num_frames or previous.num_frames,
            fps=self.fps or previous.fps,
        )


class ClipIndex:
    """Combines annotation files and videos into `PlannedClip`s, and adds warnings and exclusions to `plan`."""

    def __init__(self, annotation_paths: Sequence[Path], default_fps: Fraction, plan: StudyPlan) -> None:
        self._default_fps, self._plan = default_fps, plan
        self._annotations: dict[str, _ClipAnnotation] = {}
        self._type_labels: dict[str, str] = {}
        for path in annotation_paths:
            read_file = self._read_mmau_workbook if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_annotation_table
            for clip_id, annotation in read_file(path).items():
                self._annotations[clip_id] = annotation.fill_missing_values(self._annotations.get(clip_id))
        if annotation_paths and not any(annotation.accident_type for annotation in self._annotations.values()):
            plan.warnings.append("The annotations have no accident types. Add them in the column accident_type.")

    def get_type_label(self, accident_type: str) -> str:
        """Return the text that represents `accident_type` in the summary."""
        return self._type_labels.get(accident_type) or accident_type or "no type"

    def list_annotated_clips(self) -> list[PlannedClip]:
        """Return the clips of the annotations, for a plan without videos."""
        self._reject_total_rows()
        clips = []
        for clip_id, annotation in sorted(self._annotations.items()):
            if not annotation.num_frames:
                raise annotation.row.make_error(f"'{clip_id}' has no num_frames. Add that column, or specify --clips.")
            clips.append(self._create_clip(clip_id, annotation, annotation.num_frames, None))
        self._plan.warnings.append("Without --clips, frame counts are as annotated and rectangles are unknown.")
        return clips

    def scan_directory(
        self, root: Path, playlist_directory: Path, pool: WorkerPool, skip_unreadable: bool
    ) -> list[PlannedClip]:
        """Return the clips below `root`, except the plan's videos in `playlist_directory`, which may be below it."""
        playlist_directory = playlist_directory.resolve()
        paths = {name: path for name, path in find_clips(root).items() if path.resolve().parent != playlist_directory}
        if not paths:
            raise InputError(f"{root} contains only the playlists of this plan. Specify the directory of the clips.")
        annotations = self._match_annotations(ClipIdResolver(paths), root)
        results = list(pool.map(_probe_clip, list(paths.items()), "Reading clips", small=len(paths) < 32))
        exclusions = [result for result in results if isinstance(result, Exclusion)]
        if len(exclusions) == len(paths) or (exclusions and not skip_unreadable):
            hint = "Repair or remove these files" + ", or specify --skip-unreadable" * (len(exclusions) < len(paths))
            summary = f"Cannot read {len(exclusions):,} of {format_count(len(paths), 'clip')}. {hint}."
            raise InputError("\n".join([*(exclusion.detail for exclusion in exclusions), summary]))
        self._plan.exclusions += exclusions
        return [
            self._create_clip(clip_id, annotations.get(clip_id), video.info.num_frames, video)
            for clip_id, video in zip(paths, results, strict=True)
            if isinstance(video, ClipVideo)
        ]

    def _reject_total_rows(self) -> None:
        """Reject a spreadsheet's row of totals, which would count as one long clip in a plan without videos."""
        counts = [annotation.num_frames or 0 for annotation in self._annotations.values()]
        total, prefix_sums = sum(counts), list(accumulate(counts, initial=0))
        for index, (clip_id, annotation) in enumerate(self._annotations.items()):
            count = annotation.num_frames
            is_sum = (index > 1 and count == prefix_sums[index]) or (len(counts) > 2 and count == total / 2)
            if is_sum and not annotation.accident_type and not any(map(str.isdigit, clip_id)):
                raise annotation.row.make_error(
                    f"the num_frames of '{clip_id}' is the sum of the other rows. Remove the row if it is a total, "
                    "or add its accident_type if it is a clip."
                )

    def _read_mmau_workbook(self, path: Path) -> dict[str, _ClipAnnotation]:
        annotations = {}
        for clip in read_workbook(path):
            accident_type = str(clip.accident_type)
            annotations[clip.clip_id] = _ClipAnnotation(clip.row, accident_type, clip.num_frames, is_optional=True)
            if clip.type_name:
                self._type_labels[accident_type] = f"{accident_type} ({clip.type_name})"
        return annotations

    def _match_annotations(self, resolver: ClipIdResolver, root: Path) -> dict[str, _ClipAnnotation]:
        """Return the annotations by the id of the clip below `root` that they refer to."""
        matched: dict[str, _ClipAnnotation] = {}
        unmatched: dict[str, _ClipAnnotation] = {}
        for name, annotation in self._annotations.items():
            try:
                clip_id = resolver.resolve_name(name)
            except InputError:
                raise annotation.row.make_error(f"'{name}' matches several clips in {root}. Use the full id.") from None
            if clip_id is None:
                unmatched[name] = annotation
            else:
                matched[clip_id] = annotation.fill_missing_values(matched.get(clip_id))
        if required := [name for name, annotation in unmatched.items() if not (annotation.is_optional and matched)]:
            raise unmatched[required[0]].row.make_error(
                f"no clip in {root} has the id {format_truncated_list(required)}. "
                "An id is the clip's path relative to --clips."
            )
        self._plan.exclusions += [Exclusion(name, PlanExclusionReason.MISSING_VIDEO) for name in unmatched]
        return matched

    def _create_clip(
        self, clip_id: str, annotation: _ClipAnnotation | None, num_frames: int, video: ClipVideo | None
    ) -> PlannedClip:
        if num_frames > MAX_FRAMES:
            raise InputError(f"Clip '{clip_id}' has {num_frames:,} frames, which exceeds the limit of {MAX_FRAMES:,}.")
        warnings = self._plan.clip_warnings
        accident_type = annotation.accident_type if annotation else None
        if not accident_type:
            accident_type = clip_id.rpartition("/")[0]
            warnings[ClipWarning.TYPE_FROM_DIRECTORY if accident_type else ClipWarning.NO_TYPE].append(clip_id)
        if annotation and annotation.num_frames and annotation.num_frames != num_frames:
            counts = f"{format_count(num_frames, 'frame')}, not {annotation.num_frames:,}"
            warnings[ClipWarning.FRAME_COUNT_MISMATCH].append(f"{clip_id} ({counts})")
        fps = (video.info.fps if video else None) or (annotation.fps if annotation else None)
        if fps is None:
            fps = self._default_fps
            warnings[ClipWarning.DEFAULT_FPS].append(f"{clip_id} ({float(fps):g} fps)")
        if video and video.info.uneven_edges_us is not None:
            warnings[ClipWarning.VARIABLE_FPS].append(clip_id)
        return PlannedClip(clip_id, normalize_name(accident_type), num_frames, parse_frame_rate(fps), video)


def _read_annotation_table(path: Path) -> dict[str, _ClipAnnotation]:
    return {
        clip_id: _ClipAnnotation(
            row, values.get("accident_type"), row.parse_index("num_frames"), parse_fps_cell(row, "fps")
        )
        for clip_id, (row, values) in read_annotations(path, []).items()
    }


def _probe_clip(task: tuple[str, Path]) -> ClipVideo | Exclusion:
    clip_id, path = task
    try:
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in clip_id):
            raise InputError(f"{str(path)!r} has a control character or invalid Unicode in its name. Rename it.")
        info = read_video_info(path)
        if info.fps and not 0.01 <= info.fps <= MAX_FPS:
            raise InputError(f"{path} declares {float(info.fps):g} fps, expected 0.01 to {MAX_FPS:,}. Re-encode it.")
        return ClipVideo(path, info, compute_content_digest(path))
    except InputError as error:
        return Exclusion(clip_id, PlanExclusionReason.UNREADABLE, str(error))
    except OSError as error:
        return Exclusion(clip_id, PlanExclusionReason.UNREADABLE, f"{path} cannot be read: {error.strerror}.")
