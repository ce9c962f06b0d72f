"""The file names, table schemas and manifest of pack format 1."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow as pa

from drivegaze.dataset import schema
from drivegaze.dataset.cleaning import PreprocessingConfig
from drivegaze.dataset.clip import Clip
from drivegaze.dataset.precomputed_maps import is_video
from drivegaze.dataset.reader import is_dataset
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, compute_digest, compute_file_sha256

FORMAT_VERSION = 1
MANIFEST_FILE = schema.PACK_FILE
RECORD_PARTS = ("picture", "points", "map", "mask")
"""The parts of a frame's record, in order: image, gaze samples, precomputed map and mask. Any may be empty."""
CLIP_COLUMNS = pa.schema({"pack_shard": pa.string(), "pack_row": pa.int32(), "source_stamp": pa.string()})
RECORDING_COLUMNS = ["clip_id", "subject", "num_used", "left_out"]
INDEX_SCHEMA = pa.schema(
    {
        "clip_id": pa.string(),
        "frame": pa.int32(),
        "offset": pa.int64(),
        **{f"{part}_bytes": pa.int32() for part in RECORD_PARTS},
        "crc32": pa.uint32(),
        "has_gaze": pa.bool_(),
    }
)


@dataclass(frozen=True)
class PackManifest:
    """The content of `pack.json`. The fields are its keys, which `data_specs/pack.md` defines."""

    height: int
    width: int
    quality: int
    sigma_px: float | None
    radius_px: int | None
    labels: str
    fixations_only: bool
    window_ms: float
    shards: dict[str, int]
    left_out: dict[str, str]
    dataset_name: str
    dataset_places: list[str]
    dataset_revision: str
    roots: dict[str, str]
    revision: str = ""
    boxes_digest: str | None = None

    @property
    def dataset_metadata(self) -> schema.DatasetMetadata:
        """The subset of the source dataset's metadata that is required to render maps."""
        preprocessing = PreprocessingConfig(self.labels, fixations_only=self.fixations_only, window_ms=self.window_ms)
        parameters = schema.BuildParameters(sigma_px=self.sigma_px, radius_px=self.radius_px)
        return schema.DatasetMetadata(parameters, preprocessing, revision=self.revision)

    def find_source_datasets(self, pack_directory: Path) -> list[Path]:
        """Return those recorded paths of the source dataset that currently contain a dataset."""
        paths = dict.fromkeys((pack_directory / path).resolve() for path in self.dataset_places)
        return [path for path in paths if is_dataset(path)]

    def to_json(self) -> str:
        """Return the text of `pack.json`."""
        values = {"format": FORMAT_VERSION, **asdict(self)}
        if self.boxes_digest is None:
            del values["boxes_digest"]  # so that the revision of a pack without boxes is the same in every release
        return json.dumps(values, indent=2, ensure_ascii=False) + "\n"

    @staticmethod
    def read(directory: Path) -> "PackManifest":
        """Read the manifest of the pack in `directory`."""
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise InputError(f"{directory} is not a complete pack: it has no {MANIFEST_FILE}. Run `drivegaze pack`.")
        try:
            values = json.loads(path.read_text(encoding="utf-8-sig"))
            if (version := values.pop("format")) == FORMAT_VERSION:
                return PackManifest(**values)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is corrupt ({error!r}). Delete it, and run `drivegaze pack` again.") from None
        raise InputError(f"{path} has format {version}; this release reads format {FORMAT_VERSION}. Upgrade drivegaze.")


def is_pack(path: PathLike) -> bool:
    """Return whether `path` is the directory of a pack, which may be incomplete."""
    return (Path(path) / MANIFEST_FILE).is_file() or (Path(path) / ".drivegaze-pack").is_dir()


def get_table_path(directory: Path, revision: str, table_name: str) -> Path:
    return directory / f"{revision}.{table_name}"


def get_records_path(directory: Path, shard_name: str) -> Path:
    return directory / f"{shard_name}.records"


def get_index_path(directory: Path, shard_name: str) -> Path:
    return directory / f"{shard_name}.index.parquet"


def compute_boxes_digest(dataset_path: Path) -> str | None:
    """Return the digest of the boxes file of the dataset at `dataset_path`, or None if there is no such file."""
    path = schema.DatasetMetadata.read(dataset_path).locate_file(dataset_path, schema.BOXES_FILE)
    return compute_file_sha256(path) if path.exists() else None


def list_source_paths(clip: Clip) -> list[Path]:
    """Return the video files and the image directories that `clip` is packed from."""
    map_paths = list(dict.fromkeys(path if is_video(path) else path.parent for path in clip.precomputed_files))
    return [clip.video, *map_paths] if clip.video else map_paths


def compute_source_stamp(clip: Clip) -> str:
    """Return a digest of the sources' modification times. Adding or replacing a file modifies its directory."""
    return compute_digest(*(path.stat().st_mtime_ns for path in list_source_paths(clip)))
