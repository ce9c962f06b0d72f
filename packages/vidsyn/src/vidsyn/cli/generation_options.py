"""The options of `edit`, `n2a` and `t2v`, as the fields of dataclasses that several commands can share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from vidsyn.cli.options import SetOption, parse_overrides
lazy from vidsyn.generation.options import LoadOptions, Options
lazy from vidsyn.generation.trajectories import RoadGeometry

INPUT_PANEL, REGION_PANEL, OUTPUT_PANEL, SAMPLING_PANEL, DEVICE_PANEL = (
    "Prompts and sources",
    "Local edits",
    "Output",
    "Sampling",
    "Device",
)
_INSERT_PANEL, _LABEL_PANEL = "Inserting and continuing", "Labels"
_MODEL_DEFAULT = "the model's setting"


def create_option(panel: str, metavar: str | None, help_text: str, default: str | bool = True) -> Any:
    return typer.Option(metavar=metavar, help=help_text, rich_help_panel=panel, show_default=default)


def create_flag(panel: str, name: str, help_text: str) -> Any:
    return typer.Option(name, help=help_text, rich_help_panel=panel)


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="Use this model: a pretrained preset (wan-vace for real footage, miniature for synthetic scenes), a "
        "training run or one of its weights files, a Hugging Face id, or a diffusers directory.",
    ),
]
Source = Annotated[
    Path, typer.Argument(metavar="SOURCE", help="Read this video, directory of videos or frames, or dataset.")
]


@dataclass(frozen=True)
class TaskOptions:
    """The options of all three commands."""

    out: Annotated[Path, create_option(OUTPUT_PANEL, "DIR", "Write the videos and manifest.jsonl to this directory.")]
    prompt: Annotated[str | None, create_option(INPUT_PANEL, "TEXT", "Describe what the video should show.")] = None
    prompts: Annotated[
        Path | None,
        create_option(
            INPUT_PANEL, "FILE", "Read the prompts from a table or a .txt file, or with --protocol from a dataset."
        ),
    ] = None
    protocol: Annotated[
        bool, create_flag(INPUT_PANEL, "--protocol", "Run the paper's experiment, and also write its real windows.")
    ] = False
    list_only: Annotated[
        bool, create_flag(OUTPUT_PANEL, "--list", "Only write the protocol's prompts table to --out, a CSV file.")
    ] = False
    limit: Annotated[int | None, create_option(OUTPUT_PANEL, "N", "Generate at most this many videos.")] = None
    seconds: Annotated[
        float | None,
        create_option(OUTPUT_PANEL, "S", "Make each video this long, up to 300, by chaining windows.", "one window"),
    ] = None
    samples: Annotated[int, create_option(OUTPUT_PANEL, "N", "Generate this many videos per prompt and source.")] = 1
    lossless: Annotated[bool, create_flag(OUTPUT_PANEL, "--lossless", "Also write each video as PNG files.")] = False
    seed: Annotated[int, create_option(SAMPLING_PANEL, "N", "The video of index n uses this seed plus n.")] = 0
    preset: Annotated[
        str | None,
        create_option(
            SAMPLING_PANEL, "paper|fast", "Sample with 50 DDIM steps (paper) or 12 DPM-Solver++ steps (fast)."
        ),
    ] = None
    steps: Annotated[
        int | None, create_option(SAMPLING_PANEL, "N", "Divide the full noise schedule into N steps.", _MODEL_DEFAULT)
    ] = None
    guidance: Annotated[
        float | None,
        create_option(SAMPLING_PANEL, "X", "Set the classifier-free guidance scale; 1 disables it.", _MODEL_DEFAULT),
    ] = None
    negative_prompt: Annotated[
        str | None, create_option(SAMPLING_PANEL, "TEXT", "Guide the video away from this text.", _MODEL_DEFAULT)
    ] = None
    flow_shift: Annotated[
        float | None,
        create_option(SAMPLING_PANEL, "X", "Shift Wan's steps toward high noise by this factor.", _MODEL_DEFAULT),
    ] = None
    lora: Annotated[
        Path | None, create_option(SAMPLING_PANEL, "FILE", "Merge this .safetensors LoRA into the denoiser.")
    ] = None
    lora_scale: Annotated[float | None, create_option(SAMPLING_PANEL, "X", "Scale the LoRA by this factor.", "1")] = (
        None
    )
    batch_size: Annotated[
        int | None, create_option(DEVICE_PANEL, "N", "Generate this many videos at once.", "up to 4 on CUDA, else 1")
    ] = None
    device: Annotated[str, create_option(DEVICE_PANEL, "NAME", "Run on auto, cpu, cuda, cuda:N or mps.")] = "auto"
    offload: Annotated[
        bool | None,
        create_option(DEVICE_PANEL, None, "Keep one model at a time on the device.", "if memory requires it"),
    ] = None
    dry_run: Annotated[
        bool, create_flag(DEVICE_PANEL, "--dry-run", "Only estimate the GPU memory. No weights are downloaded.")
    ] = False
    assignments: SetOption = None

    def get_load_options(self) -> LoadOptions:
        """Return the keyword arguments of `vidsyn.estimate_generation`."""
        options = LoadOptions(preset=self.preset, steps=self.steps, guidance=self.guidance, flow_shift=self.flow_shift)
        options |= LoadOptions(negative_prompt=self.negative_prompt, overrides=parse_overrides(self.assignments))
        return options | LoadOptions(
            lora=self.lora, lora_scale=self.lora_scale, device=self.device, offload=self.offload
        )

    def get_task_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of the task's Python function."""
        options = Options(limit=self.limit, samples=self.samples, seed=self.seed, batch_size=self.batch_size)
        arguments = {"prompt": self.prompt, "prompts": self.prompts, "protocol": self.protocol}
        return {
            "out": self.out,
            "lossless": self.lossless,
            "seconds": self.seconds,
            **arguments,
            **options,
            **self.get_load_options(),
        }


