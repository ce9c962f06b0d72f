"""Files that users mistake for supported logs, recognized so that an error can name their format."""

from pathlib import Path

from drivegaze.logs.table_format import compact_header
from drivegaze.tables import NoHeaderError

HDF5_SUFFIXES = frozenset({".h5", ".hdf5"})
HDF5 = "an HDF5 file, as Titta and PsychoPy's ioHub write; save its gaze samples as CSV, and read that with --column"
PRO_LAB_METRICS = "a Tobii Pro Lab metrics export, which has no gaze samples; use Pro Lab's Data export"
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


class UnsupportedFormatError(NoHeaderError):
    """The file is of a known format that is not read. `description` names the format and the alternative."""

    def __init__(self, path: Path, description: str) -> None:
        super().__init__(path, description)  # these arguments rebuild the error when a worker process sends it
        self.description = description

    def __str__(self) -> str:
        return f"{self.args[0]} is {self.description}."


def is_hdf5(head: bytes) -> bool:
    """Return whether a file that starts with `head` is HDF5."""
    return head.startswith(_HDF5_SIGNATURE)


def is_pro_lab_metrics_header(cells: list[str]) -> bool:
    """Return whether `cells` is the header of an interval-based, AOI-based or event-based metrics export."""
    headers = set(map(compact_header, cells))
    return "toi" in headers and bool(headers & {"interval", "durationofinterval", "startofinterval"})
