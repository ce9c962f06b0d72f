"""Reading the logs of a build. Each presentation's samples are spilled to disk to keep memory use constant."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from drivegaze.builder.presentations import RecordedPresentation, compute_fingerprint, split_recording
from drivegaze.builder.pseudonyms import SUBJECT_FROM_HINT
from drivegaze.builder.summary import NO_CLIP, BuildSummary, InputExclusionReason
from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.formats.clip_ids import normalize_name
from drivegaze.logs import LOG_SUFFIXES, LogOptions, Recording, bids, describe_missing_onsets, read_log, session_log
from drivegaze.logs.onsets import find_unmatched_logs
from drivegaze.logs.tobii_pro_lab import ProLabFormat
from drivegaze.logs.unsupported import HDF5_SUFFIXES, UnsupportedFormatError
from drivegaze.tables import NoHeaderError
from drivegaze.tables.streams import CODECS_BY_SUFFIX, strip_compression_suffix
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import walk_directories
from drivegaze.utils.workers import WorkerPool

_SMALL_JOB_BYTES = 100 << 20
_FORMATS_WITH_STIMULI = (ProLabFormat.format, session_log.FORMAT_NAME)
"""These formats log every stimulus, so a recording without one is a calibration and does not need onsets."""


@dataclass(frozen=True)
class IngestOptions:
    """The options for reading all logs of a build."""

    log_options: LogOptions
    cleaning: PreprocessingConfig
    subject_from: str | None = None
    """Whether the name of a log's `file` or `directory` is its subject if the log has none. None if not specified."""

    def __post_init__(self) -> None:
        if self.subject_from not in (None, "file", "directory"):
            raise InputError(f"--subject-from must be 'file' or 'directory', got {self.subject_from!r}.")

    def get_default_subject(self, path: Path) -> str:
        """Return the subject of the log `path`, if the log names none."""
        if self.subject_from == "directory":
            return Path(os.path.normpath(path.absolute())).parent.name
        return strip_compression_suffix(path).stem


@dataclass(frozen=True)
class _LogTask:
    path: Path
    spill_path: Path
    options: IngestOptions


@dataclass
class _LogResult:
    presentations: list[RecordedPresentation] = field(default_factory=list)
    recording_count: int = 0
    sample_count: int = 0
    notes: list[str] = field(default_factory=list)
    error: InputError | OSError | None = None


def find_logs(sources: Iterable[Path]) -> dict[Path, bool]:
    """Return each log in the files and directories `sources` once, mapped to whether it may be skipped.

    A directory of logs often contains other tables too, which are skipped if their format is unknown.
    """
    logs_by_identity: dict[Path, tuple[Path, bool]] = {}
    for source in sources:
        if source.is_dir():
            all_paths = (directory / name for directory, _, names in walk_directories(source) for name in names)
            if not (paths := sorted(filter(_is_log_candidate, all_paths))):
                raise InputError(f"{source} contains no logs ({', '.join(sorted(LOG_SUFFIXES))}).")
            is_bids = any(map(bids.is_physio_file, paths))  # a BIDS dataset also has metadata tables in .tsv
            for path in paths:
                logs_by_identity.setdefault(_get_log_identity(path), (path, is_bids or _get_suffix(path) != ".tsv"))
        elif source.exists():
            logs_by_identity[_get_log_identity(source)] = (source, False)
        else:
            raise InputError(f"{source} does not exist.")
    return dict(logs_by_identity.values())


def _is_log_candidate(path: Path) -> bool:
    return (
        (_get_suffix(path) in LOG_SUFFIXES | HDF5_SUFFIXES or _is_unconverted_edf(path))
        and not path.name.startswith((".", "~$"))
        and (path.is_file() or not path.exists())  # a broken link, as to an unmounted drive, must be reported
    )


def _get_suffix(path: Path) -> str:
    return strip_compression_suffix(path).suffix.lower()


def _get_log_identity(path: Path) -> Path:
    """Return the same path for all files of one log, since BIDS stores each eye of a run in a separate file."""
    return bids.find_eye_files(path)[0].resolve()


def _is_unconverted_edf(path: Path) -> bool:
    """Return whether `path` is an EyeLink file without an ASC file. Skipping it would silently drop its subject."""
    suffixes = (asc + compression for asc in (".asc", ".ASC") for compression in ("", *CODECS_BY_SUFFIX))
    return path.suffix.lower() == ".edf" and not any(path.with_suffix(suffix).exists() for suffix in suffixes)


