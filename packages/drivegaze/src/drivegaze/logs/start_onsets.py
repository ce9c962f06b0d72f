"""Onsets for recordings that start together with their video, as specified by `--starts-with-video`."""

import os
from dataclasses import replace
from pathlib import Path

from drivegaze.logs.onsets import Onset, replace_presentations
from drivegaze.logs.options import compile_path_template
from drivegaze.logs.recording import Recording
from drivegaze.tables.streams import strip_compression_suffix
from drivegaze.utils.errors import InputError


def apply_start_onset(recording: Recording, path: Path, template: str, assigned_subjects: set[str]) -> Recording:
    """Return `recording` with a presentation from its first sample, unless the log states what was on the screen.

    `assigned_subjects` collects the subjects of the log `path` that have received the video.
    """
    if recording.presentations or recording.has_stimulus_names:
        note = f"{path}: --starts-with-video was not applied, because the log names its stimuli."
        return replace(recording, notes=[*recording.notes, note])
    stimulus, subject = _parse_log_path(path, template)
    if recording.subject in assigned_subjects:
        raise InputError(
            f"{path} has several recordings of one subject, so --starts-with-video '{template}' does not identify the "
            "video of each. Use --column stimulus=HEADER, or --onsets with the column 'recording'."
        )
    assigned_subjects.add(recording.subject)
    start_us = 0 if recording.is_frame_indexed else int(recording.samples["time_us"][0])
    return replace_presentations(replace(recording, subject=recording.subject or subject), [Onset(stimulus, start_us)])


def _parse_log_path(path: Path, template: str) -> tuple[str, str]:
    """Return the stimulus and the subject, which may be empty, that `template` specifies for the log `path`."""
    if (pattern := compile_path_template(template)) is None:
        return template.strip(), ""
    uncompressed_path = strip_compression_suffix(Path(os.path.normpath(path.absolute())))
    for candidate in (uncompressed_path.with_suffix(""), uncompressed_path, uncompressed_path.with_name(path.name)):
        if match := pattern.search(candidate.as_posix()):
            return match["stimulus"], match.groupdict().get("subject", "")
    raise InputError(
        f"{path} does not match --starts-with-video '{template}', so its video is unknown. Change the template, rename "
        "the file, or list this log in --onsets."
    )
