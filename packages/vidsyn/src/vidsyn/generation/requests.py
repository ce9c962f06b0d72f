"""The videos to generate: their sources, prompts and names."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path

from drivegaze.dataset.box_import import list_paths
from drivegaze.formats.clip_ids import ClipIdResolver, derive_clip_id
from drivegaze.formats.prompts import (
    find_entities,
    find_main_entity,
    get_collision_clause,
    get_entity_category,
    get_swap_group,
    swap_entity,
)
from drivegaze.tables import read_lines, read_rows
from drivegaze.utils.errors import InputError, format_count, format_truncated_list
from drivegaze.utils.files import PathLike
from vidsyn.generation.insertion import Insertion, assign_insertions
from vidsyn.generation.sources import Source
from vidsyn.generation.trajectories import RoadGeometry

logger = logging.getLogger(__name__)

MISSING_SELECTOR = (
    "The model cannot select tokens, which needs stage 2 of a run with causal.gate=false, so it needs a region. "
    "Pass --track, --box, --mask or --gaze, or --set sampling.region=prompts."
)


@dataclass(frozen=True)
class Request:
    """One video to generate. `name` is its path in the output directory, without the suffix."""

    name: str
    prompt: str
    entity: str | None = None
    source: Source | None = None
    source_prompt: str | None = None
    start_frame: int | None = None
    last_frame: int | None = None
    """The frame at which a protocol or a table of key frames ends the window, regardless of the window's length."""
    group: str | None = None
    swapped_entity: str | None = None
    """For a swap, the entity that is replaced."""
    reference: Source | None = None
    """For a protocol's video without a source, the real clip that it is compared with."""
    insertion: Insertion | None = None
    is_continued: bool = False
    """Whether the video keeps the source's last frames and generates what follows."""
    image: Path | None = None
    """For a video without a source, its first frame."""

    @property
    def categories(self) -> tuple[str | None, str | None]:
        """The categories of the replaced entity and of the new entity. Each is None if it is unknown."""
        old_category, new_category = get_categories(self.source_prompt, self.prompt)
        return self.swapped_entity or old_category, self.entity or new_category


def get_categories(source_prompt: str | None, prompt: str) -> tuple[str | None, str | None]:
    """Return the main entity of the source's prompt and of the new prompt."""
    return find_main_entity(source_prompt or ""), find_main_entity(prompt)


def build_edit_requests(
    sources: list[Source], prompt: str | None, swaps: Sequence[str], has_region: bool = False
) -> list[Request]:
    """Return a request per source and applicable swap. The prompt is `prompt`, or else the source's prompt.

    If `has_region` is true and no source has a prompt, swaps use a default prompt: the region identifies the entity.
    """
    pairs, requests, unchanged_names = [parse_swap(swap) for swap in swaps], [], []
    needs_default_prompt = has_region and pairs and not prompt and not any(source.prompt for source in sources)
    for source in sources if prompt or needs_default_prompt else _filter_prompted(sources):
        text = prompt or source.prompt
        if not pairs:
            old_categories = find_entities(source.prompt)
            added = [category for category in find_entities(text) if source.prompt and category not in old_categories]
            entity = added[0] if added and find_main_entity(text) not in added else None
            requests.append(Request(source.name, text, entity, source, source.prompt or None))
            continue
        candidates = (build_swap_request(source, text or f"a {old} on the road ahead", old, new) for old, new in pairs)
        edits = [request for request in candidates if request]
        requests += edits
        unchanged_names += [] if edits else [source.name]
    if not requests:
        involved = sorted({category for source in sources if (category := find_main_entity(prompt or source.prompt))})
        raise InputError(
            f"No prompt's collision involves {' or '.join(old for old, _ in pairs)}. "
            f"They involve: {format_truncated_list(involved) or 'no road user'}."
        )
    if unchanged_names:
        logger.warning(
            f"Skipped {format_count(len(unchanged_names), 'clip')} with nothing to swap: "
            f"{format_truncated_list(unchanged_names, 3)}"
        )
    return requests


