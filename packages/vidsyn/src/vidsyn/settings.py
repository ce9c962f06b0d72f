"""The settings of a model and its training: a TOML preset with overrides. `presets/paper.toml` has the defaults."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from drivegaze.utils.errors import InputError, list_validation_errors
from drivegaze.utils.files import PathLike, check_file_size

PRESET_DIRECTORY = Path(__file__).parent / "presets"
SAMPLING_PRESETS: dict[str, dict[str, Any]] = {
    "paper": {"solver": "ddim", "steps": 50, "guided_share": 1.0, "fast_decoder": False},
    "fast": {"solver": "dpm++", "steps": 12, "guided_share": 0.6, "fast_decoder": True},
}
"""Values of the `sampling` section. The guidance scale belongs to the model, so no preset changes it."""
_PATH_PREFIXES = {
    "model.pretrained": "",
    "model.vae": "",
    "clip.pretrained": "",
    "clip.model": "local-dir:",
    "train.boxes": "",
}
"""The settings that may contain a local path, each with the prefix that precedes the path."""
ImageSide = Annotated[int, Field(ge=16, le=4096, multiple_of=8)]
CompileMode = bool | Literal["auto", "kernels"]
BoolOrAuto = bool | Literal["auto"]
UnitInterval = Annotated[float, Field(ge=0, le=1)]


class SettingsSection(BaseModel):
    """A table of a preset. A field's default applies only to runs that were stored before the field existed."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelSettings(SettingsSection):
    """The denoiser's architecture and pretrained weights."""

    backbone: Literal["unet3d", "masked-unet3d", "unet-motion", "tune-a-video", "latte", "cogvideox", "wan", "wan-vace"]
    pretrained: str
    vae: str
    lora_rank: PositiveInt
    denoiser: dict[str, Any] = {}
    """The constructor arguments of the diffusers model, which apply only if `pretrained` is empty."""
    scheduler: dict[str, Any] = {}
    """The constructor arguments of the noise scheduler, which apply only if `pretrained` is empty."""

    @property
    def is_mask_conditioned(self) -> bool:
        """Whether the denoiser takes a source video and a mask of the pixels to generate."""
        return self.backbone in ("masked-unet3d", "wan-vace")


class ClipSettings(SettingsSection):
    """The open_clip model that encodes frames and gaze maps, and also prompts if there is no text encoder."""

    model: str
    pretrained: str


class VideoSettings(SettingsSection):
    """The length, the size in pixels and the maximum frame rate of the model's windows."""

    frames: Annotated[int, Field(ge=2, le=1024)]
    height: ImageSide
    width: ImageSide
    fps: Annotated[float, Field(ge=1, le=30)] = 30.0

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width


class TrainSettings(SettingsSection):
    """The training data, optimizer, schedule and checkpoints."""

    split: str
    steps: Annotated[int, Field(ge=1, le=10_000_000)]
    batch_size: Annotated[int, Field(ge=1, le=65536)]
    learning_rate: PositiveFloat
    max_gradient_norm: PositiveFloat
    prompt_dropout: UnitInterval
    rpfd_weight: float
    ara_weight: NonNegativeFloat
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    checkpoint_every: PositiveInt
    loader_workers: NonNegativeInt
    stages: Annotated[list[Literal[0, 1, 2]], Field(min_length=1)] = [0, 1, 2]
    rpfd: bool = True
    decay_share: UnitInterval = 0
    accumulation: PositiveInt = 1
    activation_checkpointing: bool | UnitInterval | Literal["auto"] = "auto"
    compile: CompileMode = False
    cuda_graph: bool = False
    cache_clip_tokens: bool = True
    watch_every: NonNegativeInt = 1000
    watch_clips: Annotated[int, Field(ge=1, le=10_000)] = 64
    boxes: str = ""
    entity_mask_probability: UnitInterval = 0.75


class CausalSettings(SettingsSection):
    """Causal token selection (CTS) and causal token grounding (CTG), which stage 2 trains."""

    gate_temperature: PositiveFloat
    causal_share: Annotated[float, Field(gt=0, lt=1)]
    width: Annotated[int, Field(ge=8, multiple_of=8)]
    enabled: bool = True
    gaze: Literal["recorded", "none", "shuffled"] = "recorded"
    cts: Literal["all", "no-down", "no-up", "last"] = "all"
    gate: bool = True
    grid: Annotated[list[Annotated[int, Field(ge=2, le=256)]], Field(min_length=2, max_length=2)] = [16, 16]
    learning_rate: NonNegativeFloat = 0
    gaze_prior: NonNegativeFloat = 0
    gaze_emphasis: UnitInterval = 0
    gaze_spread: Annotated[list[Annotated[float, Field(gt=0, le=1)]], Field(min_length=2, max_length=2)] = [0.14, 0.07]
    entity_mask_probability: Annotated[float, Field(ge=0, lt=1)] = 0.5