@dataclass(frozen=True)
class SourceOptions(TaskOptions):
    """The options of the commands that edit a source."""

    source_prompt: Annotated[
        str | None, create_option(INPUT_PANEL, "TEXT", "Describe what the source shows.", "the clip's prompt")
    ] = None
    split: Annotated[
        str,
        create_option(
            INPUT_PANEL, "NAME", "Use this split of a dataset, or all. auto is test, or the protocol's clips."
        ),
    ] = "auto"
    box: Annotated[
        str | None,
        create_option(
            REGION_PANEL,
            "BOX|FILE",
            "Edit only inside X0,Y0,X1,Y1, in fractions of the frame, or around a table's boxes.",
        ),
    ] = None
    mask: Annotated[
        Path | None, create_option(REGION_PANEL, "PATH", "Edit only where this image, video or directory is not black.")
    ] = None
    gaze: Annotated[bool, create_flag(REGION_PANEL, "--gaze", "Edit only where the dataset's subjects looked.")] = False
    editor: Annotated[
        str | None,
        create_option(
            SAMPLING_PANEL,
            "NAME",
            "Start from the noised source (noise) or its DDIM inversion (invert), or edit only a region (local).",
            _MODEL_DEFAULT,
        ),
    ] = None
    strength: Annotated[
        float | None,
        create_option(SAMPLING_PANEL, "X", "Noise the source to this fraction of the schedule.", _MODEL_DEFAULT),
    ] = None
    preview: Annotated[bool, create_flag(OUTPUT_PANEL, "--preview", "Also write each source beside its result.")] = (
        False
    )

    def get_load_options(self) -> LoadOptions:
        return super().get_load_options() | LoadOptions(editor=self.editor, strength=self.strength)

    def get_task_arguments(self) -> dict[str, Any]:
        region = {"box": self.box, "mask": self.mask, "gaze": self.gaze}
        arguments = {"source_prompt": self.source_prompt, "split": self.split, "preview": self.preview}
        return super().get_task_arguments() | region | arguments