def build_swap_request(source: Source, prompt: str, old: str, new: str) -> Request | None:
    """Return the request that replaces `old` with `new`, or None if `old` is not involved in the collision."""
    if not _is_in_collision(old, prompt) or not (new_prompt := swap_entity(prompt, old, new)):
        return None
    entity, source_prompt = get_entity_category(new) or new, source.caption or prompt
    return Request(
        source.name, new_prompt, entity, source, source_prompt, group=get_swap_group(old, new), swapped_entity=old
    )


def swap_prompt(prompt: str, swap: str) -> str:
    """Apply a swap of the form "OLD:NEW" to `prompt`."""
    old, new = parse_swap(swap)
    if (new_prompt := swap_entity(prompt, old, new)) is None:
        raise InputError(
            f"The prompt names no {old}. It names: {format_truncated_list(find_entities(prompt)) or 'no road user'}."
        )
    return new_prompt


def parse_swap(swap: str) -> tuple[str, str]:
    """Split "OLD:NEW" into its two entities."""
    old, _, new = (part.strip() for part in swap.partition(":"))
    if not old or not new or ":" in new:
        raise InputError(f"--swap must have the form OLD:NEW, as in pedestrian:cyclist, got '{swap}'.")
    return old, new


def check_prompts_differ(prompt: str, source_prompt: str | None) -> None:
    """Reject equal prompts, between which DiffEdit finds no region. Case and spacing are ignored, as in CLIP."""
    if prompt.casefold().split() == (source_prompt or "").casefold().split():
        raise InputError(
            "the prompt equals the source's, so DiffEdit finds no region; change it, or pass a box, mask or gaze"
        )


def build_prompted_requests(sources: list[Source], prompt: str | None, prompts_path: Path | None) -> list[Request]:
    """Pair `sources` with prompts, as a table specifies or by cycling through the lines of a text file."""
    if prompts_path and not _is_text_file(prompts_path):
        return _read_request_table(sources, prompts_path)
    if prompt or prompts_path:
        prompts = _read_prompts(prompt, prompts_path)
    else:
        sources = _filter_prompted(sources)
        prompts = [source.prompt for source in sources]
    indices = range(max(len(sources), len(prompts)))
    pairs = ((sources[index % len(sources)], prompts[index % len(prompts)]) for index in indices)
    return [Request(source.name, text, None, source, source.prompt or None) for source, text in pairs]


def build_insertion_requests(
    sources: Sequence[Source],
    insert: str | Sequence[str],
    trajectory: PathLike | Sequence[PathLike] | None,
    geometry: RoadGeometry,
    prompt: str | None,
) -> list[Request]:
    """Return a request per insertion, for `sources` in turn. A clip's prompt is not used: it describes its accident."""
    nouns = [insert] if isinstance(insert, str) else insert
    insertions = assign_insertions([source.name for source in sources], nouns, list_paths(trajectory or ()), geometry)
    if prompt and len({insertion.category for insertion in insertions}) > 1:
        raise InputError("--prompt describes one road user, so it cannot be combined with several values of --insert.")
    return [
        Request(
            source.name,
            prompt or insertion.prompt,
            insertion.category,
            source,
            source.caption,
            last_frame=insertion.last_key_frame,
            insertion=insertion,
        )
        for source, insertion in zip(cycle(sources), insertions, strict=False)
    ]


def convert_to_continuations(requests: Sequence[Request]) -> list[Request]:
    """Make `requests` continue their sources. Each needs a road user, by which its video is verified."""
    for request in requests:
        if not (request.entity or find_main_entity(request.prompt)):
            raise InputError(
                f"--continue verifies the road user that is hit, but the prompt '{request.prompt}' names none. "
                "Name one, or specify the column `entity` in a --prompts table."
            )
    return [
        replace(request, is_continued=True, source_prompt=request.source.caption if request.source else None)
        for request in requests
    ]