class SamplingSettings(SettingsSection):
    """The solver, the guidance and the editor that generation uses."""

    steps: Annotated[int, Field(ge=1, lt=1000)]
    guidance: NonNegativeFloat
    strength: Annotated[float, Field(gt=0, le=1)]
    solver: Literal["ddim", "dpm++"] = "ddim"
    guided_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    fast_decoder: bool = False
    editor: Literal["noise", "invert", "local"] = "noise"
    region: Literal["prompts", "tokens"] = "prompts"
    region_editor: Literal["noise", "invert"] = "noise"
    region_draws: Annotated[int, Field(ge=1, le=1000)] = 8
    region_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5
    region_margin: Annotated[float, Field(ge=0, le=0.5)] = 0.06
    region_gaze_margin: Annotated[float, Field(ge=0, le=0.5)] = 0.25
    region_feather: Annotated[float, Field(ge=0, le=0.5)] = 0.015
    region_token_threshold: Annotated[float, Field(gt=0, lt=1)] = 0.3
    crop_context: Annotated[float, Field(ge=1, le=1000)] = 2.0
    context_frames: Annotated[int, Field(ge=0)] = 0
    negative_prompt: str = ""
    guide_from_source: bool = False
    flow_shift: Annotated[float, Field(ge=0, le=100)] = 0
    offload: BoolOrAuto = "auto"
    compile: CompileMode = "auto"
    cuda_graph: bool = False
    step_cache: UnitInterval = 0


class Settings(SettingsSection):
    """All tables of a preset."""

    model: ModelSettings
    clip: ClipSettings
    video: VideoSettings
    train: TrainSettings
    causal: CausalSettings
    sampling: SamplingSettings

    @property
    def context_frame_count(self) -> int:
        """The frames that a window takes from the previous one. The default fills whole latents of a causal VAE."""
        return self.sampling.context_frames or 1 + 4 * ((self.video.frames - 1) // 12)

    def uses_rpfd(self, stage: int) -> bool:
        """Return whether `stage` trains with reciprocal prompted frame diffusion (RPFD)."""
        return stage == 1 and self.train.rpfd

    def uses_grounding(self, stage: int) -> bool:
        """Return whether `stage` trains causal token selection and grounding."""
        return stage == 2 and self.causal.enabled

    def uses_gate(self, stage: int) -> bool:
        """Return whether `stage` uses gated fusion, the only component that needs CLIP's vision encoder."""
        return self.uses_grounding(stage) and self.causal.gate

    def apply_overrides(self, overrides: Mapping[str, Any], origin: str = "The settings") -> Settings:
        """Return a copy with values replaced by dotted name, as in {"train.steps": 100}. Errors name `origin`."""
        values = self.model_dump()
        for name, value in overrides.items():
            for part in reversed(name.split(".")):
                value = {part: value}
            values = _merge_nested(values, value)
        return _validate_settings(values, origin)

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every value by its dotted name."""
        return dict(_flatten_nested(self.model_dump(), ""))

    def resolve_paths(self) -> Settings:
        """Return a copy with absolute local paths, so that a run works from any working directory."""
        return self.map_paths(lambda text: str(path.resolve()) if (path := Path(text).expanduser()).exists() else text)

    def map_paths(self, convert: Callable[[str], str]) -> Settings:
        """Return a copy in which `convert` is applied to every non-empty setting that may contain a local path."""
        values = self.to_flat_dict()
        return self.apply_overrides(
            {
                name: prefix + convert(values[name].removeprefix(prefix))
                for name, prefix in _PATH_PREFIXES.items()
                if values[name] and values[name].startswith(prefix)
            }
        )


def list_presets() -> list[str]:
    """Return the names of the built-in presets."""
    return sorted(path.stem for path in PRESET_DIRECTORY.glob("*.toml"))


def load_preset(preset: PathLike) -> Settings:
    """Load a built-in preset by name, or a TOML file. A file extends the preset `base`, by default "paper"."""
    names = list_presets()
    path = PRESET_DIRECTORY / f"{preset}.toml" if preset in names else Path(preset)
    if not path.is_file():
        raise InputError(f"--preset: there is no preset '{preset}'. Expected {', '.join(names)} or a TOML file.")
    check_file_size(path, 1, "a preset")
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"{path} is not a valid UTF-8 TOML file: {error}") from None
    base = values.pop("base", "paper")
    if base not in names:
        raise InputError(f"{path}: `base` must be one of {', '.join(names)}, got '{base}'.")
    return _validate_settings(
        values if preset == "paper" else _merge_nested(load_preset(base).model_dump(), values), path
    )


def parse_assignment(text: str) -> tuple[str, Any]:
    """Parse `KEY=VALUE`. A value that is not valid TOML is returned as a string."""
    name, separator, value = (part.strip() for part in text.partition("="))
    if not separator:
        raise InputError(f"--set must have the form KEY=VALUE, as in train.learning_rate=1e-4, got '{text}'.")
    try:
        return name, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return name, value


def _validate_settings(values: dict[str, Any], origin: object) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problems = "; ".join(list_validation_errors(error))
        raise InputError(f"{origin}: {problems}. {PRESET_DIRECTORY / 'paper.toml'} lists the settings.") from None


def _merge_nested(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `base` updated with `changes`, merging nested dictionaries recursively."""
    nested_names = {
        name for name, value in changes.items() if isinstance(value, dict) and isinstance(base.get(name), dict)
    }
    return base | changes | {name: _merge_nested(base[name], changes[name]) for name in nested_names}


def _flatten_nested(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _flatten_nested(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]
