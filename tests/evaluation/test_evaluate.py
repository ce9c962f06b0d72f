"""End-to-end evaluations through `evaluate` and the commands."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import transformers
from transformers.models.grounding_dino.modeling_grounding_dino import GroundingDinoConvEncoder

from drivegaze.formats.manifest import GENERATED_VIDEO_CRF
from drivegaze.utils.errors import InputError
from drivegaze.video import read_frames, write_video
from helpers.evaluation_fixtures import (
    PROMPT,
    make_gaze_map,
    patch_class_detector,
    run_eval_command,
    write_frame_directory,
    write_manifest,
    write_prompts,
    write_videos,
)
from vidsyn_eval import SaliencySettings, Settings, compare, evaluate
from vidsyn_eval.models.detectors import Detector
from vidsyn_eval.models.model_loading import suppress_library_logs
from vidsyn_eval.report.text import format_table

AFD_METRICS = [
    rule + suffix for rule in ("afd", "afd_strict") for suffix in ("", "_chance", "_source", "_above_chance")
]
BACKGROUND_METRICS = ["background_psnr", "background_ssim", "region_area"]
ENTITY_METRICS = ["entity", "entity_source", "entity_gain"]
DIRECTION_METRICS = ["direction", "direction_source", "direction_gain", "frame_accuracy", "frame_accuracy_source"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Three edits in `out`, their gaze in `gaze`, and their sources and three other clips in `real`."""
    root = tmp_path_factory.mktemp("run")
    write_videos(root / "real", [10, 11, 12, 13, 14, 15], count=14, size=(64, 96))
    entries = []
    for seed in range(3):
        write_frame_directory(root / "gaze" / f"v{seed}" / "maps", [make_gaze_map(0.2 + 0.3 * seed, 0.5)] * 10)
        source = {"source": str(root / "real" / f"v1{seed}.mp4"), "source_frames": list(range(2, 12))}
        metadata = {"seen_in_training": seed == 0, "source_prompt": "ego-car hits a car", "group": "V2P"}
        entries.append({"video": f"v{seed}.mp4"} | metadata | source)
    write_manifest(write_videos(root / "out", range(3)), entries)
    return root


@pytest.fixture
def options(workspace, tiny_dinov2, tiny_clip, tiny_grounding_dino):
    return {
        "fvd": ["--real", workspace / "real", "--features", "dinov2", "--feature-weights", tiny_dinov2],
        "clip": ["--clip-model", tiny_clip],
        "tempc": ["--clip-model", tiny_clip],
        "afd": ["--gaze", workspace / "gaze", "--detector", tiny_grounding_dino, "--detector-size", 32],
        "background": ["--region", "frame"],
        "direction": ["--clip-model", tiny_clip],
        "entity": ["--judge-model", tiny_clip, "--judge-region", "frame"],
    }


def run_in_subprocess(code, *arguments):
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


def test_all_matches_the_single_metric_commands_and_the_spec(workspace, options):
    arguments = [word for name in ("fvd", "clip", "afd", "background", "entity") for word in options[name]]
    result = run_eval_command("all", workspace / "out", "--json", *arguments)
    combined, separate = json.loads(result.stdout, parse_constant=pytest.fail), {}
    for name, command_options in options.items():
        separate |= json.loads(
            run_eval_command(
                name, workspace / "out", "--json", "--batch-size", 3, "--no-cache", *command_options
            ).stdout
        )
    distances = ["fd_dinov2", "fd_dinov2_matched", "fd_dinov2_floor", "kd_dinov2"]
    assert (
        list(combined)
        == list(separate)
        == [
            *distances,
            "clip",
            "tempc",
            "motion",
            *AFD_METRICS,
            *BACKGROUND_METRICS,
            *DIRECTION_METRICS,
            *ENTITY_METRICS,
        ]
    )
    documented_names = re.findall(
        r"`(\w+)`", (Path(__file__).parents[2] / "data_specs" / "scores.md").read_text("utf-8")
    )
    for name, score in combined.items():
        assert list(score) == ["value", "low", "high", "n", "protocol"]
        assert score["low"] <= score["value"] <= score["high"]
        assert score["value"] == pytest.approx(separate[name]["value"], rel=1e-4, abs=1e-4)
        assert {name, *score["protocol"], *score["protocol"]["counts"]} <= set(documented_names)
        for protocol in score["protocol"], separate[name]["protocol"]:
            protocol.pop("breakdowns", None)
        assert (score["n"], score["protocol"]) == (3, separate[name]["protocol"])


