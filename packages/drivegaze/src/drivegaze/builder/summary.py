"""The summary of a build: what was used, what was excluded, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from enum import Enum
from pathlib import Path

from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.utils.errors import format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion

USED = "used"
LOST = "lost by the tracker"
OFF_STIMULUS = "outside the clip's image"
PAST_END = "past the clip's end"
NO_CLIP = "outside any clip (calibration, pauses)"
EXCLUDED = "in excluded presentations"


class InputExclusionReason(Enum):
    """Why a log or a presentation is not added to the dataset. `{}` stands for the detail of the exclusion."""

    UNSUPPORTED_FORMAT = "unsupported format, {}"
    UNKNOWN_FORMAT = "not a log of a known format (see --column)"
    NO_STIMULUS = "the log names no stimulus (see --onsets)"
    MOUSE_SIMULATION = "a mouse simulation among real recordings"
    REMOVED = "removed from this dataset earlier (see --add-removed)"
    UNUSABLE_PRESENTATION = "unusable presentation, {}"
    NOT_IN_PLAYLISTS = "not in the playlists file"
    UNKNOWN_CLIP = "no clip of that name (a playlist needs --playlists)"
    DUPLICATE = "a duplicate export of the same presentation"
    TRUNCATED_DUPLICATE = "a truncated export of a presentation that is already in the dataset"
    MISTIMED_PLAYLIST = (
        "presented for a longer or shorter time than the playlist lasts, so its clips may be shifted "
        "(see --keep-mistimed, and the column playlist_frames)"
    )
    MISTIMED_CLIP = (
        "presented for over a second longer than its video lasts, so playback may have stalled or run at another rate "
        "(check --fps for frame directories; pass --keep-mistimed if the last frame was only held)"
    )


@dataclass
class BuildSummary:
    """The result of `build_maps` or `remove_recordings`. `str(summary)` is the report that the commands print.

    The counts of logs, recordings, presentations and samples cover this build. The others cover the entire dataset.
    """

    dataset: Path
    log_count: int = 0
    recording_count: int = 0
    presentation_count: int = 0
    sample_counts: Counter[str] = field(default_factory=Counter)
    """The number of samples read, by outcome (`USED`, `LOST` and so on)."""
    exclusions: list[Exclusion] = field(default_factory=list)
    """The logs and presentations that this build did not add."""
    excluded_trials: list[Exclusion] = field(default_factory=list)
    """All trials of the dataset whose samples are in `left_out/`."""
    warnings: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """The clips, stimuli and logs that the user should check, by warning message."""
    removed: list[str] = field(default_factory=list)
    cleaning: PreprocessingConfig = field(default_factory=PreprocessingConfig)
    notes: list[str] = field(default_factory=list)
    clip_count: int = 0
    frame_count: int = 0
    subject_count: int = 0
    rendered_map_count: int = 0
    key_file: Path | None = None

    def add_exclusion(self, item: object, reason: InputExclusionReason, sample_count: int, detail: str = "") -> None:
        """Record that `item`, a log or a presentation with `sample_count` samples, is not added to the dataset."""
        self.exclusions.append(Exclusion(str(item), reason, detail))
        self.sample_counts[EXCLUDED] += sample_count
        self.sample_counts[NO_CLIP] -= sample_count

    def __str__(self) -> str:
        total = self.sample_counts.total()
        lines = [f"Removed {format_truncated_list(self.removed, 20)}."] if self.removed else []
        if self.log_count:
            lines.append(
                f"Read {format_count(total, 'sample')} from {format_count(self.log_count, 'log')} with "
                f"{format_count(self.recording_count, 'recording')}, and used "
                f"{format_count(self.presentation_count, 'presentation')}."
            )
        for outcome in (USED, LOST, OFF_STIMULUS, PAST_END, NO_CLIP, EXCLUDED):
            if count := self.sample_counts[outcome]:
                lines.append(f"  {count:>12,} {count / total:6.1%}  {outcome}")
        lines += self.list_messages()
        defaults = asdict(PreprocessingConfig())
        if options := [f"{name} = {value}" for name, value in asdict(self.cleaning).items() if value != defaults[name]]:
            lines.append(f"Preprocessing: {', '.join(options)}.")
        lines.append(
            f"{self.dataset} has {format_count(self.clip_count, 'clip')}, {format_count(self.frame_count, 'frame')} "
            f"and {format_count(self.subject_count, 'subject')}. "
            f"Rendered {format_count(self.rendered_map_count, 'map')}."
        )
        if self.key_file:
            lines.append(f"Subjects appear as codes. Their names are in {self.key_file}; keep it, but do not share it.")
        return "\n".join(lines)

    def list_messages(self) -> list[str]:
        """Return one line for each exclusion reason, warning and note."""
        return [
            *_format_exclusions("Skipped", self.exclusions, 20),
            *_format_exclusions("Stored in left_out/", self.excluded_trials, 5),
            *(
                f"Warning, {text}: {format_truncated_list(dict.fromkeys(items))}"
                for text, items in self.warnings.items()
            ),
            *(f"Note: {note}" for note in dict.fromkeys(self.notes)),
        ]


def format_reason(exclusion: Exclusion) -> str:
    """Return the text of the reason for `exclusion`, with its detail in place of `{}`."""
    return str(exclusion.reason.value).format(exclusion.detail)


def _format_exclusions(heading: str, exclusions: Iterable[Exclusion], limit: int) -> Iterator[str]:
    """Yield one line per reason, with up to `limit` items. Without `{}` in the reason, a detail follows its item."""
    items_by_reason: dict[str, dict[str, None]] = defaultdict(dict)
    for exclusion in exclusions:
        suffix = f" ({exclusion.detail})" if exclusion.detail and "{}" not in exclusion.reason.value else ""
        items_by_reason[format_reason(exclusion)][exclusion.item + suffix] = None
    for reason, items in items_by_reason.items():
        yield f"{heading}, {reason}: {format_truncated_list(items, limit)}"
