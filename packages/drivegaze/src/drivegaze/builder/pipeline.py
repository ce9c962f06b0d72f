"""`drivegaze build-maps`: the steps of a build, in order."""

import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from drivegaze.builder.degrees import convert_degrees_to_pixels, merge_degree_options
from drivegaze.builder.geometry import GeometryResolver
from drivegaze.builder.index import DatasetIndex, TrialsByClip
from drivegaze.builder.ingest import IngestOptions, find_logs, ingest_logs
from drivegaze.builder.matching import ClipMatcher, Trial
from drivegaze.builder.pseudonyms import check_file_name_subjects, open_subject_key, select_trials_by_name
from drivegaze.builder.recording_filters import filter_mouse_recordings, filter_removed_subjects
from drivegaze.builder.retiming import convert_frame_indexed_times
from drivegaze.builder.summary import LOST, NO_CLIP, OFF_STIMULUS, PAST_END, USED, BuildSummary
from drivegaze.dataset.annotations import match_annotations, read_annotations
from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.dataset.playlists import read_playlists
from drivegaze.dataset.reader import is_dataset
from drivegaze.dataset.records import ClipRecord, TrialRecord
from drivegaze.dataset.schema import BuildParameters
from drivegaze.dataset.writer import open_transaction
from drivegaze.formats.clip_ids import ClipIdResolver, find_clips
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.gaze.maps import GaussianKernel
from drivegaze.logs import LogOptions
from drivegaze.tables import TableRow
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from drivegaze.utils.sizes import SizeArgument
from drivegaze.utils.workers import WorkerPool
from drivegaze.video import VideoInfo


