"""Tests that all dialects of a table are read identically, and that corrupt files are read or rejected cleanly."""

import contextlib
import csv
import gzip
import re
import zipfile

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from drivegaze import InputError
from drivegaze.dataset.annotations import read_annotations
from drivegaze.dataset.playlists import read_playlists
from drivegaze.inspection import inspect_log
from drivegaze.logs import LogOptions, read_log
from helpers import log_files
from helpers.log_files import COLUMNS, TABLE_FACTORIES, convert_to_rows, write_lund, write_workbook
from helpers.studies import write_table

OPTIONS = LogOptions(COLUMNS, onset_message="SHOW {stimulus}")
USER_TABLES = {
    "playlists": "playlist,clip_id,start_frame,num_frames,fps,left,top,width,height\n"
    "p1,11/003380,0,1200,29.97,0.125,0,0.75,1\np1,b,1200,90,29.97,,,,\np2,b,0,90,25,,,,",
    "annotations": 'clip_id,collision_frame,cause,split\n11/003380,71,"Late, then; fast",train\nb,,A car turns,test',
    "onsets": "log,stimulus,onset_s,duration_ms\nP01.csv,a,1.104,250.5\nP01.csv,b,1.5,",
}


def write_rows(path, rows, separator=",", line_terminator="\n", encoding="utf-8", quoting=csv.QUOTE_MINIMAL):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=separator, lineterminator=line_terminator, quoting=quoting).writerows(rows)
    return path


def compress_file(path):
    compressed_path = path.with_name(f"{path.name}.gz")
    compressed_path.write_bytes(gzip.compress(path.read_bytes()))
    return compressed_path


def convert_to_decimal_commas(rows):
    return [[re.sub(r"(?<=\d)\.(?=\d)", ",", cell) for cell in row] for row in rows]


def insert_empty_rows(rows):
    return [rows[0], [], rows[1], [""] * len(rows[0]), *rows[2:], [], [""] * len(rows[0])]


DIALECT_WRITERS = {
    "tabs": lambda path, rows: write_rows(path, rows, "\t"),
    "pipes": lambda path, rows: write_rows(path, rows, "|"),
    "semicolons and decimal commas": lambda path, rows: write_rows(path, convert_to_decimal_commas(rows), ";"),
    "quoted decimal commas": lambda path, rows: write_rows(
        path, convert_to_decimal_commas(rows), quoting=csv.QUOTE_ALL
    ),
    "upper case": lambda path, rows: write_rows(path, [list(map(str.upper, rows[0])), *rows[1:]]),
    "lower case": lambda path, rows: write_rows(path, [list(map(str.lower, rows[0])), *rows[1:]]),
    "Windows": lambda path, rows: write_rows(path, rows, line_terminator="\r\n", encoding="utf-8-sig"),
    "old Mac": lambda path, rows: write_rows(path, rows, line_terminator="\r"),
    "doubled returns": lambda path, rows: write_rows(path, rows, line_terminator="\r\r\n"),
    "empty rows": lambda path, rows: write_rows(path, insert_empty_rows(rows)),
    "title": lambda path, rows: write_rows(path, [["Study 2, März"], [], *rows]),
    "reversed columns": lambda path, rows: write_rows(path, [row[::-1] for row in rows]),
    "gzip": lambda path, rows: compress_file(write_rows(path, rows, line_terminator="\r\n", encoding="utf-8-sig")),
    "separator after the header": lambda path, rows: write_rows(path, [[*rows[0], ""], *rows[1:]]),
    "separator after the rows": lambda path, rows: write_rows(path, [rows[0], *([*row, ""] for row in rows[1:])]),
    "workbook": lambda path, rows: write_workbook(
        path.with_suffix(".xlsx"), {"Data": [["Title"], *insert_empty_rows(rows)]}
    ),
}


def read_contents(path, options=OPTIONS):
    return [
        (
            (recording.subject, recording.format, recording.screen, recording.presentations, recording.messages),
            [
                np.nan_to_num(recording.samples[name], nan=-9).round(9).tolist()
                for name in recording.samples.dtype.names
            ],
        )
        for recording in read_log(path, options)
    ]