def test_grounding_dino_backbone_runs_once_for_all_queries(workspace, tiny_grounding_dino, monkeypatch):
    calls, batch_sizes = [], []
    detect_queries, encode_images = Detector.detect_queries, GroundingDinoConvEncoder.forward

    def detect_and_record(detector, frames, queries):
        calls.append((detector, frames, queries, detect_queries(detector, frames, queries)))
        return calls[-1][-1]

    def encode_and_record(encoder, pixels, *arguments, **keywords):
        batch_sizes.append(len(pixels))
        return encode_images(encoder, pixels, *arguments, **keywords)

    monkeypatch.setattr(Detector, "detect_queries", detect_and_record)
    monkeypatch.setattr(GroundingDinoConvEncoder, "forward", encode_and_record)
    settings = Settings(detector=tiny_grounding_dino, detector_size=32, frames=2)
    evaluate(workspace / "out", ["afd"], gaze=workspace / "gaze", settings=settings)
    assert len(calls) == 6 and sum(batch_sizes) == 6 * 2, "each frame of three edits and their sources is encoded once"
    detector, frames, queries, results = calls[1]
    assert len(set(queries)) > 1
    for query, actual in zip(queries, results, strict=True):
        assert len(actual["boxes"])
        np.testing.assert_equal(actual, detect_queries(detector, frames, [query])[0])


TWO_PROCESS_SCRIPT = """
import os, sys, torch
from drivegaze.utils.errors import InputError
from vidsyn_eval import Settings, evaluate
from vidsyn_eval.__main__ import main
from vidsyn_eval.inputs.windows import VideoWindow

rank, read_window = os.environ["RANK"], VideoWindow.read

def read_or_fail(window):
    if rank == "1":
        raise InputError("The video is corrupt.")
    return read_window(window)

def read_and_record(window):
    with open(f"decoded-{rank}", "a") as file:
        print(window.path.stem, file=file)
    return read_window(window)

VideoWindow.read = read_or_fail
try:
    evaluate(sys.argv[2], ["background"], settings=Settings(region="frame", cache=False), distributed=True)
except InputError as error:
    with open(f"error-{rank}", "w") as file:
        file.write(str(error))
VideoWindow.read = read_and_record
try:
    main()
finally:
    assert not torch.distributed.is_initialized()
"""


def test_two_processes_share_errors_and_match_one_process(workspace, options, tmp_path):
    arguments = ["all", workspace / "out", "--json", "--no-cache", "--save", tmp_path / "scores.json"]
    arguments += [word for name in ("clip", "background", "entity") for word in options[name]]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python"]
    command = list(map(str, [*launch, sys.executable, "-c", TWO_PROCESS_SCRIPT, *arguments]))
    environment = os.environ | {"ACCELERATE_USE_CPU": "true"}
    result = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and (tmp_path / "scores.json").is_file(), result.stderr
    assert (tmp_path / "error-0").read_text() == "Process 1 failed: The video is corrupt."
    assert (tmp_path / "error-1").read_text() == "The video is corrupt."
    decoded = [set((tmp_path / f"decoded-{rank}").read_text().split()) for rank in (0, 1)]
    assert decoded == [{"v10", "v0", "v12", "v2"}, {"v11", "v1"}]
    assert result.stderr.count("afd needs `gaze`") == 1
    actual, expected = json.loads(result.stdout), json.loads(run_eval_command(*arguments).stdout)
    assert list(actual) == list(expected)
    for name, score in expected.items():
        for key in "value", "low", "high", "n":
            assert actual[name][key] == pytest.approx(score[key], rel=1e-5, abs=1e-5)


