"""The paper's three tasks. Each writes MP4 files and `manifest.jsonl`, and resumes when it is run again."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from drivegaze.formats.manifest import WINDOW_FPS, GeneratedVideo
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike
from drivegaze.video.images import read_rgb_image
from vidsyn.generation import protocols
from vidsyn.generation.insertion import parse_geometry
from vidsyn.generation.labeling import LabelOptions
from vidsyn.generation.options import Options, check_options
from vidsyn.generation.pipeline import generate_videos
from vidsyn.generation.plan import Task
from vidsyn.generation.region_sources import TrackRegions, open_region_source
from vidsyn.generation.requests import (
    Request,
    apply_start_frame,
    build_edit_requests,
    build_insertion_requests,
    build_prompted_requests,
    build_t2v_requests,
    convert_to_continuations,
)
from vidsyn.generation.sources import Source, find_sources
from vidsyn.generation.trajectories import RoadGeometry

Box = Sequence[float] | PathLike


@check_argument_types
def edit(
    run: PathLike,
    source: PathLike,
    out: PathLike,
    *,
    prompt: str | None = None,
    prompts: PathLike | None = None,
    source_prompt: str | None = None,
    swap: str | Sequence[str] | None = (),
    split: str | None = "auto",
    start_frame: int | None = None,
    box: Box | None = None,
    mask: PathLike | None = None,
    gaze: bool = False,
    track: str | Sequence[float] | None = None,
    tracker: str | None = None,
    detector: str | None = None,
    protocol: bool = False,
    **options: Unpack[Options],
) -> list[GeneratedVideo]:
    """Edit a window of each clip in `source` under a new prompt, or with an entity swapped.

    Args:
        run: A training run, one of its weights files, a preset's name, a hub id or a diffusers directory.
        source: A video, a directory of videos or frames, or a dataset.
        out: The output directory.
        prompt: The prompt of every edit. Default: each clip's prompt.
        prompts: A prompts table, or a .txt file with one prompt per line.
        source_prompt: A description of the source. Default: each clip's prompt.
        swap: One or more entity replacements in the prompt, each of the form "OLD:NEW".
        split: A split of the dataset, or "all". The default, "auto", is `test`, or all clips if there are no splits.
        start_frame: The window's first frame. By default the window ends at the collision, or at the clip's end.
        box: The region to edit: (x0, y0, x1, y1) in fractions of the frame, or the path of a boxes table.
        mask: An image, a video or a directory that is nonzero in the region to edit.
        gaze: Whether to edit the region that the dataset's subjects looked at.
        track: A road user to track and edit: a point or a box in the window's first frame, a noun, or "gaze".
        tracker: The SAM 2 checkpoint for `track`, as in `vidsyn.track`.
        detector: The detector for `track`, as in `vidsyn.track`.
        protocol: Whether to run the paper's accident editing (AEdit) experiment on the dataset `source`.
        **options: The sampling, device and output options that `vidsyn.generation.options.Options` documents.

    Returns:
        The manifest entry of each video.
    """
    check_options(options, Options)
    if track is None and (tracker or detector):
        raise InputError("--tracker and --detector apply only with --track.")
    tracks = None if track is None else TrackRegions(track, tracker, detector)
    if protocol:
        _reject_options("--protocol", prompt=prompt, prompts=prompts, source_prompt=source_prompt)
        _reject_options("--protocol", swap=swap or None, start_frame=start_frame)
        requests = _build_protocol("edit", source, None, split, options.get("seed", 0))
    elif prompts:
        _reject_options("--prompts", prompt=prompt, swap=swap or None, start_frame=start_frame)
        requests = build_prompted_requests(_list_sources(source, split, out, source_prompt), None, Path(prompts))
    else:
        swaps = [swap] if isinstance(swap, str) else swap or ()
        has_region = gaze or any(option is not None for option in (box, mask, track))
        requests = build_edit_requests(_list_sources(source, split, out, source_prompt), prompt, swaps, has_region)
    requests = apply_start_frame(requests, start_frame)
    if tracks and tracks.target.coordinates:
        requests = _set_start_frames(requests)
    region_source = open_region_source(_get_sources(requests), box, mask, gaze, tracks)
    return generate_videos("edit", run, requests, Path(out), options, protocol, region_source)


@check_argument_types
def n2a(
    run: PathLike,
    source: PathLike,
    out: PathLike,
    *,
    prompt: str | None = None,
    prompts: PathLike | None = None,
    source_prompt: str | None = None,
    split: str | None = "auto",
    start_frame: int | None = None,
    insert: str | Sequence[str] | None = None,
    trajectory: PathLike | Sequence[PathLike] | None = None,
    geometry: Mapping[str, Any] | None = None,
    continuation: bool = False,
    attempts: int = 1,
    detector: str | None = None,
    coco: bool = False,
    box: Box | None = None,
    mask: PathLike | None = None,
    gaze: bool = False,
    protocol: bool = False,
    **options: Unpack[Options],
) -> list[GeneratedVideo]:
    """Normal to accident (N2A): turn each source's last normal frames into an accident.

    With `insert` or `continuation`, a detector labels and verifies each video, and `boxes.csv` is written. Otherwise
    the frames are redrawn under the prompt, and nothing checks the result.

    Args:
        run: A training run, one of its weights files, a preset's name, a hub id or a diffusers directory.
        source: A video, a directory of videos or frames, or a dataset.
        out: The output directory.
        prompt: The prompt of every video. Default: one for `insert` and `trajectory`, or else each clip's prompt.
        prompts: A prompts table, a .txt file with one prompt per line, or with `protocol` a dataset of accidents.
        start_frame: The first source frame. By default the frames end before the accident, or at the clip's end.
        insert: One or more road users to draw, such as "cyclist". The sources take them in turn.
        trajectory: One or more keys of `TRAJECTORY_BEHAVIORS`, or a boxes table of key frames. Default: all names.
        geometry: Fields of `vidsyn.generation.trajectories.RoadGeometry`, as in {"horizon": 0.6, "fov": 120}.
        continuation: Whether to keep the source's last frames and generate what follows, as `--continue` does.
        attempts: The maximum number of times that a video is generated until it is verified. Default: 1.
        detector: The detector that verifies. Default: "synthetic" for the miniature, and otherwise "detr".
        coco: Whether to also write the verified frames and boxes as a COCO dataset.
        source_prompt, split, box, mask, gaze: As in `vidsyn.edit`.
        protocol: Whether to run the paper's N2A experiment on the dataset `source`.
        **options: The sampling, device and output options that `vidsyn.generation.options.Options` documents.

    Returns:
        The manifest entry of each video.
    """
    check_options(options, Options)
    road_geometry, labels = parse_geometry(geometry), None
    if insert or continuation:
        mode, labels = "--insert" if insert else "--continue", LabelOptions(detector, attempts, coco, road_geometry)
        _reject_options(mode, box=box, mask=mask, gaze=gaze or None, protocol=protocol or None)
        _reject_options(mode, editor=options.get("editor"), strength=options.get("strength"))
    elif detector or coco or attempts != 1 or road_geometry != RoadGeometry():
        raise InputError("--attempts, --detector, --coco and the camera options need --insert or --continue.")
    if trajectory and not insert:
        raise InputError("--trajectory needs --insert, which names the road user that follows it.")
    if protocol:
        _reject_options("--protocol", prompt=prompt, source_prompt=source_prompt, start_frame=start_frame)
        requests = _build_protocol("n2a", source, prompts, split, options.get("seed", 0))
    elif insert:
        _reject_options("--insert", prompts=prompts, **{"continue": continuation or None})
        sources = _list_sources(source, split, out, source_prompt)
        requests = build_insertion_requests(sources, insert, trajectory, road_geometry, prompt)
    else:
        if prompts:
            _reject_options("--prompts", start_frame=start_frame)
        _reject_options(
            "--continue", ego_speed=road_geometry.ego_speed, left_hand_traffic=road_geometry.left_hand_traffic or None
        )
        sources = _list_sources(source, split, out, source_prompt)
        requests = build_prompted_requests(sources, prompt, _get_prompts_path(prompt, prompts))
        requests = convert_to_continuations(requests) if continuation else requests
    requests = apply_start_frame(requests, start_frame)
    region_source = open_region_source(_get_sources(requests), box, mask, gaze)
    return generate_videos("n2a", run, requests, Path(out), options, protocol, region_source, labels)


@check_argument_types
def t2v(
    run: PathLike,
    out: PathLike,
    *,
    prompt: str | None = None,
    prompts: PathLike | None = None,
    image: PathLike | None = None,
    protocol: bool = False,
    **options: Unpack[Options],
) -> list[GeneratedVideo]:
    """Text to video (T2V): generate videos from prompts.

    Args:
        run: A training run, one of its weights files, a preset's name, a hub id or a diffusers directory.
        out: The output directory.
        prompt: The prompt of the video.
        prompts: A prompts table, a .txt file with one prompt per line, or with `protocol` a dataset of accidents.
        image: The first frame of every video. Its center is cropped to the model's aspect ratio.
        protocol: Whether to run the paper's T2V experiment.
        **options: The sampling, device and output options that `vidsyn.generation.options.Options` documents.

    Returns:
        The manifest entry of each video.
    """
    check_options(options, Options)
    _reject_options("t2v", editor=options.get("editor"), preview=options.get("preview") or None)
    if protocol:
        _reject_options("--protocol", prompt=prompt, image=image)
        requests = _build_protocol("t2v", None, prompts, "auto", options.get("seed", 0))
    else:
        requests = build_t2v_requests(prompt, _get_prompts_path(prompt, prompts))
    if image is not None:
        if not Path(image).is_file():
            raise InputError(f"--image {image} is not a file.")
        read_rgb_image(Path(image))  # raises for an unreadable image before the model is loaded
        requests = [replace(request, image=Path(image)) for request in requests]
    return generate_videos("t2v", run, requests, Path(out), options, protocol, None)


@check_argument_types
def protocol_table(
    task: Task,
    out: PathLike,
    *,
    source: PathLike | None = None,
    prompts: PathLike | None = None,
    split: str | None = "auto",
    seed: int = 0,
    frames: int = 16,
    fps: float = WINDOW_FPS,
) -> Path:
    """Write the requests of one of the paper's experiments as a prompts table. Only annotations are read.

    Args:
        task: "edit", "n2a" or "t2v".
        out: The CSV file to write.
        source: The dataset of source clips, for "edit" and "n2a".
        prompts: The dataset of accidents that provides the prompts, for "n2a" (default: `source`) and "t2v".
        split: A split of `source`. The default, "auto", selects all clips from the paper's dataset.
        seed: The seed of the clip order and of the first video. Default: 0.
        frames: The number of frames in the model's window. Default: 16.
        fps: The model's frame rate. Default: 30.

    Returns:
        The path `out`.
    """
    requests = _build_protocol(task, source, prompts, split, seed)
    protocols.write_prompts_table(requests, frames, fps, seed, Path(out), is_normal=task == "n2a")
    return Path(out)


def _build_protocol(
    task: Task, source: PathLike | None, prompts: PathLike | None, split: str | None, seed: int
) -> list[Request]:
    if task == "edit" and source:
        return protocols.build_aedit_protocol(
            protocols.select_protocol_clips(Path(source), split, protocols.ACCIDENT_SOURCE), seed
        )
    accidents = protocols.select_protocol_clips(Path(prompts), "auto", protocols.ACCIDENT_SOURCE) if prompts else None
    if task == "n2a" and source:
        clips = protocols.select_protocol_clips(Path(source), split, protocols.NORMAL_SOURCE)
        return protocols.build_n2a_protocol(clips, accidents or clips, seed)
    if task == "t2v" and accidents:
        return protocols.build_t2v_protocol(accidents, seed)
    raise InputError("A protocol needs a dataset: as the source of edit and n2a, and as --prompts of t2v.")


def _set_start_frames(requests: list[Request]) -> list[Request]:
    """Default `start_frame` to 0, and require one source window, whose first frame the point or box refers to."""
    updated = [replace(request, start_frame=request.start_frame or 0) for request in requests]
    if (count := len({(request.source and request.source.name, request.start_frame) for request in updated})) > 1:
        raise InputError(
            f"--track with a point or a box needs a single source window, got {count}. "
            "Pass one video, or track a noun or gaze."
        )
    return updated


def _list_sources(path: PathLike, split: str | None, out: PathLike, caption: str | None) -> list[Source]:
    return [replace(source, caption=caption) for source in find_sources(Path(path), split, Path(out))]


def _get_sources(requests: Sequence[Request]) -> list[Source]:
    return [request.source for request in requests if request.source]


def _reject_options(conflicting_option: str, **options: object) -> None:
    if provided := [name for name, value in options.items() if value is not None]:
        raise InputError(f"--{provided[0].replace('_', '-')} cannot be combined with {conflicting_option}. Omit one.")


def _get_prompts_path(prompt: str | None, prompts: PathLike | None) -> Path | None:
    if prompt and prompts:
        raise InputError("Pass either --prompt or --prompts, not both.")
    return Path(prompts) if prompts else None