@pytest.fixture(scope="module")
def readers(tmp_path_factory):
    """The rows of each table and the function that reads it, by table name."""
    log = write_table(tmp_path_factory.mktemp("log") / "P01.csv", log_files.make_sdk_table())
    user_table_readers = {
        "playlists": lambda path: read_playlists(path, []),
        "annotations": lambda path: {name: values for name, (_, values) in read_annotations(path, []).items()},
        "onsets": lambda path: read_contents(log, LogOptions(onsets=path)),
    }
    entries = {
        name: (list(csv.reader(USER_TABLES[name].splitlines())), read) for name, read in user_table_readers.items()
    }
    return entries | {
        name: (convert_to_rows(make_table()), read_contents) for name, make_table in TABLE_FACTORIES.items()
    }


@pytest.mark.parametrize("name", [*TABLE_FACTORIES, *USER_TABLES])
def test_table_dialects_are_read_identically(tmp_path, readers, name):
    rows, read = readers[name]
    expected = read(write_rows(tmp_path / "clean.csv", rows))
    for index, (dialect, write) in enumerate(DIALECT_WRITERS.items()):
        assert read(write(tmp_path / f"{index}.csv", rows)) == expected, dialect
    with pytest.raises(InputError, match=r"utf16\.csv is not UTF-8"):
        read(write_rows(tmp_path / "utf16.csv", rows, encoding="utf-16"))


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\t", " "),
        lambda text: text.rstrip(),
        lambda text: text.partition("\nEND")[0],
        lambda text: "My study\n" + text,
        lambda text: re.sub(r"(?<=\d)\.(?=\d)", ",", text),
        lambda text: text.lower().replace("show", "SHOW"),
    ],
)
def test_eyelink_dialects_are_read_identically(tmp_path, transform):
    text = log_files.make_eyelink_text(messages=["MSG\t1100 SHOW a"], eyes="LEFT\tRIGHT")
    (tmp_path / "clean.asc").write_bytes(text.encode())
    (tmp_path / "variant.asc").write_bytes(transform(text).encode())
    assert read_contents(tmp_path / "variant.asc") == read_contents(tmp_path / "clean.asc")


CORRUPT_FRAGMENTS = [
    b"",
    b"\t",
    b",",
    b"\n",
    b"\r",
    b'"',
    b"\xff",
    b"\0",
    b"-",
    b".",
    b"(",
    b"e9",
    b"e99",
    b"9" * 12,
    b"inf",
    b" ",
]


def corrupt_bytes(data, seed):
    rng, data = np.random.default_rng(seed), bytearray(data)
    for _ in range(rng.integers(1, 5)):
        offset = int(rng.integers(len(data) if seed % 2 else min(len(data), 500)))
        if seed % 5:
            data[offset : offset + int(rng.integers(3))] = CORRUPT_FRAGMENTS[rng.integers(len(CORRUPT_FRAGMENTS))]
        else:
            data[offset] = rng.integers(256)
    return bytes(data[: rng.integers(len(data))] if seed % 3 == 0 else data)


@pytest.fixture(scope="module")
def intact_paths(tmp_path_factory, readers):
    directory = tmp_path_factory.mktemp("intact")
    paths = {
        name: write_rows(directory / f"{name}.csv", rows[:40] + rows[40:][-1:]) for name, (rows, _) in readers.items()
    }
    frames = [f"MSG\t{1000 + 30 * frame} 2 !V VFRAME {frame} 320 180 a.mp4" for frame in range(1, 4)]
    paths["eyelink"] = directory / "log.asc"
    paths["eyelink"].write_text(log_files.make_eyelink_text(30, frames, "LEFT\tRIGHT"))
    paths["xlsx"] = write_workbook(directory / "log.xlsx", {"Data": readers["studio3"][0][:30]})
    paths["mat"] = write_lund(directory / "packed.mat", 20)
    paths["plain mat"] = write_lund(directory / "plain.mat", 20, compress=False)
    return paths


