"""Onsets from the messages that the experiment software wrote into a log."""

from dataclasses import replace
from pathlib import Path

from drivegaze.logs.onsets import Onset, replace_presentations
from drivegaze.logs.options import compile_message_template
from drivegaze.logs.recording import Recording
from drivegaze.utils.errors import format_truncated_list


def apply_message_onsets(recording: Recording, path: Path, template: str) -> Recording:
    """Return `recording` with a presentation for each message that matches `template`, or with a note if none does."""
    pattern, onsets = compile_message_template(template), list[Onset]()
    for time_us, text in sorted(recording.messages, key=lambda message: message.time_us):
        if (match := pattern.fullmatch(" ".join(text.split()))) and (stimulus := match[1].strip()):
            onsets.append(Onset(stimulus, time_us))
    if not onsets:
        texts = format_truncated_list(dict.fromkeys(repr(message.text[:40]) for message in recording.messages))
        note = f"{path}: no message matches --onset-message '{template}'. Messages in the log: {texts or 'none'}."
        return replace(recording, notes=[*recording.notes, note])
    return replace_presentations(recording, list(dict.fromkeys(onsets)))