@check_argument_types
def build_maps(
    logs: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    clips: PathLike | None = None,
    playlists: PathLike | None = None,
    annotations: PathLike | None = None,
    columns: Mapping[str, str] | None = None,
    onsets: PathLike | None = None,
    onset_message: str | None = None,
    starts_with_video: str | None = None,
    fps: float | str | None = None,
    sigma_px: float | None = None,
    sigma_deg: float | None = None,
    radius_px: int | None = None,
    geometry: str | None = None,
    screen: SizeArgument | None = None,
    labels: str | None = None,
    latency_ms: float | None = None,
    fixations_only: bool | None = None,
    window_ms: float | None = None,
    max_loss: float | None = None,
    max_subject_loss: float | None = None,
    max_precision_px: float | None = None,
    max_precision_deg: float | None = None,
    max_accuracy_deg: float | None = None,
    exclude: str | Iterable[str] = (),
    include: str | Iterable[str] = (),
    maps: bool = True,
    keep_mistimed: bool = False,
    add_removed: bool = False,
    keep_names: bool = False,
    subject_from: str | None = None,
    key: PathLike | None = None,
    workers: int | None = None,
) -> BuildSummary:
    """Build a dataset of gaze samples and maps from eye-tracker logs, or add logs to an existing dataset.

    An existing dataset keeps `clips` and the arguments from `fps` to `geometry` and from `labels` to `exclude`
    unless they are passed again. The `max_*` limits are off by default, and `math.inf` removes one.

    Args:
        logs: Log files, or directories to search for them. Pass an empty list to change only the maps, limits,
            annotations or video location of an existing dataset.
        out: The directory of the dataset to create or to add to.
        clips: The directory of the presented videos or frame directories, or a single video. Without it, clip sizes
            and lengths are inferred from the logs.
        playlists: A table of the clips in each stimulus (`data_specs/playlists.md`). By default, a stimulus is a clip.
        annotations: A table of splits, texts and key frames (`data_specs/annotations.md`), or MM-AU's workbook.
        columns: The header of each column role, such as `{"time_ms": "t"}`, for tables of no known format
            (`data_specs/any-table.md`).
        onsets: A table of stimulus onsets, for logs that do not record them (`data_specs/onsets.md`).
        onset_message: The log message that marks an onset, such as "VIDEO_START {stimulus}".
        starts_with_video: The video that starts at the first sample of each log that names no stimulus: its name, or a
            template for the log's path, such as "{subject}_{stimulus}".
        fps: The frame rate of clips that state none, such as 25 or "30000/1001". Defaults to 30.
        sigma_px: The standard deviation of the Gaussian kernel, in pixels of the clip. Defaults to 21.2 px per 1280 px
            of clip width.
        sigma_deg: `sigma_px` in visual degrees. It requires `geometry`, and that all clips have one on-screen scale.
        radius_px: The radius at which the kernel is truncated, in pixels of the clip. Defaults to 4 times `sigma_px`.
        geometry: The screen size and viewing distance, such as "53x30cm@65cm", or the angle of the frame's width, such
            as "44deg". Tables and reports of the dataset then also state visual degrees.
        screen: The screen size in pixels, for logs that do not state it: a string such as "1920x1080", or a (height,
            width) pair that is not portrait.
        labels: "own" (the default) to classify fixations and saccades here, or "log" to store the log's labels.
        latency_ms: The delay from a logged onset to the image appearing on the screen. Defaults to 0.
        fixations_only: Whether maps use only samples of fixations and smooth pursuit. Defaults to False.
        window_ms: The duration, centered on each frame, whose frames contribute samples to its map. Defaults to 0.
        max_loss: Exclude trials with a larger fraction of lost samples.
        max_subject_loss: Exclude subjects with a larger fraction of lost samples over all their trials.
        max_precision_px: Exclude trials with a larger RMS distance between consecutive fixation samples, in pixels of
            the clip.
        max_precision_deg: `max_precision_px` in visual degrees, with the requirements of `sigma_deg`.
        max_accuracy_deg: Exclude recordings with a larger validation error, in degrees.
        exclude: Subjects (`S003`) or recordings (`S003-R1`) to exclude. Excluded samples are moved to `left_out/`.
        include: Subjects or recordings to remove from the stored `exclude` list.
        maps: Whether to write PNG maps, which the loaders do not need. Defaults to True.
        keep_mistimed: Whether to use playlists and clips whose presented duration differs from their length. Defaults
            to False.
        add_removed: Whether to accept recordings that `remove_recordings` deleted. Defaults to False.
        keep_names: Whether to store the names of subjects and recordings instead of codes. Defaults to False.
        subject_from: "file" or "directory": which name is the subject of a log that names none. By default it is the
            file name, and different recordings with the same file name raise InputError.
        key: The file that maps codes to names. Defaults to `<out>.subjects.json`, next to the dataset.
        workers: The number of processes. Defaults to one per core.

    Returns:
        The counts, exclusions and warnings of the build. `str(summary)` is the report that the command prints.
    """
    summary, directory = BuildSummary(Path(out)), Path(out).resolve()
    GaussianKernel(sigma_px, radius_px)  # validates both before any work is done
    if max_precision_deg == math.inf and max_precision_px is None:
        max_precision_px, max_precision_deg = math.inf, None
    parameter_overrides = {
        "fps": fps if fps is None else float(parse_frame_rate(fps, "--fps")),
        "sigma_px": sigma_px,
        "sigma_deg": sigma_deg,
        "radius_px": radius_px,
    }
    cleaning_overrides = _collect_cleaning_overrides(
        labels=labels,
        latency_ms=latency_ms,
        fixations_only=fixations_only,
        window_ms=window_ms,
        max_loss=max_loss,
        max_subject_loss=max_subject_loss,
        max_precision_px=max_precision_px,
        max_accuracy_deg=max_accuracy_deg,
    )
    excluded, included = ({names} if isinstance(names, str) else set(names) for names in (exclude, include))
    log_files = find_logs(map(Path, [logs] if isinstance(logs, str | Path) else logs))
    options_needing_logs = (
        playlists,
        fps,
        screen,
        columns,
        onsets,
        onset_message,
        starts_with_video,
        labels,
        latency_ms,
    )
    if not log_files and (not is_dataset(directory) or any(option is not None for option in options_needing_logs)):
        raise InputError(
            "Pass the logs too. Without logs, only an existing dataset's maps, quality limits, annotations and --clips "
            "can be changed."
        )
    log_options = LogOptions(columns, onsets, onset_message, screen, starts_with_video)
    playlist_entries = read_playlists(Path(playlists), summary.notes) if playlists else None
    annotation_rows = read_annotations(Path(annotations), summary.notes) if annotations else {}
    clips = Path(clips).resolve() if clips else None
    videos = find_clips(clips) if clips else {}

    with WorkerPool(workers) as pool, open_transaction(directory) as transaction, ExitStack() as key_context:
        index = DatasetIndex(transaction)
        stored_parameters = index.metadata.parameters if transaction.old_dataset else None
        has_playlists = bool(playlists) if log_files else None
        parameters = _merge_parameters(stored_parameters, parameter_overrides, has_playlists, keep_names, directory)
        parameters = merge_degree_options(
            parameters,
            geometry,
            sigma_px=sigma_px,
            sigma_deg=sigma_deg,
            max_precision_px=max_precision_px,
            max_precision_deg=max_precision_deg,
        )
        excluded_names = tuple(sorted({*index.metadata.cleaning.exclude, *excluded} - included))
        cleaning = replace(index.metadata.cleaning, **cleaning_overrides, exclude=excluded_names)
        index.metadata = replace(index.metadata, parameters=parameters, cleaning=cleaning)
        if clips:
            index.update_moved_roots(clips, not log_files, pool)
        elif clips := index.get_last_root(is_required=bool(log_files)):
            videos = find_clips(clips)

        ingest_options, default_fps = (
            IngestOptions(log_options, cleaning, subject_from),
            parse_frame_rate(parameters.fps),
        )
        recorded = ingest_logs(log_files, ingest_options, transaction.scratch_directory, pool, summary)
        recorded = filter_mouse_recordings(recorded, index, summary)
        recorded = convert_frame_indexed_times(recorded, videos, index.clips, playlist_entries, default_fps, pool)
        subject_key = None
        if recorded and not parameters.subject_names:
            key_path = resolve_key_path(key, directory)
            subject_key = key_context.enter_context(open_subject_key(key_path, index.trials, index.metadata))
            index.metadata = replace(index.metadata, key_digest=None)
        if subject_from is None:
            check_file_name_subjects(recorded, subject_key, index.trials)
        recorded = filter_removed_subjects(recorded, subject_key, index, add_removed, summary)
        video_ids, existing_ids = ClipIdResolver(videos), ClipIdResolver(index.clips)
        matcher = ClipMatcher(video_ids, existing_ids, playlist_entries, keep_mistimed, summary)
        trials_by_clip = matcher.match_presentations(recorded, index.trials)
        video_paths = {clip_id: videos[clip_id] for clip_id in trials_by_clip if clip_id in videos}
        video_infos = index.read_video_infos(video_paths, pool)
        trials_by_clip = matcher.exclude_overruns(trials_by_clip, video_infos, default_fps)
        if log_files and not trials_by_clip:
            heading = f"The logs contain no presentation that can be used{f' with --clips {clips}' if clips else ''}."
            raise InputError("\n".join([heading, *summary.list_messages()]))

        resolver = GeometryResolver(default_fps, keep_mistimed, summary)
        new_trials = _add_clips(trials_by_clip, videos, clips, resolver, index, video_infos)
        index.metadata = convert_degrees_to_pixels(index.metadata, index.clips.values())
        playlist_ids = [entry.clip_id for entries in (playlist_entries or {}).values() for entry in entries]
        annotation_rows = match_annotations(annotation_rows, index.clips, summary.notes)
        index.apply_annotations(_resolve_annotation_ids(annotation_rows, [*videos, *index.clips], playlist_ids))
        _count_samples(index.update_gaze(new_trials, set(), pool), summary)
        # Raises InputError for a name in `exclude` or `include` that the dataset does not have.
        select_trials_by_name(excluded | (included - set(index.old_metadata.cleaning.exclude)), index.trials)
        summary.excluded_trials = index.apply_exclusions(pool)
        changes_tables = annotations or cleaning_overrides or excluded or included or max_precision_deg or geometry
        requests_maps = log_files or not changes_tables
        should_render = maps and bool(requests_maps or any(clip.maps for clip in index.clips.values()))
        summary.rendered_map_count = index.update_maps(should_render, pool)
        if subject_key:
            subject_key.save(index.trials)
            summary.key_file = subject_key.path
        index.commit_changes()
    index.fill_summary(summary)
    return summary


