"""The result of an import: counts, excluded clips and warnings."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from drivegaze.utils.errors import format_count, format_truncated_list
from drivegaze.utils.exclusions import Exclusion

REPORT_FILE = "import-report.txt"


class ImportExclusionReason(Enum):
    """The reason why a clip was not imported. Each value completes the sentence "Excluded because ..."."""

    USER_EXCLUDED = "--exclude lists it"
    NOT_FOUND = "it is listed in an annotation file, but was not found"
    MISSING_GAZE = "it has no gaze data"
    UNREADABLE_VIDEO = "its video cannot be read"
    UNREADABLE_GAZE = "its gaze data cannot be read"
    MAP_COUNT_MISMATCH = "its maps do not match its frames"
    ENDS_BEFORE_COLLISION = "it ends before its collision frame"
    MISSING_SOURCE = "its source video is missing"
    SOURCE_HAS_ACCIDENT = "its source window overlaps an accident"
    UNVERIFIED = "it is not verified to show its accident (see --unverified)"
    SUBCLIP_FAILED = "its source window cannot be extracted"
    PAIRED_CLIP_EXCLUDED = "the other clip of its pair is excluded"


@dataclass
class ImportSummary:
    """The result of `import_dataset`. `str(summary)` is the text that the command prints.

    Attributes:
        dataset: The output directory.
        exclusions: The clips that were not imported, each with its reason.
        clip_warnings: For each warning text, the details by id of the imported clips that it applies to.
        not_downloaded: The ids of the clips that were imported without a video.
        notes: Messages about the import that concern no particular clip.
        sources: The number of clips from each source dataset.
        splits: The number of clips in each split.
    """

    dataset: Path
    exclusions: list[Exclusion] = field(default_factory=list)
    clip_warnings: defaultdict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    not_downloaded: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    clip_count: int = 0
    frame_count: int = 0
    gaze_clip_count: int = 0
    sources: Counter[str] = field(default_factory=Counter)
    splits: Counter[str] = field(default_factory=Counter)

    def exclude_clips(self, reason: ImportExclusionReason, details: Mapping[str, object]) -> None:
        """Record that the clips in `details`, which maps each clip id to its detail, were excluded for `reason`."""
        self.exclusions += [Exclusion(clip_id, reason, str(detail)) for clip_id, detail in details.items()]

    def __str__(self) -> str:
        breakdown = "; ".join(
            ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
            for counts in (self.sources, self.splits)
            if counts
        )
        clips = format_count(self.clip_count, "clip") + (f" ({breakdown})" if breakdown else "")
        sections = self._group_into_sections()
        lines = [f"{title}: {format_truncated_list(details)}" for title, details in sections.items()]
        lines += [
            *(f"Note: {note}" for note in dict.fromkeys(self.notes)),
            f"{self.dataset} contains {clips} and {format_count(self.frame_count, 'frame')}. "
            f"Clips with video: {self.clip_count - len(self.not_downloaded):,}. "
            f"Clips with gaze: {self.gaze_clip_count:,}.",
        ]
        return "\n".join(lines + [f"The complete lists are in {self.dataset / REPORT_FILE}."] * bool(sections))

    def format_report(self, max_clips: int | None = None) -> str:
        """Return the text of the report file, with one line per clip and at most `max_clips` in each section."""
        lines = [f"Note: {note}" for note in dict.fromkeys(self.notes)]
        for title, details in self._group_into_sections().items():
            lines += [f"{title}:", *(f"  {name}  {details[name]}".rstrip() for name in list(details)[:max_clips])]
        return "".join(f"{line}\n" for line in lines)

    def _group_into_sections(self) -> dict[str, dict[str, str]]:
        sections = defaultdict[str, dict[str, str]](dict)
        for exclusion in self.exclusions:
            sections[f"Excluded because {exclusion.reason.value}"][exclusion.item] = exclusion.detail
        sections["Imported without a video, which was not downloaded"] = dict.fromkeys(self.not_downloaded, "")
        sections.update({f"Warning: {text}": details for text, details in self.clip_warnings.items()})
        return {f"{title} ({len(details):,})": details for title, details in sections.items() if details}
