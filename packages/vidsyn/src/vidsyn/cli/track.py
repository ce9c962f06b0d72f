"""`vidsyn track`."""

from pathlib import Path
from typing import Annotated

import typer

lazy from vidsyn.tracking import track as track_video


def track(
    video: Annotated[
        Path,
        typer.Argument(
            metavar="VIDEO",
            help="Read this video or directory of frames, or with --clip this dataset or directory of videos.",
        ),
    ],
    target: Annotated[
        str,
        typer.Option(
            metavar="X,Y|X0,Y0,X1,Y1|NOUN|gaze",
            help="Track this road user. A point or a box is in fractions of the start frame, from the top left.",
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="Write the boxes here, as `edit --box` reads them.")],
    clip: Annotated[str | None, typer.Option(metavar="ID", help="Choose this clip, if VIDEO has several.")] = None,
    start_frame: Annotated[int, typer.Option(metavar="N", help="Start at this frame, counted from 0.")] = 0,
    frames: Annotated[
        int | None, typer.Option(metavar="N", help="Track this many frames.", show_default="to the last frame")
    ] = None,
    preview: Annotated[
        Path | None, typer.Option(metavar="FILE.mp4", help="Also write a video with the boxes drawn on the frames.")
    ] = None,
    tracker: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            rich_help_panel="Models",
            help="Use this SAM 2 checkpoint, a Hugging Face id or a directory.",
            show_default="facebook/sam2.1-hiera-tiny",
        ),
    ] = None,
    detector: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            rich_help_panel="Models",
            help="Find road users with detr, grounding-dino, synthetic (for synthetic scenes only), a Hugging Face id "
            "or a directory.",
            show_default="detr",
        ),
    ] = None,
    clip_model: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            rich_help_panel="Models",
            help="Classify objects that the detector misses with this CLIP model.",
            show_default="OpenAI's ViT-B/32",
        ),
    ] = None,
    stride: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Segment at least every Nth frame, and interpolate the others.",
            show_default="4 on a CPU, else 1",
        ),
    ] = None,
    device: Annotated[
        str, typer.Option(rich_help_panel="Models", help="Run the models on auto, cpu, cuda, cuda:N or mps.")
    ] = "auto",
) -> None:
    """Track a road user with SAM 2.1, and write its bounding boxes.

    Example:

    ```
    vidsyn track dashcam.mp4 --target pedestrian --out boxes.csv
    ```
    """
    result = track_video(
        video,
        target,
        out=out,
        clip=clip,
        start_frame=start_frame,
        frames=frames,
        preview=preview,
        tracker=tracker,
        detector=detector,
        clip_model=clip_model,
        stride=stride,
        device=device,
    )
    first_index, last_index = result.frames[0] + result.is_tracked.nonzero()[0][[0, -1]]
    is_complete = (first_index, last_index) == (result.frames[0], result.frames[-1])
    suffix = "" if is_complete else " In the other frames, the road user is outside the image."
    print(f"Wrote the boxes of frames {first_index} to {last_index} to {out}.{suffix}")
