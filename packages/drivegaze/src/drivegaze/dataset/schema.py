"""The file names, table schemas and metadata of dataset format 1."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import pyarrow as pa

from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.gaze.maps import GaussianKernel
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import escape_path

FORMAT_VERSION = 1
METADATA_FILE, PACK_FILE = "dataset.json", "pack.json"
CLIPS_FILE, FRAMES_FILE, RECORDINGS_FILE = "clips.parquet", "frames.parquet", "recordings.parquet"
BOXES_FILE = "boxes.parquet"
WORK_DIRECTORY = ".drivegaze-build-maps"
POOLED_SUBJECT = "pooled"
"""The subject of imported samples whose source does not identify subjects."""
MAX_FRAMES = 1_000_000
"""The maximum length of a clip, since map file names have six digits. This is nine hours at 30 fps."""

ANNOTATIONS = pa.schema(
    {
        "source": pa.string(),
        "split": pa.string(),
        "accident_type": pa.string(),
        "abnormal_frame": pa.int32(),
        "collision_frame": pa.int32(),
        "end_frame": pa.int32(),
        "entity": pa.string(),
        "cause": pa.string(),
        "collision": pa.string(),
        "prevention": pa.string(),
        "question": pa.string(),
        "options": pa.list_(pa.string()),
        "answer": pa.int32(),
        "weather": pa.string(),
        "light": pa.string(),
        "scene": pa.string(),
    }
)
PRECOMPUTED_MAPS = pa.schema(
    {
        "stored_root": pa.string(),
        "stored_maps": pa.string(),
        "stored_fixations": pa.string(),
        "stored_fps": pa.float64(),
        "stored_crop": pa.list_(pa.int32()),
        "stored_missing": pa.list_(pa.int32()),
    }
)
FOOTAGE = pa.schema({"video_digest": pa.string(), "video_thumbnails": pa.string(), "video_start_us": pa.int64()})
CLIPS = pa.schema(
    {
        "clip_id": pa.string(),
        "video_root": pa.string(),
        "video": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "fps": pa.float64(),
        "fps_assumed": pa.bool_(),
        "num_frames": pa.int32(),
        "frame_edges_us": pa.list_(pa.int64()),
        "has_points": pa.bool_(),
        "gaze_shard": pa.string(),
        "gaze_row_group": pa.int32(),
        "gaze_digest": pa.string(),
        "event_digest": pa.string(),
        "left_out_row_group": pa.int32(),
        "maps": pa.string(),
        **{column.name: column.type for column in (*PRECOMPUTED_MAPS, *FOOTAGE, *ANNOTATIONS)},
    }
)
FRAMES = pa.schema(
    {
        "clip_id": pa.string(),
        "frame": pa.int32(),
        "num_samples": pa.int32(),
        "num_subjects": pa.int32(),
        "map": pa.string(),
    }
)
GAZE = pa.schema(
    pa.field(name, data_type, nullable=False)
    for name, data_type in {
        "clip_id": pa.string(),
        "frame": pa.int32(),
        "subject": pa.string(),
        "presentation": pa.int32(),
        "time_us": pa.int64(),
        "x": pa.float32(),
        "y": pa.float32(),
        "event": pa.string(),
    }.items()
)
RECORDINGS = pa.schema(
    {
        "clip_id": pa.string(),
        "subject": pa.string(),
        "recording": pa.string(),
        "presentation": pa.int32(),
        "stimulus": pa.string(),
        "onset_us": pa.int64(),
        "duration_us": pa.int64(),
        "rate_hz": pa.float64(),
        "num_samples": pa.int32(),
        "num_valid": pa.int32(),
        "num_off_picture": pa.int32(),
        "num_past_end": pa.int32(),
        "num_used": pa.int32(),
        "data_loss": pa.float64(),
        "precision_px": pa.float64(),
        "accuracy_deg": pa.float64(),
        "latency_us": pa.int64(),
        "finished": pa.bool_(),
        "fingerprint": pa.string(),
        "left_out": pa.string(),
    }
)
CLIP_BOXES = pa.schema(
    {
        "frame": pa.int32(),
        "object": pa.string(),
        "kind": pa.string(),
        "causal": pa.bool_(),
        **dict.fromkeys(("x0", "y0", "x1", "y1"), pa.float32()),
    }
)
BOXES = CLIP_BOXES.insert(0, pa.field("clip_id", pa.string()))
TABLES = {CLIPS_FILE: CLIPS, FRAMES_FILE: FRAMES, RECORDINGS_FILE: RECORDINGS}
OPTIONAL_COLUMNS = frozenset(
    {"event_digest", "left_out_row_group", "accuracy_deg", "latency_us", "finished", "fingerprint", "left_out"}
).union(PRECOMPUTED_MAPS.names, FOOTAGE.names)
"""Columns that earlier releases did not write. They are read as null."""
_OPTIONAL_PARAMETERS = ("geometry", "sigma_deg", "max_precision_deg")
"""Keys of `parameters` that are omitted if null, so that earlier releases open a dataset that does not use them."""


@dataclass(frozen=True)
class BuildParameters:
    """The `parameters` object of `dataset.json`. A later build into the same dataset inherits these values."""

    fps: float = 30.0
    sigma_px: float | None = None
    radius_px: int | None = None
    playlists: bool = False
    subject_names: bool = False
    geometry: str | None = None
    sigma_deg: float | None = None
    max_precision_deg: float | None = None

    @property
    def kernel(self) -> GaussianKernel:
        """The Gaussian kernel of the dataset's maps."""
        return GaussianKernel(self.sigma_px, self.radius_px)


