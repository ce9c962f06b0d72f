"""`plan_study`, which runs the steps of `drivegaze plan`."""

import datetime
import math
from collections.abc import Iterable
from pathlib import Path

from drivegaze.dataset.playlists import iter_playlist_rows
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.study.planning.clip_index import ClipIndex
from drivegaze.study.planning.packing import pack_playlists
from drivegaze.study.planning.plan_writer import COMMAND, PlanWriter
from drivegaze.study.planning.rendering import Playlist, count_playlist_frames, render_playlist
from drivegaze.study.planning.schedule import MAX_SUBJECTS, iter_schedule_rows, parse_working_hours, schedule_sessions
from drivegaze.study.planning.summary import PLAYLISTS_FILE, SCHEDULE_FILE, VIDEO_DIRECTORY, ClipWarning, StudyPlan
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, lock_output_directory
from drivegaze.utils.sizes import SizeArgument, resolve_size
from drivegaze.utils.workers import WorkerPool

MAX_PLAYLIST_SIDE_PX = 8192


@check_argument_types
def plan_study(
    out: PathLike,
    *,
    clips: PathLike | None = None,
    annotations: PathLike | Iterable[PathLike] | None = None,
    minutes: float = 10,
    seed: int = 0,
    size: SizeArgument = (1080, 1920),
    playlist_fps: float | str = 30,
    fps: float | str = 30,
    gap_s: float = 0,
    subjects: int = 10,
    hours: str = "09:00-17:00",
    setup_minutes: float = 4,
    first_day: datetime.date | str | None = None,
    videos: bool = True,
    skip_unreadable: bool = False,
    replace: bool = False,
    workers: int | None = None,
) -> StudyPlan:
    """Write `playlists.csv`, `schedule.csv` and `playlists/<playlist>.mp4`, or resume an interrupted plan.

    Args:
        out: The output directory. It must be new, empty, or the output of an earlier call.
        clips: The directory that contains the clips, as videos or directories of numbered frames. Without it, the
            frame counts come from `annotations` and no video is rendered.
        annotations: One or more `annotations.csv` files or MM-AU workbooks. Later files override earlier ones.
        minutes: The target duration of a playlist. Defaults to 10.
        seed: The seed of the order of the clips. Defaults to 0.
        size: The size of the playlist videos, as a string such as "1920x1080" (the default) or a (height, width) pair
            that is not portrait. Both sides must be even, from 16 to 8,192 pixels.
        playlist_fps: The frame rate of the playlist videos, such as 30 (the default) or "30000/1001".
        fps: The frame rate of clips that declare none, such as frame directories. Defaults to 30.
        gap_s: The duration of the black screen between clips in seconds, rounded up to frames. Defaults to 0.
        subjects: The count of subjects, each of whom watches every playlist. Defaults to 10.
        hours: The daily period in which the eye tracker is available. Defaults to "09:00-17:00".
        setup_minutes: The time to seat and calibrate a subject in each session. Defaults to 4.
        first_day: The date of the first working day, as a date or "YYYY-MM-DD". By default the schedule has no dates.
        videos: Whether to render the playlist videos. Defaults to True.
        skip_unreadable: Whether to exclude clips that cannot be opened, which are an error by default.
        replace: Whether to replace a different plan in `out`, which is an error by default.
        workers: The count of worker processes. Defaults to one for each core.

    Returns:
        The playlists, sessions and warnings. `str()` of it is the summary that the command prints.
    """
    annotation_paths = list(map(Path, [annotations] if isinstance(annotations, str | Path) else annotations or []))
    if not clips and not annotation_paths:
        raise InputError("Specify --clips, --annotations or both.")
    height, width = resolve_size(size, "size")
    _check_ranges(minutes, height, width, gap_s, subjects, setup_minutes)
    output_fps, working_hours = parse_frame_rate(playlist_fps, "--playlist-fps"), parse_working_hours(hours)
    gap_frames, target_frames = math.ceil(round(gap_s * output_fps, 6)), minutes * 60 * output_fps
    plan = StudyPlan(Path(out))
    clip_index = ClipIndex(annotation_paths, parse_frame_rate(fps, "--fps"), plan)
    video_directory = plan.directory / VIDEO_DIRECTORY

    with WorkerPool(workers) as pool, lock_output_directory(plan.directory, COMMAND):
        if clips:
            all_clips = clip_index.scan_directory(Path(clips), video_directory, pool, skip_unreadable)
        else:
            all_clips = clip_index.list_annotated_clips()
        clip_ids, accident_types = [clip.clip_id for clip in all_clips], [clip.accident_type for clip in all_clips]
        lengths = [count_playlist_frames(clip, output_fps) + gap_frames for clip in all_clips]
        assignment = pack_playlists(clip_ids, accident_types, lengths, target_frames + gap_frames, seed)
        playlists = [
            Playlist(video_directory, ordinal, [all_clips[i] for i in indices], (height, width), output_fps, gap_frames)
            for ordinal, indices in enumerate(assignment, 1)
        ]
        for playlist in playlists:
            plan.playlists[playlist.name] = playlist.entries
            distinct_types = dict.fromkeys(clip.accident_type for clip in playlist.clips)
            plan.type_labels[playlist.name] = list(map(clip_index.get_type_label, distinct_types))
        for clip in all_clips:
            if count_playlist_frames(clip, output_fps) > target_frames:
                plan.clip_warnings[ClipWarning.LONGER_THAN_PLAYLIST].append(clip.clip_id)
            if clip.fps > output_fps * 1.01:
                plan.clip_warnings[ClipWarning.FRAMES_SKIPPED].append(clip.clip_id)
        plan.sessions = schedule_sessions(plan.minutes, subjects, working_hours, setup_minutes)

        schedule_rows = iter_schedule_rows(plan.sessions, first_day)
        writer = PlanWriter(plan, {PLAYLISTS_FILE: iter_playlist_rows(plan.playlists), SCHEDULE_FILE: schedule_rows})
        writer.resolve_conflicts(playlists, replace)
        unrendered = [playlist for playlist in playlists if not playlist.video_path.exists()]
        plan.reused_video_count = len(playlists) - len(unrendered)
        if videos and clips:
            _render_playlists(unrendered, pool)
            plan.rendered_video_count = len(unrendered)
        writer.write_tables()  # last, so that `drivegaze record` cannot use an interrupted plan
    return plan


