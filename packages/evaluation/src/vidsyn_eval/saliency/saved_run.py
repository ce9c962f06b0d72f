"""The saliency scores of one model, and their Parquet file, which has what a paired comparison requires."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from drivegaze.dataset.schema import MAX_FRAMES
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_validation_error
from drivegaze.utils.files import PathLike, check_file_size, write_atomically
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.output_files import SALIENCY_RUN_FILE, SALIENCY_RUN_KEY
from vidsyn_eval.saliency.accumulator import FRAME_SCORE_KEYS
from vidsyn_eval.saliency.frame_scores import FrameScores
from vidsyn_eval.saliency.score_tables import build_score_table, write_score_table

FORMAT_VERSION = 1
_MAX_FILE_SIZE_MB = 8_000


class _RunMetadata(BaseModel):
    """The JSON object in the file's metadata."""

    model_config = ConfigDict(allow_inf_nan=False)

    format: Literal[1]
    name: str
    scores: dict[str, Score]

    @model_validator(mode="before")
    @classmethod
    def _validate_version(cls, values: object) -> object:
        if isinstance(values, dict) and (version := values.get("format")) != FORMAT_VERSION:
            raise ValueError(f"its format is {version}, but this release reads {FORMAT_VERSION}; upgrade vidsyn-eval")
        return values


class SaliencyScores(dict[str, Score]):
    """The saliency scores of one model, by key. `score_saliency` and `SaliencyScores.load` return it.

    Attributes:
        name: The name of the predictions' directory, or "model" for predictions that were passed as arrays.
        frame_scores: The values of every scored frame, from which `compare` computes paired differences.
    """

    def __init__(self, name: str, scores: Mapping[str, Score], frame_scores: FrameScores) -> None:
        super().__init__(scores)
        self.name, self.frame_scores = name, frame_scores

    @check_argument_types
    def to_table(self, per: str = "clip") -> pa.Table:
        """Return the scores as the table that `data_specs/saliency-run.md` specifies. `.to_pandas()` converts it.

        Args:
            per: "clip" (the default) for one row per clip with its means and annotations, or "frame" for one row per
                scored frame.
        """
        return build_score_table(self.frame_scores, per)

    @check_argument_types
    def write_table(self, path: PathLike, per: str = "clip") -> None:
        """Write the result of `to_table(per)` to `path`, which must end in .csv or .parquet."""
        write_score_table(self.to_table(per), Path(path))

    @check_argument_types
    def save(self, path: PathLike) -> None:
        """Write the run to `path`, which must end in .parquet. An existing file is replaced only if it is a run."""
        SALIENCY_RUN_FILE.check_path(Path(path))
        scores, offsets = self.frame_scores, self.frame_scores.clip_offsets
        arrays = {"frame": scores.frames, "time_to_collision_s": scores.times_to_collision_s, **scores.values}
        table = pa.table(
            {"clip": scores.clips.to_struct_array()}
            | {name: pa.ListArray.from_arrays(offsets, array) for name, array in arrays.items()}
        )
        metadata = _RunMetadata(format=1, name=self.name, scores=dict(self))
        # Dictionary encoding does not compress floats. BYTE_STREAM_SPLIT groups their exponent bytes, which compress.
        encodings = {f"{key}.list.element": "BYTE_STREAM_SPLIT" for key in scores.values}
        with (
            write_atomically(Path(path)) as temporary_path,
            pq.ParquetWriter(
                temporary_path,
                table.schema,
                compression="zstd",
                use_dictionary=False,
                column_encoding=encodings,
                write_page_checksum=True,
            ) as writer,
        ):
            writer.write_table(table)
            writer.add_key_value_metadata({SALIENCY_RUN_KEY: metadata.model_dump_json()})

    @classmethod
    @check_argument_types
    def load(cls, path: PathLike) -> SaliencyScores:
        """Read the Parquet file at `path`, which `save` or `vidsyn-eval saliency --save` wrote."""
        check_file_size(Path(path), _MAX_FILE_SIZE_MB, "a saved saliency run")
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                if (content := (file.metadata.metadata or {}).get(SALIENCY_RUN_KEY)) is None:
                    raise ValueError("it has no run metadata")
                metadata = _RunMetadata.model_validate_json(content)
                return cls(metadata.name, metadata.scores, _read_frame_scores(file, metadata.scores))
        except (ValueError, KeyError, OSError, pa.ArrowException) as error:
            reason = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise InputError(
                f"{path} is not a readable saliency run ({reason}). "
                "Create one with `vidsyn-eval saliency PREDICTIONS --gaze DATASET --save FILE.parquet`."
            ) from None


def _read_frame_scores(file: pq.ParquetFile, scores: Mapping[str, Score]) -> FrameScores:
    """Read and validate the columns, one at a time to limit the memory that decoding takes."""

    def read_column(name: str) -> pa.Array:
        return file.read([name])[name].combine_chunks()

    frame_lists = read_column("frame").cast(pa.list_(pa.int32()))

    def read_values(name: str) -> np.ndarray:
        if not (column := read_column(name).cast(pa.list_(pa.float32()))).offsets.equals(frame_lists.offsets):
            raise ValueError(f"the lists in `{name}` and `frame` differ in length")
        return column.flatten().to_numpy()

    result = FrameScores(
        pa.Table.from_struct_array(read_column("clip")),
        frame_lists.value_parent_indices().to_numpy(),
        frame_lists.flatten().to_numpy(),
        read_values("time_to_collision_s"),
        {key: read_values(key) for key in FRAME_SCORE_KEYS if key in scores},
    )
    is_sorted = (np.diff(result.clip_indices * MAX_FRAMES + result.frames) > 0).all()
    if "kld" not in scores or not is_sorted or result.clip_ids != sorted(set(result.clip_ids)):
        raise ValueError("expected the score `kld`, and clip ids and frame indices in increasing order")
    return result