@dataclass(frozen=True)
class DatasetMetadata:
    """The contents of `dataset.json`. The field names are its keys."""

    parameters: BuildParameters = BuildParameters()
    cleaning: PreprocessingConfig = field(default_factory=PreprocessingConfig)
    roots: dict[str, str] = field(default_factory=dict)
    shards: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    key_digest: str | None = None
    imported: str | None = None
    rehearsal: bool = False
    revision: str = ""

    def to_json(self) -> str:
        """Return the text of `dataset.json`."""
        values = asdict(self)
        for name in _OPTIONAL_PARAMETERS:
            if values["parameters"][name] is None:
                del values["parameters"][name]
        return json.dumps({"format": FORMAT_VERSION, **values}, indent=2, ensure_ascii=False) + "\n"

    @staticmethod
    def read(directory: Path) -> "DatasetMetadata":
        """Read the metadata of the dataset in `directory`, or raise InputError."""
        path = directory / METADATA_FILE
        if not path.is_file() and (directory / PACK_FILE).is_file():
            raise InputError(f"{directory} is a pack, which only GazeClips and Pack open. Specify its source dataset.")
        if not path.is_file():
            raise InputError(f"{directory} is not a dataset: it has no {METADATA_FILE}. Run `drivegaze build-maps`.")
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
            version = values["format"]
            if version == FORMAT_VERSION:
                cleaning = PreprocessingConfig(**values.get("cleaning", {"labels": "log"}))
                return DatasetMetadata(
                    BuildParameters(**values["parameters"]),
                    replace(cleaning, exclude=tuple(cleaning.exclude)),
                    dict(values["roots"]),
                    list(values["shards"]),
                    list(values.get("removed", ())),
                    values.get("key_digest"),
                    values.get("imported"),
                    values.get("rehearsal", False),
                    values["revision"],
                )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is corrupt ({error!r}). Restore it, or build into a new directory.") from None
        raise InputError(
            f"{path} has format {version}, but this release reads format {FORMAT_VERSION}. Upgrade drivegaze."
        )

    def get_commit_directory(self, directory: Path) -> Path:
        """Return the directory that holds this revision's files after the commit, until they are moved."""
        return directory / WORK_DIRECTORY / f"commit-{self.revision}"

    def locate_file(self, directory: Path, name: str) -> Path:
        """Return the current path of the file `name` of the dataset in `directory`, which may not be moved yet."""
        pending_path = self.get_commit_directory(directory) / name
        return pending_path if pending_path.exists() else directory / name


def get_excluded_samples_path(shard: str) -> str:
    """Return the relative path of the file that holds the excluded samples of the clips in `shard`."""
    return f"left_out/{shard.removeprefix('gaze/')}"


def get_maps_directory(clip_id: str) -> str:
    """Return the relative path of a clip's PNG maps, escaped so that it cannot collide with another clip's map file."""
    return "clips/" + re.sub(r"(?i)(/maps/\d{6})\.(?=png/)", r"\1%2E", f"{escape_path(clip_id)}/maps")


def format_map_name(frame: int) -> str:
    """Return the file name of the PNG map for the index `frame`."""
    return f"{frame:06d}.png"
