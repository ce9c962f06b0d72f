"""The types of file that an evaluation writes. An existing file is overwritten only if it has the same type."""

import re
from pathlib import Path
from typing import NamedTuple

lazy import pyarrow as pa
lazy import pyarrow.parquet as pq

from drivegaze.utils.errors import InputError

_HEADER_BYTES = 200
SALIENCY_RUN_KEY, SCORE_TABLE_KEY = b"vidsyn_eval_saliency_run", b"vidsyn_eval_saliency_table"
"""The keys in the metadata of a Parquet file that identify its type."""


class OutputFileType(NamedTuple):
    """A file type that the command-line `option` writes.

    The header of every such text file matches the regular expression `signature`, and the metadata of every such
    Parquet file has `metadata_key`.
    """

    option: str
    suffixes: tuple[str, ...]
    signature: bytes = b""
    metadata_key: bytes = b""

    def check_path(self, path: Path) -> None:
        """Raise `InputError` if `path` has the wrong suffix, or exists and is not a file of this type."""
        if path.is_dir() or path.suffix.lower() not in self.suffixes:
            suffixes = " or ".join(suffix for suffix in self.suffixes if suffix != ".htm")
            raise InputError(f"{self.option} must be a file name that ends in {suffixes}, got {path}.")
        if path.is_symlink() or (path.exists() and not self._has_signature(path)):
            raise InputError(f"{path} exists, and `vidsyn-eval {self.option}` did not write it. Specify another name.")

    def _has_signature(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if path.suffix.lower() == ".parquet":
            try:
                return self.metadata_key in (pq.read_metadata(path).metadata or {})
            except OSError, pa.ArrowException:
                return False
        with path.open("rb") as file:
            return re.search(self.signature, file.read(_HEADER_BYTES)) is not None


REPORT_FILE = OutputFileType("--report", (".html", ".htm"), b'<meta name="generator" content="vidsyn-eval">')
SAVED_RUN_FILE = OutputFileType("--save", (".json",), b'"vidsyn_eval_run":')
SALIENCY_RUN_FILE = OutputFileType("--save", (".parquet",), metadata_key=SALIENCY_RUN_KEY)
SCORE_TABLE_FILE = OutputFileType(
    "--table", (".csv", ".parquet"), rb'"clip_id","(scored_frames|frame","time_to_collision_s)","kld"', SCORE_TABLE_KEY
)
