"""Keeping a directory's manifest consistent with its videos, across processes and interruptions."""

import shutil
import threading
from collections.abc import Iterable
from pathlib import Path

from drivegaze.dataset.clip import Clip
from drivegaze.formats.generated_videos import is_source_replaced
from drivegaze.formats.manifest import MANIFEST_FILE, GeneratedVideo, read_manifest
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PARTIAL_FILE_PATTERN, get_work_directory, write_text
from vidsyn.generation.plan import PREVIEWS, Job, Plan

COMMAND = "vidsyn generate"
STAGING_DIRECTORY = "staging"
"""The subdirectory of the work directory that holds the PNG files of unfinished videos."""
_SOURCE_FIELDS = {"source_digest", "source_frames", "context_frames", "seen_in_training", "region"}
_RESULT_FIELDS = {"normal", "attempt", "collision_frame", "verified", "rejection"}
_RESULT_FIELDS |= {"requested_boxes", "boxes", "interpolated_frames"}


class ManifestWriter:
    """Writes the manifest. Each rank above 0 has a separate file, since appends are not atomic across machines."""

    def __init__(self, output_directory: Path, rank: int) -> None:
        self._directory, self.work_directory = output_directory, get_work_directory(output_directory, COMMAND)
        self._path = self.work_directory / str(rank) / MANIFEST_FILE if rank else output_directory / MANIFEST_FILE
        self._lock = threading.Lock()

    def append_entry(self, entry: GeneratedVideo) -> None:
        """Record a video as finished. All of its files must have been written."""
        self._path.parent.mkdir(exist_ok=True)
        with self._lock, self._path.open("a", encoding="utf-8") as manifest:
            manifest.write(_format_entries([entry]))

    def merge_manifests(self, plan: Plan) -> None:
        """Merge the ranks' manifests, ordered by seed. Raise `InputError` for videos that `plan` would not produce."""
        rank_manifests = sorted(self.work_directory.glob(f"*/{MANIFEST_FILE}"))
        paths = [self._directory / MANIFEST_FILE, *rank_manifests]
        recorded = {entry.video: entry for path in paths for entry in _read_complete_entries(path)}
        existing = [entry for entry in recorded.values() if (self._directory / entry.video).exists()]
        existing.sort(key=lambda entry: entry.seed)
        jobs = {job.entry.video: job for job in plan.skipped_jobs + plan.jobs}
        self._check_entries(existing, jobs, plan)
        complete = {entry.video: entry for entry in existing if self._has_all_files(entry)}
        for video, entry in complete.items():
            planned = jobs[video].entry
            entry.entity, entry.settings = planned.entity, planned.settings
            entry.region = planned.region or entry.region
            if planned.source:  # The source may have moved.
                entry.source = planned.source
                entry.source_digest = planned.source_digest if entry.source_frames == planned.source_frames else None
        write_text(self._directory / MANIFEST_FILE, _format_entries(complete.values()))
        # The preview of a deleted video would be mistaken for that of the next video with its name.
        for preview in {f"{PREVIEWS}/{video}" for video in jobs.keys() - complete.keys()} - jobs.keys():
            (self._directory / preview).unlink(missing_ok=True)
        for path in rank_manifests:
            path.unlink()
            path.parent.rmdir()
        shutil.rmtree(self.work_directory / STAGING_DIRECTORY, ignore_errors=True)
        for partial_file in list(self._directory.rglob(PARTIAL_FILE_PATTERN)):
            partial_file.unlink()

    def _check_entries(self, entries: list[GeneratedVideo], jobs: dict[str, Job], plan: Plan) -> None:
        conflicts = []
        for entry in entries:
            job = jobs.get(entry.video)
            if fields := self._find_conflicts(job, entry, plan) if job else ["not requested"]:
                conflicts.append(
                    f"{entry.video} ({', '.join(fields)})".replace("source_digest", "its source has changed")
                )
        if conflicts:
            raise InputError(
                f"{self._directory} contains videos of another prompt, model or setting: "
                f"{format_truncated_list(conflicts, 3)}. "
                "Pass a new --out, or delete those videos to generate them again."
            )

    def _find_conflicts(self, job: Job, entry: GeneratedVideo, plan: Plan) -> list[str]:
        """Return the fields in which an existing video differs from the one that `job` would produce."""
        # The source file may have moved, and `entity` affects the video only if it determines the region's size.
        ignored = {"entity", "source"} | _RESULT_FIELDS | (set() if job.window else _SOURCE_FIELDS)
        if entry.settings == plan.v1_settings_digest:
            ignored.add("settings")
        if job.window and entry.source_digest is None:
            if self._has_same_source(entry, job.window.video, job.entry.source_digest):
                ignored.add("source_digest")
            if entry.region and job.region and entry.region.given == job.region.v1_digest:
                ignored.add("region")
        if plan.is_region_sized_by_entity or entry.detector:
            ignored.discard("entity")
        if entry.editor is None and job.entry.editor == "noise":
            # Release 0.1.0 stored no editor, worded swapped prompts differently, and ended n2a windows later.
            request, origin = job.request, job.request.source and job.request.source.origin
            ignored |= {"editor", "group"} | ({"prompt"} if request.swapped_entity else set())
            if entry.task == "n2a" and isinstance(origin, Clip) and request.start_frame is None:
                ignored.add("source_frames")
        expected = job.entry.model_dump()
        return [name for name, value in entry.model_dump(exclude=ignored).items() if value != expected[name]]

    def _has_same_source(self, entry: GeneratedVideo, source: Path, source_digest: str | None) -> bool:
        """For an entry without a source digest, compare `source` with `entry.source`, or else use file times."""
        if (recorded := Path(entry.source or source)) != source and recorded.exists():
            return not is_source_replaced(entry.model_copy(update={"source_digest": source_digest}), recorded)
        source_files = source.iterdir() if source.is_dir() else [source]
        return (self._directory / entry.video).stat().st_mtime >= max(path.stat().st_mtime for path in source_files)

    def _has_all_files(self, entry: GeneratedVideo) -> bool:
        paths = entry.lossless, entry.region and entry.region.masks, entry.normal
        return all((self._directory / path).exists() for path in paths if path)


def _format_entries(entries: Iterable[GeneratedVideo]) -> str:
    return "".join(entry.model_dump_json() + "\n" for entry in entries)


def _read_complete_entries(path: Path) -> list[GeneratedVideo]:
    """Truncate the incomplete last line that a killed process may have left, and read the rest."""
    if not path.exists():
        return []
    if not (data := path.read_bytes()).endswith(b"\n"):
        write_text(path, data[: data.rfind(b"\n") + 1].decode(errors="replace"))
    return read_manifest(path.parent)
