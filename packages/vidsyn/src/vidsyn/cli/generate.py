"""The commands `edit`, `n2a` and `t2v`."""

import functools
from collections.abc import Callable, Sized
from pathlib import Path
from typing import Annotated

import typer

import vidsyn
from drivegaze.utils.errors import InputError, format_count
from vidsyn.cli.generation_options import (
    INPUT_PANEL,
    REGION_PANEL,
    AccidentOptions,
    Model,
    Source,
    SourceOptions,
    TaskOptions,
    create_option,
    expand_options,
)
from vidsyn.cli.options import finish_command, parse_overrides
lazy from vidsyn.generation.plan import PATH_PREVIEWS, Task
lazy from vidsyn.model_source import open_model


@expand_options
def edit(
    model: Model,
    source: Source,
    options: SourceOptions,
    swap: Annotated[
        list[str] | None,
        create_option(INPUT_PANEL, "OLD:NEW", "Replace an entity in the prompt. This option can be repeated."),
    ] = None,
    start_frame: Annotated[
        int | None,
        create_option(
            INPUT_PANEL,
            "N",
            "Start the window at this frame. By default it ends at the collision or at the clip's end; with a "
            "point or a box for --track, it starts at frame 0.",
        ),
    ] = None,
    track: Annotated[
        str | None,
        create_option(
            REGION_PANEL,
            "TARGET",
            "Edit only around a tracked road user: a point X,Y or a box X0,Y0,X1,Y1 in fractions of the window's "
            "first frame, a noun, or gaze.",
        ),
    ] = None,
    tracker: Annotated[
        str | None, create_option(REGION_PANEL, "MODEL", "Track with this SAM 2 model, as in `vidsyn track`.")
    ] = None,
    detector: Annotated[
        str | None, create_option(REGION_PANEL, "MODEL", "Locate the target with this detector, as in `vidsyn track`.")
    ] = None,
) -> None:
    """Edit accident clips: change the road user that is hit, or what happens.

    A local edit without a specified region changes the area that causal token selection (CTS) finds. If the model
    has no CTS, it changes the area in which the predictions for the two prompts differ.

    Example:

    ```
    vidsyn edit wan-vace dashcam.mp4 --track car --swap car:truck --out edits
    ```
    """
    if options.list_only and swap:
        raise InputError("--list writes a complete protocol, so it cannot be combined with --swap.")
    generate = functools.partial(
        vidsyn.edit, model, source, swap=swap, start_frame=start_frame, track=track, tracker=tracker, detector=detector
    )
    _run_task("edit", model, source, options, generate)


@expand_options
def n2a(
    model: Model,
    options: AccidentOptions,
    source: Annotated[
        Path | None,
        typer.Argument(metavar="SOURCE", help="Read this video, directory of videos or frames, or dataset."),
    ] = None,
) -> None:
    """Normal to accident (N2A): turn the last frames of normal driving into an accident.

    With --insert or --continue, a detector labels and verifies each video. Otherwise the frames are redrawn under the
    prompt, and are not checked. To only draw the paths of --insert, pass --preview and omit MODEL.

    Example:

    ```
    vidsyn n2a wan-vace clips --insert cyclist --trajectory cross-from-left --attempts 3 --out accidents
    ```
    """
    if source is not None:
        _run_task("n2a", model, source, options, functools.partial(vidsyn.n2a, model, source))
    elif options.preview and options.insert:
        modes = options.continuation, options.protocol, options.list_only, options.dry_run
        if any((*modes, options.prompts, options.box, options.mask, options.gaze)):
            raise InputError(
                "Without MODEL, only the paths of --insert are drawn. Omit --continue, --protocol, --list, --dry-run, "
                "--prompts, --box, --mask and --gaze."
            )
        overrides = parse_overrides(options.assignments)
        paths = vidsyn.preview_trajectories(model, options.out, overrides=overrides, **options.get_path_arguments())
        finish_command(f"Drew {format_count(len(paths), 'path')} in {options.out / PATH_PREVIEWS}")
    else:
        raise InputError("Pass MODEL and SOURCE. Only --insert with --preview needs no MODEL.")


@expand_options
def t2v(
    model: Model,
    options: TaskOptions,
    image: Annotated[
        Path | None,
        create_option(INPUT_PANEL, "FILE", "Start from this image, cropped to the model's aspect ratio."),
    ] = None,
) -> None:
    """Text to video (T2V): generate accident clips from prompts.

    Example:

    ```
    vidsyn t2v wan --prompt "the ego-car hits a cyclist" --out videos
    ```
    """
    _run_task("t2v", model, None, options, functools.partial(vidsyn.t2v, model, image=image))


def _run_task(
    task: Task, model: str, source: Path | None, options: TaskOptions, generate: Callable[..., Sized]
) -> None:
    """Write the protocol's table, print the memory estimate, or call `generate`, as `options` request."""
    if options.list_only:
        if not options.protocol or options.prompt or options.limit:
            raise InputError("--list writes a complete protocol. Pass --protocol, and neither --prompt nor --limit.")
        video = open_model(model).settings.apply_overrides(parse_overrides(options.assignments)).video
        split = options.split if isinstance(options, SourceOptions) else "auto"
        vidsyn.protocol_table(
            task,
            options.out,
            source=source,
            prompts=options.prompts,
            split=split,
            seed=options.seed,
            frames=video.frames,
            fps=video.fps,
        )
        finish_command(f"Wrote the protocol's prompts table to {options.out}")
    elif options.dry_run:
        finish_command(vidsyn.estimate_generation(model, **options.get_load_options()))
    else:
        video_count = len(generate(**options.get_task_arguments()))
        finish_command(f"{options.out} contains {format_count(video_count, 'synthetic video')} and manifest.jsonl")
