"""The scores of a run and their JSON file, which suffices for a paired comparison but has no pixels or features."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.errors import InputError, format_validation_error
from drivegaze.utils.files import PathLike, check_file_size, write_text
from vidsyn_eval.inputs.videos import Video, VideoIdentity
from vidsyn_eval.metrics.intervals import Jackknife, Score
from vidsyn_eval.output_files import SAVED_RUN_FILE
from vidsyn_eval.scorers.aggregation import MetricResult


class ScoredVideo(BaseModel):
    """The results of one video. `data_specs/saved-run.md` defines the fields."""

    video: str
    clip: str
    start_frame: int
    prompt: str
    group: str | None
    values: dict[str, float]
    verdicts: dict[str, str] = {}
    """The entity judge's class for the video (`entity`) and for its source (`entity_source`)."""
    is_frozen: bool = False

    @property
    def identity(self) -> VideoIdentity:
        return VideoIdentity(self.clip, self.start_frame, self.prompt)


class MissingMetric(BaseModel):
    """Why a metric was not computed: either its model failed, or the inputs do not provide what it requires."""

    reason: str
    model_failed: bool


class SavedRun(BaseModel):
    """The schema of the file that `--save` writes."""

    model_config = ConfigDict(allow_inf_nan=False)

    vidsyn_eval_run: Literal[1]
    name: str
    scores: dict[str, Score]
    videos: list[ScoredVideo]
    jackknives: dict[str, Jackknife]
    missing: dict[str, MissingMetric] = {}

    @model_validator(mode="after")
    def _validate_scores(self) -> SavedRun:
        if not self.scores or set(self.scores) != set(self.jackknives):
            raise ValueError("scores and jackknives must have the same metrics")
        for metric, score in self.scores.items():
            if {"counts", "frames", "size"} - set(protocol := score.protocol):
                raise ValueError(f"the protocol of {metric} must have counts, frames and size")
            if not (isinstance(protocol["frames"], int) and isinstance(protocol.get("fps", 0), int | float)):
                raise ValueError(f"frames and fps in the protocol of {metric} must be numbers")
        return self


class Scores(dict[str, Score]):
    """The scores of one run, by metric name. `evaluate` and `Scores.load` return it.

    Attributes:
        name: The name of the videos' directory.
        videos: A `ScoredVideo` for each video, whose `values` are that video's scores by metric.
        jackknives: The leave-one-clip-out values of each metric, from which `compare` computes paired intervals.
        missing: For each metric that has no score, the `reason` and whether its `model_failed`.
    """

    def __init__(self, run: SavedRun) -> None:
        super().__init__(run.scores)
        self._run, self.name, self.videos = run, run.name, run.videos
        self.jackknives, self.missing = run.jackknives, run.missing

    @classmethod
    def from_results(
        cls, name: str, videos: Sequence[Video], results: Mapping[str, MetricResult], missing: dict[str, MissingMetric]
    ) -> Scores:
        """Assemble the scorers' `results`, by metric, for `videos`."""
        entries = [_collect_video_results(video, results) for video in videos]
        scores = {metric: result.score for metric, result in results.items()}
        jackknives = {metric: result.jackknife for metric, result in results.items()}
        contents = {"scores": scores, "videos": entries, "jackknives": jackknives, "missing": missing}
        return cls(SavedRun.model_validate({"vidsyn_eval_run": 1, "name": name, **contents}))

    @classmethod
    @check_argument_types
    def load(cls, path: PathLike) -> Scores:
        """Read the JSON file at `path`, which `save` or `vidsyn-eval all --save` wrote."""
        content = check_file_size(Path(path), 2000, "a saved run").read_bytes()
        try:
            return cls(SavedRun.model_validate_json(content.removeprefix(b"\xef\xbb\xbf")))
        except ValidationError as error:
            raise InputError(
                f"{path} is not a saved run ({format_validation_error(error)}). "
                "Create one with `vidsyn-eval all VIDEOS --save FILE.json`."
            ) from None

    @check_argument_types
    def save(self, path: PathLike) -> None:
        """Write the run to `path`, which must end in .json. An existing file is replaced only if it is a saved run."""
        SAVED_RUN_FILE.check_path(Path(path))
        write_text(Path(path), json.dumps(self._run.model_dump(), allow_nan=False) + "\n")

    @property
    def frame_count(self) -> int:
        """The number of frames scored in each video. FVD and KVD may use fewer if the real clips have a lower fps."""
        return max(score.protocol["frames"] for score in self.values())

    @property
    def fps(self) -> float | None:
        """The rate of the scored frames, or None for a saved run that does not record it."""
        return max(score.protocol.get("fps", 0) for score in self.values()) or None

    @property
    def failed_metrics(self) -> list[str]:
        """The missing metrics whose model could not be loaded or run."""
        return [name for name, metric in self.missing.items() if metric.model_failed]

    def exclude_metrics(self, metrics: Collection[str]) -> Scores:
        """Return a copy without the scores of `metrics`."""
        scores = {name: score for name, score in self.items() if name not in metrics}
        jackknives = {name: self.jackknives[name] for name in scores}
        return Scores(self._run.model_copy(update={"scores": scores, "jackknives": jackknives}))

    def describe_missing(self) -> list[str]:
        """Return one message for each distinct reason in `missing`, with the metrics that it applies to."""
        names_by_reason = defaultdict(list)
        for name, metric in self.missing.items():
            names_by_reason[metric.reason].append(name)
        return [f"Not scored ({', '.join(names)}): {reason}" for reason, names in names_by_reason.items()]


def _collect_video_results(video: Video, results: Mapping[str, MetricResult]) -> ScoredVideo:
    name, (clip, start_frame, prompt) = video.name, video.identity
    labels = {metric: result.labels[name] for metric, result in results.items() if name in result.labels}
    return ScoredVideo(
        video=name,
        clip=clip,
        start_frame=start_frame,
        prompt=prompt,
        group=video.metadata.group,
        values={metric: result.by_video[name] for metric, result in results.items() if name in result.by_video},
        verdicts={metric: label for metric, label in labels.items() if metric != "tempc"},
        is_frozen="tempc" in labels,
    )
