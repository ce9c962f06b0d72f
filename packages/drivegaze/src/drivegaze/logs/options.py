"""The options that provide information which a log may not contain, and the syntax of their templates."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields

from drivegaze.logs.column_mapping import parse_column_mapping
from drivegaze.utils.arguments import check_type
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from drivegaze.utils.sizes import SizeArgument, resolve_size
from drivegaze.video import Size

TEXT_SUFFIXES = frozenset({".tsv", ".csv", ".txt", ".asc"})
_PLACEHOLDER = re.compile(r"(\{\w*\})")
_MAX_PLACEHOLDERS = 4


@dataclass(frozen=True)
class LogOptions:
    """Options for reading logs. Each log uses those that apply to it, so one instance suits logs of mixed formats.

    Args:
        columns: The header of each role, such as `{"time_ms": "t", "x_px": "X", "y_px": "Y"}`, for tables of an
            unrecognized format. `data_specs/any-table.md` lists the roles.
        onsets: The path of a table with the onset of each video; see `data_specs/onsets.md`.
        onset_message: The template of the message that marks an onset, such as `"VIDEO_START {stimulus}"`.
        screen: The screen size in pixels, for logs that do not state it: a string such as `"1920x1080"`, or a
            (height, width) pair that is not portrait.
        starts_with_video: The video that starts at the first sample, for logs that name no stimulus: its name, or a
            template for the end of each log's path, such as `"{subject}_{stimulus}"` or `"{subject}/{stimulus}"`.
    """

    columns: Mapping[str, str] | None = None
    onsets: PathLike | None = None
    onset_message: str | None = None
    screen: SizeArgument | None = None
    starts_with_video: str | None = None

    @property
    def screen_size(self) -> Size | None:
        """`screen` as (height, width)."""
        return None if self.screen is None else resolve_size(self.screen, "screen")

    def __post_init__(self) -> None:
        """Validate the options here, so that an invalid one is reported once rather than for each log."""
        if self.screen is not None:
            resolve_size(self.screen, "screen")
        for field in fields(self):
            check_type(field.name, getattr(self, field.name), field.type)
        if self.columns:
            parse_column_mapping(self.columns)
        if self.onset_message is not None:
            compile_message_template(self.onset_message)
        if self.starts_with_video is not None:
            compile_path_template(self.starts_with_video)


def compile_message_template(template: str) -> re.Pattern[str]:
    """Compile `--onset-message`. Group 1 is `{stimulus}`, other placeholders match one word, and case is ignored."""
    parts = _PLACEHOLDER.split(" ".join(template.split()))
    literals, placeholders = parts[::2], parts[1::2]
    if placeholders.count("{stimulus}") != 1 or not "".join(literals).strip() or len(placeholders) > _MAX_PLACEHOLDERS:
        raise InputError(
            "--onset-message must be the message's text with {stimulus} for the video's name and {} for up to three "
            f"other variable words, such as 'VIDEO_START {{stimulus}}', got '{template}'."
        )
    parts[::2] = map(re.escape, literals)
    parts[1::2] = ["(.+?)" if placeholder == "{stimulus}" else r"\S*" for placeholder in placeholders]
    return re.compile("".join(parts), re.IGNORECASE)


def compile_path_template(template: str) -> re.Pattern[str] | None:
    """Compile `--starts-with-video` to match the end of a POSIX path, or return None if it is a video's name.

    Only `{stimulus}` may contain the text that separates two placeholders, so a path has one interpretation.
    """
    parts = _PLACEHOLDER.split(template.replace("\\", "/"))
    literals, placeholders = parts[::2], parts[1::2]
    if template.strip() and not {"{", "}"} & set(template):
        return None
    names = sorted(placeholder for placeholder in placeholders if placeholder != "{}")
    if names not in (["{stimulus}"], ["{stimulus}", "{subject}"]) or not all(literals[1:-1]):
        raise InputError(
            "--starts-with-video must be a video's name, or a template with one {stimulus}, an optional {subject}, {} "
            f"for any other part, and separators between them, such as '{{subject}}_{{stimulus}}', got '{template}'."
        )
    field = f"(?:(?!{'|'.join(map(re.escape, ['/', *literals[1:-1]]))}).)+"
    groups = {"{stimulus}": "(?P<stimulus>[^/]+)", "{subject}": f"(?P<subject>{field})", "{}": field}
    parts[::2], parts[1::2] = map(re.escape, literals), [groups[placeholder] for placeholder in placeholders]
    return re.compile(f"/{''.join(parts)}$", re.IGNORECASE)