def ingest_logs(
    logs: dict[Path, bool], options: IngestOptions, scratch_directory: Path, pool: WorkerPool, summary: BuildSummary
) -> list[RecordedPresentation]:
    """Read the result of `find_logs` and return all presentations. One InputError lists every unreadable log."""
    tasks = [_LogTask(path, scratch_directory / f"{index}.samples", options) for index, path in enumerate(logs)]
    if missing_logs := find_unmatched_logs(options.log_options, logs):
        summary.warnings["in the onsets table but not among the logs"] += missing_logs
    is_small = sum(path.stat().st_size for path in logs if path.exists()) < _SMALL_JOB_BYTES
    results = pool.map(_ingest_log, tasks, "Reading logs", small=is_small)
    presentations, errors = [], []
    first_by_default_subject: dict[str, RecordedPresentation] = {}
    for (path, is_skippable), result in zip(logs.items(), results, strict=True):
        if isinstance(result.error, UnsupportedFormatError):
            summary.add_exclusion(path, InputExclusionReason.UNSUPPORTED_FORMAT, 0, result.error.description)
            continue
        if isinstance(result.error, NoHeaderError) and is_skippable:
            summary.add_exclusion(path, InputExclusionReason.UNKNOWN_FORMAT, 0)
            continue
        if result.error:
            errors.append(str(result.error))
            continue
        if unnamed := next((recorded for recorded in result.presentations if not recorded.has_subject_name), None):
            source = options.subject_from or "file"
            summary.warnings[f"no participant is named, so the {source}'s name is the subject"].append(str(path))
            first = first_by_default_subject.setdefault(normalize_name(unnamed.subject), unnamed)
            is_same_recording = first is unnamed or (unnamed.fingerprint and first.fingerprint == unnamed.fingerprint)
            if not is_same_recording and not options.subject_from:
                errors.append(
                    f"{first.log_path} and {path} name no participant, so both would be the subject "
                    f"'{unnamed.subject}'. {SUBJECT_FROM_HINT}"
                )
        if not result.presentations:
            summary.add_exclusion(path, InputExclusionReason.NO_STIMULUS, 0)
        presentations += result.presentations
        summary.log_count += 1
        summary.recording_count += result.recording_count
        summary.sample_counts[NO_CLIP] += result.sample_count  # samples are subtracted again when assigned to a clip
        summary.notes += result.notes
    if errors:
        raise InputError("\n".join(errors if len(errors) == 1 else [f"{len(errors)} logs cannot be read.", *errors]))
    return presentations


def _ingest_log(task: _LogTask) -> _LogResult:
    result, first_sample, path, options = _LogResult(), 0, task.path, task.options
    if not path.exists():
        return _LogResult(error=InputError(f"{path} links to a missing file. Restore that file, or delete the link."))
    try:
        # The timestamps also go to a separate file, where a clip's range can be found without reading the samples.
        with task.spill_path.open("wb") as samples_file, Path(f"{task.spill_path}.times").open("wb") as times_file:
            for recording in read_log(path, options.log_options):
                result.recording_count += 1
                result.sample_count += len(recording.samples)
                result.notes += recording.notes
                if not options.log_options.onsets:
                    _check_has_onsets(path, recording)
                recording_fields = (
                    path,
                    recording.subject or options.get_default_subject(path),
                    bool(recording.subject),
                    recording.name,
                    compute_fingerprint(recording.samples),
                    recording.rate_hz,
                    recording.accuracy_deg,
                    options.cleaning.latency_us,
                    recording.screen,
                )
                for presentation, fps, samples in split_recording(path, recording, options.cleaning):
                    samples_file.write(samples.tobytes())
                    times_file.write(samples["time_us"].tobytes())
                    sample_fields = task.spill_path, first_sample, len(samples), recording.is_frame_indexed
                    result.presentations.append(
                        RecordedPresentation(*recording_fields, presentation, fps, *sample_fields)
                    )
                    first_sample += len(samples)
    except (InputError, PermissionError) as error:
        result.error = error
    return result


def _check_has_onsets(path: Path, recording: Recording) -> None:
    if recording.presentations or recording.format in _FORMATS_WITH_STIMULI:
        return
    message = f"{path} needs {describe_missing_onsets(recording)}."
    raise InputError(" ".join([message, *recording.notes]))
