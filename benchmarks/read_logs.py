"""Time to read a ten-minute 250 Hz log of each format with `read_log`, compared with `pandas.read_csv`.

    uv run benchmarks/read_logs.py [--minutes 10] [--xlsx]

The Pro Lab exports are synthetic. If DRIVEGAZE_SAMPLES is set, each real table is timed as it is, and long logs of
other formats are made by repeating the rows of real ones. Both readers read from the page cache and may use every core.
For long Pro Lab exports, their gaze is compared before a time is reported.
"""

import argparse
import csv
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import pandas as pd

from drivegaze.logs import read_log
from drivegaze.synthetic.attention_model import ClipContent
from drivegaze.synthetic.pro_lab_export import write_export
from drivegaze.synthetic.recording import simulate_session

RATE_HZ, CLIP_FRAME_COUNT, REPEATS = 250, 150, 7
# For each format: a real file, its separator, and its timestamp columns with their ticks per second.
SAMPLE_LOGS = {
    "Pro Lab": ("prolab_video_us_dot_a.tsv", "\t", {"Recording timestamp": 1e6}),
    "Studio 2": ("studio2_comma_decimal.tsv", "\t", {"Timestamp": 1e3}),
    "SDK": ("sdk_tab_index_column.tsv", "\t", {"system_time_stamp": 1e6, "device_time_stamp": 1e6}),
    "Gazepoint": ("gazepoint_all_gaze.csv", ",", {"TIME(2022/09/19 13:34:49.156)": 1}),
}


def write_synthetic_log(path: Path, minutes: float, has_units: bool) -> None:
    """Write the Pro Lab export of a simulated subject who watches clips with one static road user."""
    boxes = np.tile([0.4, 0.4, 0.6, 0.6, 1.0], (CLIP_FRAME_COUNT, 1, 1))
    clip = ClipContent(boxes, causal_id=0, abnormal_frame=60, road_ahead=np.full((CLIP_FRAME_COUNT, 2), 0.5))
    clips = [clip] * max(1, round(60 * minutes / clip.duration_s))
    write_export(path, simulate_session(0, 1, 1, clips, (720, 1280)), has_units=has_units)


def write_repeated_table(
    path: Path, source: Path, separator: str, tick_rates: dict[str, float], row_count: int
) -> None:
    """Repeat the rows of `source` up to `row_count`, with increasing timestamps in the columns of `tick_rates`."""
    header, *rows = (line.split(separator) for line in source.read_text(encoding="utf-8-sig").splitlines())
    with path.open("w", encoding="utf-8") as file:
        print(*header, sep=separator, file=file)
        for index, row in enumerate(islice(cycle(rows), row_count)):
            for name, tick_rate in tick_rates.items():
                row[header.index(name)] = f"{index * tick_rate / RATE_HZ:.{5 if tick_rate == 1 else 0}f}"
            file.write(separator.join(row) + "\n")


def write_repeated_eyelink(path: Path, source: Path, sample_count: int) -> None:
    """Repeat the body of the EyeLink file `source` up to `sample_count` samples, 1 ms apart."""
    header, marker, body = source.read_text(encoding="utf-8").partition("FILTER\t2\nMSG")
    lines, time_ms = [line for line in body.splitlines()[1:] if not line.startswith("END")], 0
    with path.open("w", encoding="utf-8") as file:
        file.write(header + marker.removesuffix("MSG"))
        for line in cycle(lines):
            time_ms += (is_sample := line[0].isdigit())
            if time_ms > sample_count:
                break
            file.write(f"{time_ms}\t{line.partition('\t')[2]}\n" if is_sample else f"{line}\n")


def write_workbook(path: Path, source: Path) -> None:
    """Convert the tab-separated `source` to an XLSX workbook, with numbers as numeric cells."""
    import openpyxl

    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()
    with source.open(encoding="utf-8", newline="") as file:
        for row in csv.reader(file, delimiter="\t"):
            sheet.append(
                [float(cell) if cell.lstrip("-").replace(".", "", 1).isdigit() else cell or None for cell in row]
            )
    workbook.save(path)


def time_calls(*functions: Callable[[], object], repeats: int) -> np.ndarray:
    """Return median elapsed and CPU seconds (functions, 2). Calls are interleaved, so other load affects them all."""
    times_s = np.zeros((repeats, len(functions), 2))
    for repeat, index in np.ndindex(repeats, len(functions)):
        start_s = np.array([time.perf_counter(), time.process_time()])
        functions[index]()
        times_s[repeat, index] = np.array([time.perf_counter(), time.process_time()]) - start_s
    return np.median(times_s, axis=0)


def check_gaze_matches(path: Path) -> None:
    """Exit unless `read_log` and pandas read the same x coordinates from the Pro Lab export `path`."""
    (recording,), table = read_log(path), pd.read_csv(path, sep="\t")
    column = next(name for name in table.columns if name in ("Gaze point X", "Gaze point X [DACS px]"))
    if not np.array_equal(recording.samples["x"], table[table.Sensor == "Eye Tracker"][column], equal_nan=True):
        raise SystemExit(f"`read_log` and pandas read different gaze from {path.name}.")


def measure_log(name: str, path: Path, separator: str | None = None, repeats: int = REPEATS) -> None:
    """Print the table row of `path`. A log without a `separator` is not delimited text, and has no baseline."""
    if name.startswith("Pro Lab") and separator:
        check_gaze_matches(path)
    baselines = [partial(pd.read_csv, path, sep=separator)] if separator else []
    times_s = time_calls(lambda: list(read_log(path)), *baselines, repeats=repeats)
    cells = [f"{elapsed_s:.3g} s ({cpu_s:.3g} s)" for elapsed_s, cpu_s in times_s]
    cells += ["{:.1f}x ({:.1f}x)".format(*times_s[1] / times_s[0])] if baselines else ["", ""]
    print(f"| {name} | {path.stat().st_size / 1e6:.2g} MB | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=10, help="Generate logs of this duration (default: 10).")
    parser.add_argument("--xlsx", action="store_true", help="Also time a workbook, which takes minutes to write.")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", pd.errors.DtypeWarning)
    sample_count = round(arguments.minutes * 60 * RATE_HZ)
    print(f"{arguments.minutes:g} minutes, {os.cpu_count()} cores, pandas {pd.__version__}; CPU time in parentheses\n")
    print("| log | size | `read_log` | `pandas.read_csv` | speedup |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "log.txt")
        for name, has_units in (("Pro Lab, synthetic, ms and decimal commas", True), ("Pro Lab, synthetic", False)):
            write_synthetic_log(path, arguments.minutes, has_units)
            measure_log(name, path, "\t")
        if arguments.xlsx:
            write_workbook(workbook_path := path.with_suffix(".xlsx"), path)
            measure_log("Pro Lab, synthetic, XLSX", workbook_path, repeats=1)
        if samples := os.environ.get("DRIVEGAZE_SAMPLES"):
            for source in sorted(Path(samples, "eye").glob("*.[ct]sv")):
                header = source.read_text(encoding="utf-8-sig").partition("\n")[0]
                measure_log(source.name, source, max("\t,;", key=header.count))
            for name, (source, separator, tick_rates) in SAMPLE_LOGS.items():
                write_repeated_table(path, Path(samples, "eye", source), separator, tick_rates, sample_count)
                measure_log(f"{name}, real rows repeated", path, separator)
            write_repeated_eyelink(path, Path(samples, "eye/eyelink_binocular.asc"), 4 * sample_count)
            measure_log("EyeLink, two eyes at 1,000 Hz, real rows repeated", path)


if __name__ == "__main__":
    main()
