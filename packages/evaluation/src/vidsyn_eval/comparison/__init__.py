"""`compare`: the scores of several runs under one protocol, and their paired differences from the first."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from drivegaze.utils.arguments import check_argument_types, check_type
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import PathLike
from vidsyn_eval.comparison.saliency import compare_saliency_runs
from vidsyn_eval.metrics.intervals import Score
from vidsyn_eval.report.comparison_csv import format_comparison_csv
from vidsyn_eval.report.publication_tables import LATEX, MARKDOWN, Markup, format_video_comparison
from vidsyn_eval.report.saliency_comparison import format_saliency_comparison
from vidsyn_eval.saliency.saved_run import SaliencyScores
from vidsyn_eval.saved_scores import Scores
from vidsyn_eval.settings import Settings
lazy from vidsyn_eval.comparison.videos import compare_video_runs

type _Run = PathLike | Scores | SaliencyScores


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        runs: The `Scores` or `SaliencyScores` of each run, by run name. The first run is the baseline. The scores of
            saliency runs cover only the frames that all runs have.
        differences: For each later run, its score minus the baseline's for every metric that both have, with the
            paired 95% interval.
        notes: The frame rate or the frames on which the runs were scored, and what was excluded from the comparison.
    """

    runs: dict[str, Any]
    differences: dict[str, dict[str, Score]]
    notes: Sequence[str] = ()

    def markdown(self) -> str:
        """Return the tables of headline metrics, all metrics and paired differences as Markdown."""
        return self._format_tables(MARKDOWN)

    def latex(self) -> str:
        """Return the same tables as LaTeX, which requires the package booktabs."""
        return self._format_tables(LATEX)

    def csv(self) -> str:
        """Return every score and difference at full precision, as the CSV that `data_specs/scores.md` specifies."""
        return format_comparison_csv(self.runs, self.differences)

    def _format_tables(self, markup: Markup) -> str:
        is_saliency = isinstance(next(iter(self.runs.values())), SaliencyScores)
        format_tables = format_saliency_comparison if is_saliency else format_video_comparison
        return format_tables(self.runs, self.differences, self.notes, markup)


@check_argument_types
def compare(
    runs: Sequence[PathLike | Scores | SaliencyScores],
    *,
    names: Sequence[str] | None = None,
    real: PathLike | None = None,
    gaze: PathLike | None = None,
    prompts: PathLike | Sequence[PathLike] | None = None,
    boxes: PathLike | None = None,
    settings: Settings | None = None,
    by: Sequence[str] = (),
) -> Comparison:
    """Compare video runs on the same clips and prompts, or saliency runs on the frames that all of them have.

    Runs of different kinds, datasets or protocols raise `InputError`. `real`, `gaze`, `prompts`, `boxes` and `settings`
    apply only to video runs, and `by` only to saliency runs.

    Args:
        runs: Two or more runs, starting with the baseline. A video run is a directory of videos, a JSON file from
            `all --save`, or the result of `evaluate`. Directories are scored at one size, frame rate and frame count.
            A saliency run is a Parquet file from `saliency --save`, or the result of `score_saliency`.
        names: A distinct name for each run. The default is the name of its directory or file.
        real: The real clips, as in `evaluate`. The default is the `real/` directory of the first run that has the
            scored size.
        gaze: The gaze, as in `evaluate`.
        prompts: One prompts table for all directories that have no manifest, or one table for each directory.
        boxes: The entity judge's regions, as in `evaluate`.
        settings: The settings for scoring directories. The default is `Settings()`.
        by: The annotations to break the scores and differences down by, as in `SaliencySettings`. By default there is
            no breakdown.

    Returns:
        The scores of each run, and the paired differences from the baseline.
    """
    if (run_count := 1 if isinstance(runs, Scores | SaliencyScores) else len(runs)) < 2:
        raise InputError(f"`runs` must have two or more directories of videos or saved runs, got {run_count}.")
    for index, run in enumerate(runs):
        check_type(f"runs[{index}]", run, _Run)
    runs_by_name: dict[str, Any] = dict(zip(_resolve_names(runs, names or ()), runs, strict=True))
    settings = settings or Settings()
    if not any(map(_is_saliency_run, runs)):
        if by:
            raise InputError("--by applies only to files from `saliency --save`, but the runs are video runs.")
        return Comparison(*compare_video_runs(runs_by_name, real, gaze, prompts, boxes, settings))
    if other_runs := [run.name if isinstance(run, Scores) else run for run in runs if not _is_saliency_run(run)]:
        raise InputError(
            f"Saliency runs can be compared only with each other, got {format_truncated_list(other_runs)}. "
            "Save each attention model's scores with `vidsyn-eval saliency PREDICTIONS --save FILE.parquet`."
        )
    video_options = {"real": real, "gaze": gaze, "prompts": prompts, "boxes": boxes}
    provided = [name for name, value in video_options.items() if value]
    provided += [field.name for field in fields(settings) if getattr(settings, field.name) != field.default]
    if provided:
        options = ", ".join(f"--{name.replace('_', '-')}" for name in provided)
        raise InputError(f"Saliency runs are already scored, so the options for videos do not apply, got {options}.")
    scores = {
        name: run if isinstance(run, SaliencyScores) else SaliencyScores.load(run) for name, run in runs_by_name.items()
    }
    return Comparison(*compare_saliency_runs(scores, by))


def _is_saliency_run(run: _Run) -> bool:
    if isinstance(run, Scores | SaliencyScores):
        return isinstance(run, SaliencyScores)
    return Path(run).suffix.lower() == ".parquet"


def _resolve_names(runs: Sequence[_Run], provided_names: Sequence[str]) -> list[str]:
    """Return `provided_names`, else the runs' base names if those are distinct, else their paths."""

    def get_base_name(run: _Run) -> str:
        if isinstance(run, Scores | SaliencyScores):
            return run.name
        return Path(run).stem if Path(run).suffix.lower() in (".json", ".parquet") else Path(run).resolve().name

    paths = [run.name if isinstance(run, Scores | SaliencyScores) else str(run) for run in runs]
    for names in [list(provided_names)] if provided_names else [list(map(get_base_name, runs)), paths]:
        if len(set(names)) == len(names) == len(runs):
            return names
    raise InputError(f"The {len(runs)} runs need distinct names, got {names}. Specify --name once for each, in order.")
