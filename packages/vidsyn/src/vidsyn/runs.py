"""A training run on disk; `data_specs/run.md` is the specification."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open

from drivegaze.utils.errors import InputError, format_validation_error
from drivegaze.utils.files import write_text
from vidsyn.settings import Settings

STAGES = (0, 1, 2)
RUN_FILE = "run.json"


class RunRecord(BaseModel):
    """The contents of `run.json`."""

    format: Literal[1] = 1
    settings: Settings
    clips: dict[str, str] = {}
    """The ids of the training clips, by content digest."""
    examples: dict[int, str] = {}
    """For each started stage, a digest of its clips, texts and gaze."""
    changes: list[str] = []
    """A description of each change of settings or data after training started."""
    shared_stage: int | None = None
    """The stage that was copied from another run. This run trains only later stages."""
    fine_tunes: bool = False
    """Whether the run started from the weights of another run's stage 2."""


class CheckpointMetadata(NamedTuple):
    """The stage and step of a weights file. The field names are stored as JSON keys."""

    stage: int
    step: int
    inherited: str
    """The digest of the frozen pretrained weights that the file requires."""


@dataclass(frozen=True)
class Run:
    """The paths and the record of a run directory."""

    directory: Path

    @property
    def checkpoint(self) -> Path:
        return self.directory / "checkpoint.safetensors"

    @property
    def start(self) -> Path:
        """The path of the weights that a fine-tuning run started from."""
        return self.directory / "start.safetensors"

    @property
    def log(self) -> Path:
        return self.directory / "log.jsonl"

    @property
    def tensorboard(self) -> Path:
        return self.directory / "tensorboard"

    def get_weights_path(self, stage: int) -> Path:
        """Return the path of the weights file of `stage`."""
        return self.directory / f"stage-{stage}.safetensors"

    def list_finished_stages(self) -> list[int]:
        """Return the stages that have a weights file."""
        return [stage for stage in STAGES if self.get_weights_path(stage).is_file()]

    def list_weight_files(self) -> list[Path]:
        """Return the existing weights files of finished stages, followed by the checkpoint."""
        return [path for path in (*map(self.get_weights_path, STAGES), self.checkpoint) if path.is_file()]

    def has_weights(self) -> bool:
        """Return whether training has saved any weights."""
        return bool(self.list_weight_files())

    def exists(self) -> bool:
        """Return whether the directory has a `run.json`."""
        return (self.directory / RUN_FILE).exists()

    def read(self) -> RunRecord:
        """Read and validate `run.json`."""
        path = self.directory / RUN_FILE
        if not path.is_file():
            raise InputError(f"{self.directory} is not a training run: it has no {RUN_FILE}. Run `vidsyn train` first.")
        try:
            record = RunRecord.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{path} is not a vidsyn run file, or is corrupt or from a later release: "
                f"{format_validation_error(error)}."
            ) from None
        record.settings = record.settings.map_paths(self._expand_path)
        return record

    def write(self, record: RunRecord) -> None:
        """Write `run.json`.

        Paths inside the run directory are stored as relative paths, so that the directory can be moved.
        """
        portable = record.model_copy(update={"settings": record.settings.map_paths(self._make_path_relative)})
        write_text(self.directory / RUN_FILE, portable.model_dump_json(indent=2) + "\n")

    def _expand_path(self, path: str) -> str:
        return str((self.directory / path).resolve()) if path.startswith("./") else path

    def _make_path_relative(self, path: str) -> str:
        directory = self.directory.resolve()
        return f"./{Path(path).relative_to(directory).as_posix()}" if Path(path).is_relative_to(directory) else path


def open_run(path: Path) -> tuple[RunRecord, Path]:
    """Return a run's record and weights file: `path` if it is a file, and else that of the last finished stage."""
    run = Run(path.parent if path.is_file() else path)
    if path.is_file() and not run.exists():
        raise InputError(f"{path} is not a weights file in a training run: there is no {RUN_FILE} beside it.")
    record, finished = run.read(), run.list_finished_stages()
    if not path.is_file() and not finished:
        raise InputError(f"{path} has no finished stage. Run `vidsyn train` again to resume it.")
    return record, path if path.is_file() else run.get_weights_path(finished[-1])


def read_checkpoint_metadata(path: Path) -> CheckpointMetadata:
    """Read the metadata of the weights file `path`."""
    try:
        with safe_open(path, "np") as file:
            return CheckpointMetadata(**json.loads(file.metadata()["position"]))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or is not a vidsyn checkpoint ({error}).") from None
