"""Detects the format of a log from its content, and dispatches to the reader of that format."""

import codecs
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path

from drivegaze.logs import bids, custom_table, eyelink, lund2013, session_log, unsupported
from drivegaze.logs.column_mapping import FIRST_FRAME_BY_ROLE, parse_column_mapping
from drivegaze.logs.frame_table import FrameTableFormat
from drivegaze.logs.gazepoint import GazepointFormat
from drivegaze.logs.options import TEXT_SUFFIXES, LogOptions
from drivegaze.logs.recording import Recording
from drivegaze.logs.table_format import TableFormat
from drivegaze.logs.table_reader import read_table_recordings
from drivegaze.logs.tobii_pro_lab import ProLabFormat
from drivegaze.logs.tobii_sdk import TobiiSdkFormat
from drivegaze.logs.tobii_studio import Studio2Format, Studio3Format
from drivegaze.tables import NoHeaderError, TableHeader, iter_table_headers
from drivegaze.tables.header_detection import NotTextError, require_file
from drivegaze.tables.streams import is_compressed, open_bytes, strip_compression_suffix
from drivegaze.tables.workbooks import WORKBOOK_SUFFIXES
from drivegaze.utils.errors import InputError

_HEAD_BYTES = 1 << 16
# Studio 3 and Pro Lab have the same time column. Studio 3 is tested first, because it has more specific columns too.
_VENDOR_FORMATS = (Studio3Format, Studio2Format, TobiiSdkFormat, GazepointFormat, ProLabFormat)


def read_recordings(path: Path, options: LogOptions) -> Iterator[Recording]:
    """Return the recordings of a log of any supported format, with the presentations that the log itself contains."""
    require_file(path)
    with open_bytes(path) as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(eyelink.EDF_MAGIC):
        raise InputError(f"{path} is an EyeLink EDF file. Convert it to ASC with SR Research's edf2asc.")
    if unsupported.is_hdf5(head):
        raise unsupported.UnsupportedFormatError(path, unsupported.HDF5)
    if is_compressed(path) and strip_compression_suffix(path).suffix.lower() in {".mat", *WORKBOOK_SUFFIXES}:
        raise InputError(f"{path} is a compressed workbook or MATLAB file. Decompress it first.")
    if bids.is_physio_file(path) and not _has_header(head):
        return bids.read_recordings(path, options.screen_size)
    if head.startswith(lund2013.MAGIC) and (b"\0" in head or path.suffix.lower() == ".mat"):
        return lund2013.read_recordings(path)
    if eyelink.is_asc(head):
        return eyelink.read_recordings(path)
    if (
        strip_compression_suffix(path)
        .name.lower()
        .endswith((session_log.SESSION_SUFFIX, session_log.SIMULATION_SUFFIX))
    ):
        return session_log.read_recordings(path)
    return _read_table(path, options)


def _has_header(head: bytes) -> bool:
    """BIDS recordings have no header and start with a number. A file with a header is read like any other table."""
    return head.removeprefix(codecs.BOM_UTF8)[:1].isalpha() and not head.startswith(b"n/a")


def _read_table(path: Path, options: LogOptions) -> Iterator[Recording]:
    notes: list[str] = []
    try:
        yield from read_table_recordings(path, _iter_table_formats(path, options, notes), notes)
    except NoHeaderError:
        if not session_log.is_session_log(path):  # tested last, as a failed header search in a wide export is slow
            raise
        yield from session_log.read_recordings(path)


@lru_cache(maxsize=16)
def _find_vendor(cells: tuple[str, ...]) -> Callable[[TableHeader], TableFormat] | None:
    """Return the format class whose header is `cells`. It is cached, because the logs of a study share one header."""
    return next((vendor for vendor in _VENDOR_FORMATS if vendor.is_header(list(cells))), None)


def _iter_table_formats(path: Path, options: LogOptions, notes: list[str]) -> Iterator[TableFormat]:
    """Yield the format of each table in the file. `--column` overrides a vendor's format if all its headers exist."""
    mapping = parse_column_mapping(options.columns) if options.columns else None
    metrics_headers: list[list[str]] = []

    def is_header(cells: list[str]) -> bool:
        if _find_vendor(tuple(cells)) or (mapping and custom_table.is_mapped_header(mapping, cells)):
            return True
        if unsupported.is_pro_lab_metrics_header(cells):
            metrics_headers.append(cells)
        return False

    def create_format(header: TableHeader) -> TableFormat:
        vendor = _find_vendor(tuple(header.column_names))
        if mapping and (vendor is None or custom_table.has_all_mapped_columns(mapping, header.column_names)):
            format_class = (
                FrameTableFormat if mapping.time_unit in FIRST_FRAME_BY_ROLE else custom_table.CustomTableFormat
            )
            return format_class(header, mapping, options.screen_size)
        assert vendor is not None
        return vendor(header)

    try:
        yield from map(create_format, iter_table_headers(path, is_header, "gaze", notes))
    except NoHeaderError:
        if metrics_headers:
            raise unsupported.UnsupportedFormatError(path, unsupported.PRO_LAB_METRICS) from None
        hint = f"Expected the columns {', '.join(mapping.headers.values())}" if mapping else "Map it with --column"
        raise NoHeaderError(
            f"{path} has no header of a supported log format, such as Pro Lab's 'Recording timestamp'. {hint}."
        ) from None
    except NotTextError:
        if strip_compression_suffix(path).suffix.lower() in TEXT_SUFFIXES:
            raise
        raise NoHeaderError(f"{path} is not a log: it is neither UTF-8 text, a workbook nor a MATLAB file.") from None
