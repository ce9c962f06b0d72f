"""`drivegaze import`: find the clips, validate their files, create their records, and commit the dataset."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mode

from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import BuildParameters, DatasetMetadata
from drivegaze.dataset.writer import open_transaction
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.gaze.maps import GaussianKernel
from drivegaze.importers import bdda, dada, dreyeve, n2a, trafficgaze, videos
from drivegaze.importers.annotation_overrides import apply_exclusion_list
from drivegaze.importers.base import ClipSource, Importer, ImportRequest
from drivegaze.importers.media_validation import ValidatedMedia, validate_media
from drivegaze.importers.mmau import importer as mmau
from drivegaze.importers.rows import ClipRecordFactory, infer_first_map_numbers, split_validation_frames
from drivegaze.importers.subclips import SUBCLIP_DIRECTORY, extract_subclips, remove_unused_subclips
from drivegaze.importers.summary import ImportExclusionReason, ImportSummary
from drivegaze.importers.writer import ImportWriter
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike, serialize_root_path
from drivegaze.utils.workers import WorkerPool

IMPORTERS: dict[str, Importer] = {
    "mmau": mmau.IMPORTER,
    "dada": dada.IMPORTER,
    "bdda": bdda.IMPORTER,
    "dreyeve": dreyeve.IMPORTER,
    "trafficgaze": trafficgaze.IMPORTER,
    "videos": videos.IMPORTER,
    "n2a": n2a.IMPORTER,
}


@check_argument_types
def import_dataset(
    kind: str,
    root: PathLike,
    out: PathLike,
    *,
    gaze_root: PathLike | None = None,
    annotations: PathLike | Iterable[PathLike] = (),
    exclude: PathLike | None = None,
    first_map: int | None = None,
    release: str | None = None,
    fps: float | str | None = None,
    sigma_px: float | None = None,
    window_ms: float | None = None,
    val_clips: bool = False,
    unverified: bool = False,
    decode_all: bool = False,
    workers: int | None = None,
) -> ImportSummary:
    """Index a downloaded dataset in place. No frames are copied, except missing normal clips of `n2a`.

    Each importer accepts only some of the arguments from `first_map` to `unverified` (`data_specs/import-layouts.md`).

    Args:
        kind: The importer: "mmau", "dada", "bdda", "dreyeve", "trafficgaze", "videos" or "n2a".
        root: The directory that the download was unpacked into.
        out: The directory of the dataset to create. An earlier import of the same kind there is replaced atomically.
        gaze_root: The directory of gaze data that was downloaded separately. Defaults to `root`.
        annotations: Annotation files that are not below `root`, or tables (`data_specs/annotations.md`) that override
            the published annotations.
        exclude: A file of clip ids to skip: one per line, a JSON list, or a JSON object with a list per directory.
        first_map: The number in the file name of the first frame's map. By default it is inferred.
        release: The release of DADA-2000 that is below `root`, "full" or "small". By default it is inferred.
        fps: The frame rate of clips that state none, such as 25 or "30000/1001". Defaults to 30.
        sigma_px: The standard deviation of the Gaussian kernel for gaze samples, in pixels of the clip. Defaults to the
            value that the dataset's authors use, or else to 21.2 px per 1280 px of clip width.
        window_ms: The length of the time window around each frame whose samples are pooled in its map. Defaults to 0.
        val_clips: Whether the frames of training videos that the authors validate on become separate `val` clips.
            Defaults to False.
        unverified: Whether to also import generated accidents that were rejected or never checked. Defaults to False.
        decode_all: Whether to validate every frame and map by decoding it. Defaults to False.
        workers: The number of processes. Defaults to one per core.

    Returns:
        The counts, exclusions and warnings of the import. `str(summary)` is the report that the command prints.
    """
    specific_options = {"first-map": first_map, "release": release, "fps": fps, "sigma": sigma_px, "window": window_ms}
    provided_options = [option for option, value in specific_options.items() if value is not None]
    importer = _get_importer(kind, provided_options + ["val-clips"] * val_clips + ["unverified"] * unverified)
    if gaze_root and not importer.supports_gaze:
        raise InputError(f"--gaze-root is not for {kind}, whose clips have no gaze. Omit it.")
    if first_map is not None and not 0 <= first_map < 10**9:
        raise InputError(f"--first-map must be the number of the first frame's map, usually 0 or 1, got {first_map}.")
    GaussianKernel(sigma_px)  # raises for an invalid sigma_px before any file is read
    cleaning = PreprocessingConfig(labels="log", window_ms=window_ms or 0.0)
    default_fps = float(parse_frame_rate(BuildParameters().fps if fps is None else fps, "--fps"))
    roots = {"clips": _resolve_directory(root)} | ({"gaze": _resolve_directory(gaze_root)} if gaze_root else {})
    annotation_files = [annotations] if isinstance(annotations, str | Path) else annotations
    request = ImportRequest(
        roots["clips"], roots.get("gaze"), list(map(Path, annotation_files)), release, val_clips, unverified
    )
    summary, directory = ImportSummary(Path(out)), Path(out).resolve()

    sources = sorted(importer.find_sources(request, summary), key=lambda source: source.clip_id)
    if gaze_root and sources and not any(_has_gaze_below(source, roots["gaze"]) for source in sources):
        message = f"--gaze-root {gaze_root} contains no gaze for any of the clips. {importer.layout_hint}"
        raise InputError("\nNote: ".join([message, *request.gaze_root_index.list_archive_hints()]))
    if summary.exclusions or not sources or not all(source.video for source in sources):
        summary.notes += request.root_index.list_archive_hints()
    if not sources:
        raise _make_empty_import_error(root, importer, summary)
    if exclude:
        sources = apply_exclusion_list(sources, Path(exclude), summary)

    with WorkerPool(workers) as pool, open_transaction(directory, is_import=True) as transaction:
        if transaction.old_dataset and (old_kind := transaction.old_dataset.metadata.imported) != kind:
            raise InputError(f"{out} contains an import of {old_kind}, which this would replace. Use a new directory.")
        sources = extract_subclips(sources, transaction, pool, summary)
        validated = _filter_incomplete_pairs(_validate_sources(sources, decode_all, pool, summary), summary)
        first_maps = infer_first_map_numbers(validated, first_map, summary)
        factory = ClipRecordFactory(roots | {SUBCLIP_DIRECTORY: directory / SUBCLIP_DIRECTORY}, default_fps, summary)
        writer = ImportWriter(transaction)
        for source, media in validated:
            if record := factory.create_record(source, media, first_maps.get(source.clip_id, 0)):
                for clip, samples in split_validation_frames(record, media.samples, source.val_frames):
                    writer.add_clip(clip, samples, source.subject, source.boxes)
        clips = list(writer.clips.values())
        if not clips:
            raise _make_empty_import_error(root, importer, summary)
        _fill_summary(clips, summary)
        widths = [clip.width for clip in clips if clip.has_points]
        if sigma_px is None and widths and importer.sigma_px_at_width:
            sigma_px = importer.sigma_px_at_width[0] * mode(widths) / importer.sigma_px_at_width[1]
        parameters = BuildParameters(default_fps, sigma_px, subject_names=any(source.subject for source in sources))
        stored_roots = {name: serialize_root_path(directory, path) for name, path in roots.items()}
        subclips = {clip.video for clip in clips if clip.video and clip.video_root == SUBCLIP_DIRECTORY}
        stored_roots |= {SUBCLIP_DIRECTORY: SUBCLIP_DIRECTORY} if subclips else {}
        writer.commit_dataset(
            DatasetMetadata(parameters, cleaning, stored_roots, imported=kind), summary.format_report()
        )
        remove_unused_subclips(directory, subclips)
    return summary


def _get_importer(kind: str, options: list[str]) -> Importer:
    """Return the importer named `kind`, after checking that it supports all of `options`."""
    if kind not in IMPORTERS:
        raise InputError(f"There is no importer '{kind}'. The importers are: {', '.join(IMPORTERS)}.")
    for option in options:
        if option not in IMPORTERS[kind].options:
            supporting_kinds = [name for name, importer in IMPORTERS.items() if option in importer.options]
            raise InputError(f"--{option} is for {format_truncated_list(supporting_kinds)}, not for {kind}. Omit it.")
    return IMPORTERS[kind]


def _resolve_directory(path: PathLike) -> Path:
    if not Path(path).is_dir():
        raise InputError(f"{path} is not a directory. Specify the directory that the download was unpacked into.")
    return Path(path).resolve()


def _has_gaze_below(source: ClipSource, root: Path) -> bool:
    return any(path and path.is_relative_to(root) for path in (source.maps, source.samples_path))


def _make_empty_import_error(root: PathLike, importer: Importer, summary: ImportSummary) -> InputError:
    return InputError(
        f"{root} contains no clip that can be imported. {importer.layout_hint}\n{summary.format_report(5)}".strip()
    )


def _validate_sources(
    sources: list[ClipSource], decode_all: bool, pool: WorkerPool, summary: ImportSummary
) -> list[tuple[ClipSource, ValidatedMedia]]:
    """Return the `sources` whose files can be read, each with its media properties, and exclude the others."""
    tasks = [
        replace(source, annotations={}, boxes=None)
        for source in sources
        if source.video or source.maps or source.samples_path
    ]
    is_small = len(tasks) < 8 and not decode_all
    results = pool.map(partial(validate_media, decode_all=decode_all), tasks, "Checking clips", small=is_small)
    media_by_id = {source.clip_id: media for source, media in zip(tasks, results, strict=True)}
    validated = []
    for source in sources:
        media = media_by_id.get(source.clip_id, ValidatedMedia())
        if media.failure:
            reason, detail = media.failure
            summary.exclude_clips(reason, {source.clip_id: detail})
        else:
            validated.append((source, media))
    return validated


def _filter_incomplete_pairs(
    clips: list[tuple[ClipSource, ValidatedMedia]], summary: ImportSummary
) -> list[tuple[ClipSource, ValidatedMedia]]:
    """Exclude each clip whose paired clip is not among `clips`."""
    valid_ids = {None, *(source.clip_id for source, _ in clips)}
    if unpaired := {source.clip_id: "" for source, _ in clips if source.paired_clip_id not in valid_ids}:
        summary.exclude_clips(ImportExclusionReason.PAIRED_CLIP_EXCLUDED, unpaired)
    return [(source, media) for source, media in clips if source.paired_clip_id in valid_ids]


def _fill_summary(clips: list[ClipRecord], summary: ImportSummary) -> None:
    summary.clip_count, summary.frame_count = len(clips), sum(clip.num_frames for clip in clips)
    summary.not_downloaded = [clip.clip_id for clip in clips if not clip.video]
    summary.sources = Counter(clip.source for clip in clips if clip.source)
    if any(clip.split for clip in clips):
        summary.splits = Counter(clip.split or "in no split" for clip in clips)
    without_gaze = [clip for clip in clips if not (clip.has_points or clip.stored_maps)]
    summary.gaze_clip_count = len(clips) - len(without_gaze)
    if summary.gaze_clip_count:
        summary.clip_warnings["has frames but no gaze"] = {clip.clip_id: "" for clip in without_gaze if clip.video}
    if assumed_rates := [clip.fps for clip in clips if clip.fps_assumed]:
        clip_count = format_count(len(assumed_rates), "clip")
        summary.notes.append(f"Assumed {assumed_rates[0]:g} fps (--fps) for {clip_count} without a frame rate.")