def test_all_decodes_videos_and_loads_models_only_once(workspace, options, monkeypatch, tmp_path):
    calls, load = Counter(), transformers.PreTrainedModel.from_pretrained.__func__

    def read_and_count(path, *arguments):
        calls[path.parent.name, path.name] += 1
        return read_frames(path, *arguments)

    def load_and_count(cls, name, *arguments, **keywords):
        calls[name] += 1
        return load(cls, name, *arguments, **keywords)

    monkeypatch.setattr("vidsyn_eval.inputs.windows.read_frames", read_and_count)
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", classmethod(load_and_count))
    judge = str(shutil.copytree(options["clip"][-1], tmp_path / "judge"))
    arguments = ["all", workspace / "out", *options["fvd"], *options["clip"], *options["afd"], "--judge-model", judge]
    table = run_eval_command(*arguments, "--batch-size", 10).stdout
    keys = [("out", f"v{seed}.mp4") for seed in range(3)]
    keys += [options["fvd"][-1], options["clip"][-1], options["afd"][3]]
    assert [calls[key] for key in [*keys, judge]] == [1] * 7
    assert re.search(r"^afd_strict_chance +[\d.]+ +[\d.]+ to [\d.]+ +3 .* at 48x32", table, re.MULTILINE)
    assert "The model was trained on the source of 1 video." in table
    assert table.count("Afd is affordance") == table.count("TempC is temporal consistency") == 1
    assert calls["real", "v10.mp4"] == 2  # one window as a source, and another as a real clip
    calls.clear()
    assert run_eval_command(*arguments).stdout == table
    assert not calls


def test_fvd_is_zero_against_itself_and_positive_against_other_clips(workspace, tiny_i3d, capsys):
    settings = Settings(feature_weights=tiny_i3d)
    assert evaluate(workspace / "out", ["fvd"], real=workspace / "out", settings=settings)["fvd"].value < 1e-12
    score = evaluate(workspace / "out", ["fvd"], real=workspace / "real", settings=settings)["fvd"]
    assert score.value > 1e-3
    assert score.protocol["real_size"].startswith("48x32")
    assert "With 3 generated and 6 real videos, fvd is biased" in capsys.readouterr().err


def test_real_windows_are_compressed_like_vidsyn_output(workspace, tmp_path, tiny_i3d):
    for path in (workspace / "real").iterdir():
        write_video(tmp_path / path.name, read_frames(path, range(10), (32, 48)), 30, crf=GENERATED_VIDEO_CRF)
    settings = Settings(feature_weights=tiny_i3d)
    assert evaluate(tmp_path, ["fvd"], real=workspace / "real", settings=settings)["fvd"].value > 1e-9
    write_manifest(tmp_path, [{"video": path.name} for path in (workspace / "real").iterdir()])
    assert evaluate(tmp_path, ["fvd"], real=workspace / "real", settings=settings)["fvd"].value < 1e-12
    write_manifest(
        tmp_path, [{"video": f"v1{index}.mp4", "region": {"origin": "box", "masks": "m"}} for index in range(2)]
    )
    local = evaluate(tmp_path, ["fvd"], real=workspace / "real", settings=settings)["fvd"]
    assert local.protocol["real_compression"] == "none added"
    assert local.protocol["counts"]["videos_from_real_clips"] == 2  # matched by content, without provenance


