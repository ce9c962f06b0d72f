"""The schema of `manifest.jsonl`, in which `vidsyn` describes each generated video for `vidsyn-eval`."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from drivegaze.utils.errors import InputError, format_validation_error

WINDOW_FPS = 30.0
"""The default and maximum frame rate of a window, and therefore of a generated video."""
MANIFEST_FILE = "manifest.jsonl"
GENERATED_VIDEO_CRF = 12
"""The H.264 constant rate factor of generated videos, and of the real videos that they are compared with."""
LOCAL_EDIT_CRF = 1
"""The CRF of local edits and their real windows. 0 would select a lossless profile that some browsers reject."""
REAL_WINDOW_DIRECTORY = "real"
"""The directory, next to the manifest, of the real windows that a protocol's videos are compared with."""


Box = tuple[float, float, float, float]
Boxes = list[Box | None]
"""For each frame, x0, y0, x1 and y1 as fractions of the frame, or None."""
Rejection = Literal["not_found", "off_path", "in_source", "scene_changed"]
REJECTION_TEXTS: dict[Rejection, str] = {
    "not_found": "the detector does not find the road user up to the collision",
    "off_path": "the road user does not follow the path",
    "in_source": "the source already has such a road user there",
    "scene_changed": "the scene beside the road user has changed",
}


class SamplerRecord(BaseModel):
    """The diffusion sampling settings of a video."""

    name: str
    steps: int
    guidance: float
    strength: float
    guided_share: float = 1.0
    negative_prompt: str = ""
    flow_shift: float | None = None


class LoraRecord(BaseModel):
    """A LoRA file that was merged into the denoiser."""

    sha256: str
    scale: float


class RegionRecord(BaseModel):
    """The region in which a local edit was allowed to change the source."""

    origin: Literal["prompts", "tokens", "box", "mask", "gaze", "track", "trajectory"]
    masks: str
    """A directory, relative to the manifest, with one grayscale PNG per frame that is 0 where the source is kept."""
    given: str | None = None
    """A digest of the boxes, mask, gaze, tracking target or trajectory that the region was derived from."""


class GeneratedVideo(BaseModel):
    """One entry of the manifest. `data_specs/manifest.md` defines the fields."""

    video: str
    task: Literal["edit", "n2a", "t2v"]
    prompt: str
    entity: str | None = None
    source: str | None = None
    source_digest: str | None = None
    source_prompt: str | None = None
    clip_id: str | None = None
    source_frames: list[int] | None = None
    seen_in_training: bool = False
    seed: int
    sampler: SamplerRecord
    checkpoint: str
    lora: LoraRecord | None = None
    settings: str | None = None
    editor: Literal["noise", "invert", "local"] | None = None
    region: RegionRecord | None = None
    group: str | None = None
    protocol: str | None = None
    lossless: str | None = None
    seconds: float | None = None
    image: str | None = None
    context_frames: list[int] | None = None
    normal: str | None = None
    trajectory: str | None = None
    detector: str | None = None
    attempt: int = 1
    collision_frame: int | None = None
    verified: bool | None = None
    rejection: Rejection | None = None
    requested_boxes: Boxes | None = None
    boxes: Boxes | None = None
    interpolated_frames: list[int] | None = None

    @property
    def real_frames(self) -> list[int]:
        """The indices of the source frames that the video edits or continues."""
        return self.source_frames or self.context_frames or []


def read_manifest(directory: Path) -> list[GeneratedVideo]:
    """Return the validated entries of the manifest in `directory`, in file order.

    An interrupted command leaves a line for each attempt at a video, of which the last one takes precedence.
    """
    path, entries = directory / MANIFEST_FILE, []
    for line_number, line in enumerate(path.read_bytes().splitlines(), 1):
        try:
            entries += [GeneratedVideo.model_validate_json(line)] if line.strip() else []
        except ValidationError as error:
            raise InputError(f"{path}, line {line_number}: {format_validation_error(error)}.") from None
    return list({entry.video: entry for entry in entries}.values())
