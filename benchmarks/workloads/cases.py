"""The benchmark cases. Each job runs in the study's directory, and may read the output of its dependencies there."""

from collections.abc import Sequence
from typing import NamedTuple


class BenchmarkCase(NamedTuple):
    """One row of the results. A job is a command line, or a function of this package as MODULE:NAME."""

    name: str
    job: str
    baseline_name: str = ""
    baseline_job: str = ""
    dependencies: Sequence[str] = ("build-maps",)
    check_job: str = ""
    """A job that fails unless `job` and `baseline_job` produced the same output."""


_BUILD_OPTIONS = "--clips clips --playlists playlists.csv --annotations annotations.csv"
_BASELINE_SCRIPT = "baseline_gaze_maps . baseline {width} {height} {workers}"
_OVERLAY_CLIPS = "clip0000 clip0001"
_GENERATION_OPTIONS = "--limit 4 --prompt 'a truck turns, resulting in that the ego-car hits a truck'"
_EVALUATION_OPTIONS = (
    "--real dataset --gaze dataset --features dinov2 --detector detr --detector-size 360 --cache features"
)

CASES = [
    BenchmarkCase("demo", "drivegaze demo demo --clips 2 --subjects 3 --size {width}x{height}", dependencies=()),
    BenchmarkCase("inspect", "drivegaze inspect logs/1-0.tsv", dependencies=()),
    BenchmarkCase("read_log()", "calls:read_logs", "pandas", "baselines:read_logs", dependencies=()),
    BenchmarkCase(
        "build-maps",
        f"drivegaze build-maps logs --out dataset {_BUILD_OPTIONS}",
        "baseline script",
        _BASELINE_SCRIPT,
        dependencies=(),
        check_job="calls:check_maps_match",
    ),
    BenchmarkCase("build_maps()", "calls:build_dataset", dependencies=()),
    BenchmarkCase(
        "build-maps --no-maps",
        f"drivegaze build-maps logs --out without-maps {_BUILD_OPTIONS} --no-maps",
        "lower bound, Arrow's parser",
        "baselines:parse_logs",
        dependencies=(),
    ),
    BenchmarkCase("remove", "drivegaze remove without-maps S001", dependencies=["build-maps --no-maps"]),
    BenchmarkCase(
        "report", "drivegaze report dataset --out report.html", "lower bound, reading Parquet", "baselines:read_parquet"
    ),
    BenchmarkCase(
        "validate", "drivegaze validate dataset", "lower bound, reading the files", "baselines:read_validation_inputs"
    ),
    BenchmarkCase(
        "overlay",
        f"drivegaze overlay dataset {_OVERLAY_CLIPS} --out overlays",
        "lower bound, x264",
        f"baselines:encode_clips veryfast {_OVERLAY_CLIPS}",
    ),
    BenchmarkCase("plan", "drivegaze plan --clips clips --out plan --size {width}x{height}", dependencies=()),
    BenchmarkCase(
        "import videos",
        "drivegaze import videos clips --annotations annotations.csv --out imported",
        "lower bound, demuxing",
        "baselines:read_video_packets",
        dependencies=(),
    ),
    BenchmarkCase(
        "export",
        "drivegaze export dataset --out maps --size 320x180",
        "OpenCV on the PNG maps",
        "baselines:resize_maps",
    ),
    BenchmarkCase(
        "pack", "drivegaze pack dataset --out pack", "lower bound, FFmpeg and libjpeg", "baselines:convert_to_jpeg"
    ),
    BenchmarkCase("clip.maps()", "calls:load_maps", "OpenCV on the PNG maps", "baselines:load_maps"),
    BenchmarkCase("clip.frames()", "calls:load_frames", "decord", "baselines:load_frames"),
    BenchmarkCase("GazeClips", "loaders:load_with_gaze_clips dataset", "decord and PIL", "loaders:load_with_baseline"),
    BenchmarkCase(
        "GazeClips of a pack",
        "loaders:load_with_gaze_clips pack",
        "decord and PIL",
        "loaders:load_with_baseline",
        dependencies=["pack"],
    ),
    BenchmarkCase("saliency", "vidsyn-eval saliency maps --gaze dataset", dependencies=["export"]),
    BenchmarkCase("saliency metrics", "attention:time_vidsyn_eval", "pysaliency", "attention:time_pysaliency"),
    BenchmarkCase("writing frame scores", "calls:write_scores"),
    BenchmarkCase(
        "anticipation",
        "vidsyn-eval anticipation scores.csv --dataset dataset --window 8",
        dependencies=["writing frame scores"],
    ),
    BenchmarkCase("train", "vidsyn train dataset --out run --preset miniature --steps 2"),
    BenchmarkCase("edit", f"vidsyn edit run dataset --out edits {_GENERATION_OPTIONS}", dependencies=["train"]),
    BenchmarkCase("n2a", f"vidsyn n2a run dataset --out accidents {_GENERATION_OPTIONS}", dependencies=["train"]),
    BenchmarkCase("t2v", f"vidsyn t2v run --out generated {_GENERATION_OPTIONS}", dependencies=["train"]),
    BenchmarkCase("vidsyn export", "vidsyn export run --out model", dependencies=["train"]),
    BenchmarkCase(
        "import n2a",
        "drivegaze import n2a accidents --unverified --annotations dataset --out pairs",
        dependencies=["n2a"],
    ),
    BenchmarkCase("differences", "vidsyn-eval differences accidents --out differences", dependencies=["n2a"]),
    BenchmarkCase("all", f"vidsyn-eval all edits {_EVALUATION_OPTIONS} --save scores.json", dependencies=["edit"]),
    BenchmarkCase(
        "all, from the cache", f"vidsyn-eval all edits {_EVALUATION_OPTIONS} --report scores.html", dependencies=["all"]
    ),
    BenchmarkCase("compare", "vidsyn-eval compare scores.json scores.json --name a --name b", dependencies=["all"]),
]