def _check_ranges(minutes: float, height: int, width: int, gap_s: float, subjects: int, setup_minutes: float) -> None:
    for option, value, minimum, maximum in (
        ("--minutes", minutes, 0.001, 600),
        ("--gap", gap_s, 0, 60),
        ("--subjects", subjects, 1, MAX_SUBJECTS),
        ("--setup", setup_minutes, 0, 600),
    ):
        if not minimum <= value <= maximum:
            raise InputError(f"{option} must be from {minimum} to {maximum:,}, got {value}.")
    if any(side % 2 or not 16 <= side <= MAX_PLAYLIST_SIDE_PX for side in (height, width)):
        raise InputError(f"--size must have even sides from 16 to {MAX_PLAYLIST_SIDE_PX:,}, got {width}x{height}.")


def _render_playlists(playlists: list[Playlist], pool: WorkerPool) -> None:
    pixel_count = sum(playlist.entries[0].playlist_frames * math.prod(playlist.size) for playlist in playlists)
    results = pool.map(render_playlist, playlists, "Rendering playlists", small=pixel_count < 3e8)
    if errors := [str(error) for error in results if error]:
        hint = (
            "Replace the files above with intact copies and run the command again, which reuses the finished "
            "playlists. To plan without those clips, remove them and specify --replace."
        )
        raise InputError("\n".join([*errors, hint]))