@dataclass(frozen=True)
class AccidentOptions(SourceOptions):
    """The options of `n2a`."""

    start_frame: Annotated[
        int | None,
        create_option(INPUT_PANEL, "N", "Start at this source frame.", "end before the accident, or at the clip's end"),
    ] = None
    insert: Annotated[
        list[str] | None,
        create_option(
            _INSERT_PANEL,
            "CATEGORY",
            "Draw a pedestrian, cyclist, motorbike, car, truck or bus that the ego-car hits. If this option is "
            "repeated, the sources take the values in turn.",
        ),
    ] = None
    trajectory: Annotated[
        list[str] | None,
        create_option(
            _INSERT_PANEL,
            "NAME|FILE",
            "Move it along cross-from-left, cross-from-right, cut-in-left, cut-in-right, oncoming, stop-ahead or "
            "pull-out, or through a table's key-frame boxes. Names can be repeated.",
            "all names in turn",
        ),
    ] = None
    continuation: Annotated[
        bool, create_flag(_INSERT_PANEL, "--continue", "Keep the source's last frames, and generate what follows.")
    ] = False
    horizon: Annotated[
        float | None,
        create_option(_INSERT_PANEL, "Y", "The horizon is at this fraction of the height.", "estimated, or 0.6"),
    ] = None
    heading: Annotated[
        float | None,
        create_option(_INSERT_PANEL, "X", "The road vanishes at this fraction of the width.", "estimated, or 0.5"),
    ] = None
    camera_height: Annotated[
        float | None, create_option(_INSERT_PANEL, "M", "The camera is this many meters above the road.", "1.5")
    ] = None
    fov: Annotated[
        float | None, create_option(_INSERT_PANEL, "DEG", "The horizontal field of view has this many degrees.", "80")
    ] = None
    ego_speed: Annotated[
        float | None,
        create_option(_INSERT_PANEL, "M/S", "The ego-car drives this many meters per second.", "sampled, 3.5 to 6.5"),
    ] = None
    left_hand_traffic: Annotated[
        bool, create_flag(_INSERT_PANEL, "--left-hand-traffic", "Mirror the trajectories oncoming and pull-out.")
    ] = False
    attempts: Annotated[
        int, create_option(_LABEL_PANEL, "N", "Generate a video up to N times, with new seeds, until it is verified.")
    ] = 1
    detector: Annotated[
        str | None,
        create_option(
            _LABEL_PANEL, "MODEL", "Verify with this detector, as in `vidsyn-eval`.", "detr; for miniature, synthetic"
        ),
    ] = None
    coco: Annotated[
        bool, create_flag(_LABEL_PANEL, "--coco", "Also write the verified frames and boxes as a COCO dataset.")
    ] = False

    def get_path_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments that `vidsyn.n2a` and `vidsyn.preview_trajectories` share."""
        geometry = {name: getattr(self, name) for name in RoadGeometry.model_fields}
        arguments = {"insert": self.insert, "trajectory": self.trajectory, "start_frame": self.start_frame}
        selection = {"split": self.split, "samples": self.samples, "limit": self.limit}
        return {"geometry": geometry, "seconds": self.seconds, "seed": self.seed, **arguments, **selection}

    def get_task_arguments(self) -> dict[str, Any]:
        labels = {"attempts": self.attempts, "detector": self.detector, "coco": self.coco}
        return super().get_task_arguments() | self.get_path_arguments() | labels | {"continuation": self.continuation}


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Present the fields of the dataclass parameter `options` of `command` to Typer as separate options."""
    parameters = dict(inspect.signature(command).parameters)
    options_class = parameters.pop("options").annotation
    fields = inspect.signature(options_class).parameters

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        options = options_class(**{name: arguments.pop(name) for name in fields})
        command(options=options, **arguments)

    expanded = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in (parameters | dict(fields)).values()]
    run_command.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    return run_command