def _collect_cleaning_overrides(**options: Any) -> dict[str, Any]:
    """Validate and return the `options` that are not None. An infinite limit becomes None, which removes it."""
    overrides: dict[str, Any] = {
        name: None if name.startswith("max_") and value == math.inf else value
        for name, value in options.items()
        if value is not None
    }
    PreprocessingConfig(**overrides)
    return overrides


def _merge_parameters(
    stored: BuildParameters | None,
    overrides: dict[str, Any],
    has_playlists: bool | None,
    keep_names: bool,
    directory: Path,
) -> BuildParameters:
    """Apply the `overrides` that are not None to the `stored` parameters. `has_playlists` is None without logs."""
    if stored and stored.playlists and has_playlists is False:
        raise InputError(f"{directory} was built with --playlists. Pass that file again to add logs.")
    if stored and keep_names and not stored.subject_names:
        raise InputError(f"{directory} stores subjects as codes, so --keep-names would duplicate them. Omit it.")
    parameters = stored or BuildParameters(subject_names=keep_names)
    if overrides["sigma_px"] or overrides["sigma_deg"]:  # a new sigma does not inherit the old one's radius
        parameters = replace(parameters, radius_px=None)
    changes = {name: value for name, value in overrides.items() if value is not None}
    return replace(parameters, playlists=parameters.playlists or bool(has_playlists), **changes)