def assert_valid_or_rejected(path, read=None):
    with contextlib.suppress(InputError):
        if read:
            return read(path)
        for recording in read_log(path, OPTIONS):
            assert np.all(np.diff(recording.samples["time_us"]) >= 0)
            np.testing.assert_array_equal(np.isfinite(recording.samples["x"]), ~np.isnan(recording.samples["y"]))
            assert all(presentation.start_us < presentation.end_us for presentation in recording.presentations)
        assert all(map(str, inspect_log(path, OPTIONS)))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", [*TABLE_FACTORIES, *USER_TABLES, "eyelink", "xlsx", "mat", "plain mat"])
@given(seed=st.integers(0, 2**32))
def test_corrupt_file_is_read_or_rejected(intact_paths, readers, name, seed):
    path = intact_paths[name].with_stem(f"corrupt-{seed}")
    path.write_bytes(corrupt_bytes(intact_paths[name].read_bytes(), seed))
    assert_valid_or_rejected(path, readers[name][1] if name in USER_TABLES else None)


@given(seed=st.integers(0, 2**32))
def test_corrupt_workbook_xml_is_read_or_rejected(intact_paths, seed):
    """The checksums are valid, so the corruption reaches the parser."""
    path = intact_paths["xlsx"].with_stem("rewritten")
    with zipfile.ZipFile(intact_paths["xlsx"]) as intact, zipfile.ZipFile(path, "w") as archive:
        for name in intact.namelist():
            is_target = ["sheet1.xml", "sharedStrings.xml", "workbook.xml"][seed // 30 % 3] in name
            archive.writestr(name, corrupt_bytes(intact.read(name), seed) if is_target else intact.read(name))
    assert_valid_or_rejected(path)


@pytest.mark.parametrize("name", [*TABLE_FACTORIES, "eyelink"])
@given(fraction=st.floats(0.4, 1))
def test_truncated_log_has_subset_of_samples(intact_paths, name, fraction):
    data, path = intact_paths[name].read_bytes(), intact_paths[name].with_stem("truncated")
    path.write_bytes(data[: round(fraction * len(data))])
    (intact,) = read_log(intact_paths[name], OPTIONS)
    with contextlib.suppress(InputError):
        (truncated,) = read_log(path, OPTIONS)
        tracked = truncated.samples[~np.isnan(truncated.samples["x"])][["time_us", "x", "y"]].tolist()
        assert set(tracked) <= set(intact.samples[["time_us", "x", "y"]].tolist())


@pytest.mark.parametrize("name", ["sdk", "sdk_flat"])
def test_sdk_dump_truncated_in_last_line_loses_one_sample(intact_paths, name):
    data, path = intact_paths[name].read_bytes(), intact_paths[name].with_stem("truncated")
    data = data[: data.index(b"\n", len(data) // 2)].rstrip()
    path.write_bytes(data)
    (intact,) = read_log(path)
    assert not intact.notes and np.isfinite(intact.samples["x"][-1])
    for length in range(data.rindex(b"\n") + 2, len(data)):
        path.write_bytes(data[:length])
        (truncated,) = read_log(path)
        assert np.array_equal(truncated.samples["x"], [*intact.samples["x"][:-1], np.nan], equal_nan=True), data[
            :length
        ][-30:]


def test_matlab_file_that_would_crash_scipy_is_rejected(tmp_path):
    data = write_lund(tmp_path / "log.mat", 3, compress=False).read_bytes()
    flags = data.index(b"\6\0\0\0\x08\0\0\0\6\0") + 8  # the offset of the flags of `pos`
    for offset, value in [(0, 5), (1, 8), (32, 0)]:  # sparse, complex, unknown element type
        (tmp_path / "log.mat").write_bytes(data[: flags + offset] + bytes([value]) + data[flags + offset + 1 :])
        with pytest.raises(InputError, match="corrupt MATLAB"):
            list(read_log(tmp_path / "log.mat"))


def test_oversized_sheet_is_rejected_before_loading(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active["XFD1000000"] = "clip_id", "x"
    workbook.save(tmp_path / "far.xlsx")
    with pytest.raises(InputError, match="XFD1000000"):
        read_annotations(tmp_path / "far.xlsx", [])