def apply_start_frame(requests: list[Request], start_frame: int | None) -> list[Request]:
    """Start every request's window at `start_frame`, if that is specified."""
    if start_frame is None:
        return requests
    if start_frame < 0:
        raise InputError(f"--start-frame must be at least 0, got {start_frame}.")
    return [replace(request, start_frame=start_frame) for request in requests]


def build_t2v_requests(prompt: str | None, prompts_path: Path | None) -> list[Request]:
    """Return a request for `prompt`, or for each row or line of `prompts_path`."""
    if prompts_path and not _is_text_file(prompts_path):
        return [
            Request(
                derive_clip_id(row.get_text("video") or f"{index:04d}"), row.cells["prompt"], row.get_text("entity")
            )
            for index, row in enumerate(read_rows(prompts_path, ["prompt"]))
        ]
    return [Request(f"{index:04d}", text) for index, text in enumerate(_read_prompts(prompt, prompts_path))]


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append -2, -3 and so on to a repeated name. Case is ignored, as some file systems ignore it."""
    existing_keys, counts, unique_names = {name.casefold() for name in names}, Counter[str](), []
    for name in names:
        key = name.casefold()
        counts[key] += 1
        while counts[key] > 1 and f"{key}-{counts[key]}" in existing_keys:
            counts[key] += 1
        unique_names.append(name if counts[key] == 1 else f"{name}-{counts[key]}")
    return unique_names


def _read_request_table(sources: list[Source], path: Path) -> list[Request]:
    sources_by_name, requests = {source.name: source for source in sources}, []
    names = ClipIdResolver(sources_by_name)
    for row in read_rows(path, ("video", "prompt")):
        requested_name = row.get_text("clip_id") or row.cells["video"]
        if (name := names.resolve_name(requested_name) or names.resolve_name(derive_clip_id(requested_name))) is None:
            raise row.make_error(
                f"there is no source '{requested_name}'. The sources are {format_truncated_list(sources_by_name)}."
            )
        source = sources_by_name[name]
        request = Request(derive_clip_id(row.cells["video"]), row.cells["prompt"], row.get_text("entity"), source)
        source_prompt = row.get_text("source_prompt") or source.prompt or None
        requests.append(
            replace(
                request,
                source_prompt=source_prompt,
                start_frame=row.parse_index("start_frame"),
                group=row.get_text("group"),
            )
        )
    return requests


def _is_in_collision(noun: str, prompt: str) -> bool:
    """Return whether `noun` is involved in the collision, and is not only a bystander that the cause mentions."""
    is_named = swap_entity(get_collision_clause(prompt), noun, noun) is not None
    return is_named or (get_entity_category(noun) or noun) == find_main_entity(prompt)


def _filter_prompted(sources: list[Source]) -> list[Source]:
    unprompted_names = [source.name for source in sources if not source.prompt]
    if len(unprompted_names) == len(sources):
        raise InputError(f"'{unprompted_names[0]}' has no prompt. Pass --prompt, or --source-prompt with --swap.")
    if unprompted_names:
        logger.warning(
            f"Skipped {format_count(len(unprompted_names), 'clip')} without a prompt: "
            f"{format_truncated_list(unprompted_names, 3)}"
        )
    return [source for source in sources if source.prompt]


def _is_text_file(prompts_path: Path) -> bool:
    if prompts_path.is_dir():
        raise InputError(f"--prompts {prompts_path} is a directory. Pass a file or, with --protocol, a dataset.")
    return prompts_path.suffix.lower() == ".txt"


def _read_prompts(prompt: str | None, prompts_path: Path | None) -> list[str]:
    lines = read_lines(prompts_path) if prompts_path else [prompt or ""]
    if not (prompts := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{prompts_path} contains no prompt." if prompts_path else "Pass --prompt or --prompts.")
    return prompts
