"""`drivegaze report`: a self-contained HTML page on the quality of a dataset's gaze."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from drivegaze.dataset import schema
from drivegaze.dataset.reader import Dataset
from drivegaze.report import analysis, sample_statistics
from drivegaze.report.analysis import QualityReport
from drivegaze.report.map_analysis import MapReport, analyze_maps
from drivegaze.report.map_page import get_map_variables
from drivegaze.report.object_analysis import summarize_map_objects, summarize_sample_objects
from drivegaze.report.quality import TrialTable
from drivegaze.report.quality_page import get_quality_variables
from drivegaze.report.templating import render_page
from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import PathLike, write_text
from drivegaze.utils.workers import WorkerPool

_GENERATOR_TAG = b'<meta name="generator" content="drivegaze report">'


@check_argument_types
def write_report(
    dataset: PathLike,
    out: PathLike,
    *,
    seed: int = 0,
    roots: Mapping[str, PathLike] | None = None,
    workers: int | None = None,
) -> QualityReport | MapReport:
    """Write an HTML report on a dataset's data loss, precision, agreement between subjects and center bias.

    For a dataset without samples of individual subjects, it covers the spread and center bias of the maps instead.
    If the dataset has boxes, it also covers the gaze on objects by category and accident type.
    The page needs no other file and no network. It contains up to 20 video frames, and the subjects' names if the
    dataset stores them.

    Args:
        dataset: The dataset directory.
        out: The `.html` file to write. An existing file is replaced only if it is an earlier report.
        seed: The non-negative seed for the points that give the chance level of agreement, for the clips whose maps
            are read, and for the bootstrap. The default is 0.
        roots: The current directories of videos that have moved, by root name, as for `drivegaze.open`.
        workers: The number of worker processes. The default is one per CPU core.

    Returns:
        The numbers that the page shows: a `MapReport` for a dataset without samples of individual subjects.
    """
    opened_dataset, output_path = Dataset(dataset, roots=roots), Path(out)
    _check_output_path(output_path)
    if seed < 0:
        raise InputError(f"--seed must be >= 0, got {seed}.")
    if not any(clip.has_viewers or clip.has_gaze for clip in opened_dataset):
        raise InputError(f"{dataset} has neither gaze samples nor gaze maps. Import it with its gaze maps.")
    has_viewers = any(clip.has_viewers for clip in opened_dataset)
    with WorkerPool(workers) as pool:
        report, html = (_render_quality_page if has_viewers else _render_map_page)(opened_dataset, seed, pool)
    write_text(output_path, html)
    return report


def _render_quality_page(dataset: Dataset, seed: int, pool: WorkerPool) -> tuple[QualityReport, str]:
    clips = list(dataset)
    statistics = sample_statistics.compute_sample_statistics(clips, seed, pool)
    trials = TrialTable(dataset.read_table(schema.RECORDINGS_FILE), clips, statistics)
    report = analysis.analyze_quality(trials, clips, statistics)
    if any(clip.has_boxes for clip in clips):
        report = replace(report, objects=summarize_sample_objects(dataset, seed, pool.count))
    variables = get_quality_variables(dataset, report, statistics.density)
    return report, render_page("page.html", dataset, report=report, seed=seed, **variables)


def _render_map_page(dataset: Dataset, seed: int, pool: WorkerPool) -> tuple[MapReport, str]:
    report = analyze_maps([clip for clip in dataset if clip.has_gaze], seed, pool)
    if any(clip.has_boxes for clip in dataset):
        report = replace(report, objects=summarize_map_objects(dataset, report.clips, seed, pool.count))
    return report, render_page("maps.html", dataset, report=report, seed=seed, **get_map_variables(dataset, report))


def _check_output_path(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must be a file name that ends in .html, got {path}.")
    if path.is_symlink() or (path.exists() and not _is_earlier_report(path)):
        raise InputError(f"{path} exists, and `drivegaze report` did not write it. Specify another --out.")


def _is_earlier_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(200)