def test_protocol_real_windows_are_used_unchanged_and_other_subdirectories_are_ignored(tmp_path, tiny_i3d):
    """The real windows here are copies of the videos, which have two sizes."""
    entries = [{"video": f"v{index}.mp4", "protocol": "aedit", "clip_id": f"c{index // 2}"} for index in range(8)]
    for directory in tmp_path, tmp_path / "real":
        write_videos(write_videos(directory, range(7)), [7], size=(64, 96))
    write_videos(tmp_path / "previews", [20])
    write_frame_directory(tmp_path / "masks" / "v0", [make_gaze_map(0.5, 0.5)] * 10)
    write_manifest(tmp_path, entries)
    for size, real in (None, None), ((32, 48), None), ((32, 48), tmp_path / "real"), (None, tmp_path):
        scores = evaluate(tmp_path, ["fvd"], real=real, settings=Settings(feature_weights=tiny_i3d, size=size))
        assert scores["fvd"].value < 1e-12 and (scores["fvd"].n, scores["fvd"].protocol["counts"]["real"]) == (8, 8)
        assert abs(scores["kvd"].value) < 1e-9  # it would be negative if pairs from one clip were included
    assert scores["fvd_floor"].value > 1e-4 and scores["fvd_floor"].n == scores["fvd_matched"].n == 4
    assert scores["fvd_matched"].value == pytest.approx(scores["fvd_floor"].value)  # real videos score the floor
    assert "FVD favors editors that change little, because the real set contains the source of 8" in format_table(
        scores
    )
    assert "too few real windows for a floor with 8 videos per side, so it uses 4" in format_table(scores)


def test_prompt_without_a_road_user_is_excluded_from_afd(workspace, tmp_path, tiny_detr, capsys):
    table = write_prompts(tmp_path / "prompts.csv", [{"video": "v1", "prompt": "ego-car is out of control"}])
    settings = Settings(detector=tiny_detr)
    score = evaluate(workspace / "out", ["afd"], gaze=workspace / "gaze", prompts=table, settings=settings)["afd"]
    assert (score.n, score.protocol["counts"]["videos_without_entity"]) == (2, 1)
    assert "v1.mp4" in capsys.readouterr().err


def test_afd_matches_precomputed_hit_counts(tmp_path, tiny_detr, monkeypatch, capsys):
    def make_column_frames(columns):
        return [np.tile(np.uint8(255) * (np.arange(10) == column), (10, 1)) for column in columns]

    def detect_white_columns(_, frames, query):
        """Detect a person in the white column, and always a car at the far right."""
        detections = [[(x / 10, 0) for x in np.flatnonzero(frame[0, :, 0])] + [(0.8, 2)] for frame in frames]
        left, labels = np.concatenate(detections).T
        boxes, counts = (
            np.column_stack([left, 0 * left, left + 0.1, 0 * left + 1]),
            np.array(list(map(len, detections))),
        )
        return {"boxes": boxes, "scores": np.ones(len(boxes)), "labels": labels.astype(int), "counts": counts}

    patch_class_detector(monkeypatch, detect_white_columns)
    cases = {  # per frame: the white column in the video, that in its source, and the gaze column; None means absent
        "a": ([1, 1, 1, 5], [1, None, None, None], [1, 1, 1, 1]),
        "b": ([8, 1, 1, 1], [None] * 4, [8, 8, None, None]),
        "c": ([1] * 4, [1] * 4, [None] * 4),
    }
    entries = []
    for name, (video_columns, source_columns, gaze_columns) in cases.items():
        write_frame_directory(tmp_path / "out" / name, make_column_frames(video_columns))
        write_frame_directory(
            tmp_path / name / "maps", [make_gaze_map(9 if x is None else x / 10 + 0.05, 0.5) for x in gaze_columns]
        )
        source = write_frame_directory(tmp_path / "sources" / name, make_column_frames(source_columns))
        entry = {"video": name, "prompt": "a car hits a pedestrian", "entity": "pedestrian", "group": name.upper()}
        region = {"origin": "gaze" if name == "b" else "box", "masks": "masks"}
        entries.append(entry | {"source": str(source), "source_frames": [0, 1, 2, 3], "region": region})
    videos = write_manifest(tmp_path / "out", entries)
    scores = evaluate(videos, ["afd"], gaze=tmp_path, settings=Settings(detector=tiny_detr))
    assert [scores[name].value * 6 / 100 for name in AFD_METRICS] == pytest.approx([5, 5, 3, 0, 4, 3, 1, 1], abs=1e-9)
    groups = {name: scores[name].protocol["breakdowns"]["group"] for name in AFD_METRICS[4:]}
    assert [[breakdown[group]["value"] for breakdown in groups.values()] for group in "AB"] == [
        [75, 0, 25, 75],
        [50, 75, 0, -25],
    ]
    assert scores["afd"].protocol["counts"]["regions_from_gaze"] == 1
    # Without either clip, the remaining one has no other clip's gaze for its chance level.
    assert scores.jackknives["afd"].left_out and not scores.jackknives["afd_chance"].left_out
    table = format_table(scores)
    assert "Afd is circular for 1 video" in table and re.search(r"^B +1 +50.0 \(", table, re.MULTILINE)
    counts = scores["afd"].protocol["counts"]
    assert [counts[key] for key in ("frames_checked", "frames_without_gaze", "videos_without_gaze")] == [6, 6, 1]
    assert scores["afd"].n == 2
    assert re.search(r"Excluded 1 video from Afd, with no gaze.*out.c\.", capsys.readouterr().err)


