"""Reading a dataset's metadata and tables, which may be corrupt, and recording their problems instead of raising."""

import json
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter, ValidationError

from drivegaze.dataset import schema
from drivegaze.dataset.schema import METADATA_FILE, DatasetMetadata
from drivegaze.gaze.alignment import parse_frame_rate
from drivegaze.gaze.maps import GaussianKernel
from drivegaze.utils.errors import list_validation_errors
from drivegaze.utils.files import compute_digest, compute_file_sha256
from drivegaze.validation.problems import ProblemCollector

READ_ERRORS = (OSError, ValueError, pa.ArrowException)
REBUILD_HINT = "run `drivegaze build-maps --out DATASET`"


def read_metadata(directory: Path, problems: ProblemCollector) -> DatasetMetadata | None:
    """Return the content of `dataset.json`, or None if it is invalid."""
    path = directory / METADATA_FILE
    try:
        metadata = DatasetMetadata.read(directory)
        TypeAdapter(DatasetMetadata).validate_json(path.read_text(encoding="utf-8-sig"), strict=True)
        # The following calls raise for invalid values.
        GaussianKernel(metadata.parameters.sigma_px, metadata.parameters.radius_px)
        parse_frame_rate(metadata.parameters.fps)
        for root in metadata.roots.values():
            (directory / root).resolve()
    except ValidationError as error:
        problems.add_problem(METADATA_FILE, "has invalid values", *list_validation_errors(error))
    except (ValueError, OSError, RuntimeError) as error:  # RuntimeError is a symlink loop or too deeply nested JSON
        problems.add_problem(METADATA_FILE, "cannot be used", error)
    else:
        if re.fullmatch("[0-9a-f]{16}", metadata.revision):
            return metadata
        problems.add_problem(METADATA_FILE, "has invalid values", "revision: must be 16 hexadecimal digits")
    return None


def check_revision(directory: Path, metadata: DatasetMetadata, problems: ProblemCollector) -> None:
    """Check that the revision is the digest of `dataset.json` and the index tables."""
    # The digest is computed from the keys in the file, because earlier releases wrote fewer keys.
    values = json.loads((directory / METADATA_FILE).read_text(encoding="utf-8-sig")) | {"revision": ""}
    table_digests = [compute_file_sha256(metadata.locate_file(directory, name)) for name in schema.TABLES]
    if compute_digest(json.dumps(values, indent=2, ensure_ascii=False) + "\n", *table_digests) != metadata.revision:
        problems.add_problem(
            METADATA_FILE,
            "revision does not match the content, so this file or a table changed after the build",
            hint=f"Restore the file. If the change was intended and there are no other problems, {REBUILD_HINT}.",
        )


def read_table(path: Path, name: str, problems: ProblemCollector) -> pa.Table | None:
    """Return the schema's columns of the index table `name`, or None if it is unreadable or has invalid columns."""
    if not check_file_exists(path, name, problems):
        return None
    try:
        with pq.ParquetFile(path) as file:
            if not check_columns(file.schema_arrow, schema.TABLES[name], name, problems):
                return None
            table = file.read(use_threads=False)
        table.validate(full=True)
    except READ_ERRORS as error:
        report_unreadable(name, error, problems)
        return None
    columns = [
        table[column.name] if column.name in table.column_names else pa.nulls(len(table), column.type)
        for column in schema.TABLES[name]
    ]
    return pa.table(columns, schema=schema.TABLES[name])


def check_file_exists(path: Path, name: str, problems: ProblemCollector) -> bool:
    """Return whether `path` is a file, and record a problem for `name` if it is not."""
    if not (is_file := path.is_file()):
        problems.add_problem(name, "is missing")
    return is_file


def report_unreadable(name: str, error: Exception, problems: ProblemCollector) -> None:
    """Record `error` for the Parquet file `name` on one line, with non-ASCII and control characters escaped."""
    problems.add_problem(name, "is not a readable Parquet file", ascii(" ".join(str(error).split()))[1:-1])


def check_columns(actual: pa.Schema, expected: pa.Schema, name: str, problems: ProblemCollector) -> bool:
    """Compare the schema of the file `name` with `expected`, and return whether its rows can be checked."""
    missing = [
        column for column in expected.names if column not in actual.names and column not in schema.OPTIONAL_COLUMNS
    ]
    duplicates = [column for column in actual.names if actual.names.count(column) > 1]
    type_errors = [
        f"{column.name} is {column.type}, expected {expected.field(column.name).type}"
        for column in actual
        if column.name in expected.names and column.type != expected.field(column.name).type
    ]
    problems.add_if_any(name, "has missing columns", missing)
    problems.add_if_any(name, "has duplicate columns", duplicates)
    problems.add_if_any(name, "has columns of the wrong type", type_errors)
    if name != schema.CLIPS_FILE:  # importers add the source dataset's extra annotations to this table
        unknown = [column for column in actual.names if column not in expected.names]
        problems.add_if_any(name, "has unknown columns", unknown)
    return not (missing or duplicates or type_errors)