def resolve_key_path(key: PathLike | None, directory: Path) -> Path:
    path = (Path(key) if key else directory.with_name(f"{directory.name}.subjects.json")).resolve()
    if path.is_relative_to(directory):
        raise InputError(f"--key {key} must be outside the dataset, so that sharing the dataset reveals no names.")
    return path


def _add_clips(
    trials_by_clip: dict[str, list[Trial]],
    videos: dict[str, Path],
    clips_path: Path | None,
    geometry: GeometryResolver,
    index: DatasetIndex,
    video_infos: dict[str, VideoInfo],
) -> TrialsByClip:
    """Create or update the record of each clip in `index`, and return its trials with their screen positions."""
    root = clips_path.parent if clips_path and clips_path.is_file() else clips_path
    root_name = index.register_root(root) if root and video_infos else None
    new_ids = {trial.presentation_id for trials in trials_by_clip.values() for trial in trials}
    clips_with_old_gaze = {trial.clip_id for trial in index.trials if trial.presentation not in new_ids}
    positioned = {}
    for clip_id, trials in trials_by_clip.items():
        clip, info = index.clips.setdefault(clip_id, ClipRecord(clip_id, has_points=True)), video_infos.get(clip_id)
        old_clip = index.old_clips[clip_id] if clip_id in clips_with_old_gaze or clip.video else None
        geometry.set_size_and_timing(clip, trials, info, old_clip)
        if root and info:
            clip.video_root, clip.video = root_name, videos[clip_id].relative_to(root).as_posix()
        elif videos and not clip.video:
            geometry.summary.warnings["built without a video, since --clips has none of that name"].append(clip_id)
        positioned[clip_id] = [geometry.locate_trial(trial, clip, info) for trial in trials]
        # An earlier build without videos may have stored this clip under a suffix of its id.
        for suffix in (clip_id.split("/", depth)[-1] for depth in range(1, clip_id.count("/") + 1)):
            if suffix in clips_with_old_gaze and not index.clips[suffix].video:
                raise InputError(
                    f"The dataset stores the clip '{clip_id}' as '{suffix}', from a build without its video. "
                    "Pass its earlier logs again too, or build into a new directory."
                )
    return positioned


def _resolve_annotation_ids(
    annotations: dict[str, tuple[TableRow, dict[str, Any]]], clip_ids: list[str], playlist_ids: list[str]
) -> dict[str, tuple[TableRow, dict[str, Any]]]:
    """Key `annotations` by full clip id. Videos and playlist entries that have no trial yet are valid ids too."""
    clip_resolver, playlist_resolver = ClipIdResolver(clip_ids), ClipIdResolver(playlist_ids)
    ids_by_name = {
        name: clip_resolver.resolve_name(name) or playlist_resolver.resolve_name(name) for name in annotations
    }
    if unknown_names := [name for name, clip_id in ids_by_name.items() if clip_id is None]:
        raise annotations[unknown_names[0]][0].make_error(
            f"no clip has the id {format_truncated_list(map(repr, unknown_names))}. An id is the video's path below "
            "--clips without its extension; spreadsheets may have dropped leading zeros."
        )
    resolved: dict[str, tuple[TableRow, dict[str, Any]]] = {}
    for name, (row, values) in annotations.items():
        first_row, first_values = resolved.setdefault(ids_by_name[name] or name, (row, values))
        if first_values != values:
            raise row.make_error(f"the clip '{ids_by_name[name]}' is described differently on line {first_row.line}.")
    return resolved


def _count_samples(trials: list[TrialRecord], summary: BuildSummary) -> None:
    """Update `summary.sample_counts`, in which the samples of `trials` were initially counted as `NO_CLIP`."""
    for trial in trials:
        summary.sample_counts[NO_CLIP] -= trial.num_samples
        summary.sample_counts[LOST] += trial.num_samples - trial.num_valid
        summary.sample_counts[OFF_STIMULUS] += trial.num_off_picture
        summary.sample_counts[PAST_END] += trial.num_past_end
        summary.sample_counts[USED] += trial.num_used
        if not trial.num_used:
            summary.warnings["a subject has no gaze sample on the clip"].append(trial.label)