def test_single_video_without_a_source_gets_only_the_supported_metrics(
    workspace, tmp_path, tiny_clip, tiny_detr, capsys
):
    table = write_prompts(tmp_path / "prompts.csv", [{"video": "v0", "prompt": PROMPT}])
    settings = Settings(clip_model=tiny_clip, detector=tiny_detr)
    scores = evaluate(workspace / "out" / "v0.mp4", gaze=workspace / "gaze", prompts=table, settings=settings)
    assert list(scores) == ["clip", "tempc", "motion", "afd", "afd_strict"]
    assert (scores["clip"].low, scores["clip"].high) == (None, None)
    assert "Afd has no chance level" in capsys.readouterr().err
    write_prompts(table, [{"video": "v0", "prompt": PROMPT, "entity": "guardrail"}])
    with pytest.raises(InputError, match=r"v0.mp4: .* no class for 'guardrail'"):
        evaluate(
            workspace / "out", gaze=workspace / "gaze", prompts=table, settings=replace(settings, clip_model="/absent")
        )


@pytest.mark.parametrize(
    "setting", [{"features": "vgg"}, {"frames": 0}, {"batch_size": 0}, {"detector_size": 8}, {"region": "sky"}]
)
def test_invalid_setting_error_names_the_option(setting):
    with pytest.raises(InputError, match=f"--{next(iter(setting)).replace('_', '-')} must be"):
        Settings(**setting)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Settings(frames="16"), "`frames` must be an integer or None, got str '16'"),
        (lambda: SaliencySettings(size="32x32"), "`size` must be a sequence or None, got str"),
        (lambda: evaluate("edits", settings={"frames": 16}), "`settings` must be of type Settings or None, got dict"),
        (
            lambda: compare(["edits", 2]),
            r"`runs\[1\]` must be a string or a path or of type Scores or of type SaliencyScores, got int 2",
        ),
    ],
)
def test_wrong_argument_type_is_rejected(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_model_can_be_specified_as_a_path():
    assert Settings(clip_model=Path("model")) == Settings(clip_model="model")


def test_suppress_library_logs_affects_only_library_loggers(capsys):
    library_logger = logging.getLogger("transformers.modeling_utils")
    with suppress_library_logs():
        assert not library_logger.isEnabledFor(logging.ERROR)
        logging.getLogger("vidsyn_eval.cache").info("still printed")
    assert library_logger.isEnabledFor(logging.ERROR) and capsys.readouterr().err == "still printed\n"


def test_stderr_has_no_library_output(workspace, options):
    arguments = "all", workspace / "out", *options["clip"], *options["afd"], *options["entity"]
    result = run_in_subprocess("from vidsyn_eval.__main__ import main; main()", *arguments)
    assert result.returncode == 0 and re.fullmatch(r"Warning: Not scored \(fvd\): fvd needs .*\n", result.stderr)


@pytest.mark.parametrize(
    ("arguments", "status", "blocked_module"), [(["--help"], 0, "numpy"), (["clip", "absent"], 1, "torch")]
)
def test_help_and_invalid_input_do_not_import_large_libraries(arguments, status, blocked_module):
    code = f"import sys; sys.modules['{blocked_module}'] = None; from vidsyn_eval.__main__ import main; main()"
    result = run_in_subprocess(code, *arguments)
    assert (result.returncode, result.stderr) == (status, "Error: absent does not exist.\n" * status)
