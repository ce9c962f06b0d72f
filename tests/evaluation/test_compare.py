"""Comparisons, saved runs, publication tables and the HTML report."""

import base64
import json
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from markdown_it import MarkdownIt

from drivegaze.formats.manifest import GENERATED_VIDEO_CRF
from drivegaze.utils.errors import InputError
from drivegaze.video import read_frames, write_video
from helpers.evaluation_fixtures import (
    make_gaze_map,
    make_panning_video,
    patch_class_detector,
    run_eval_command,
    write_frame_directory,
    write_manifest,
    write_prompts,
    write_videos,
)
from vidsyn_eval import Scores, Settings, compare, evaluate
from vidsyn_eval.report.clips import ENTITY_COLOR

MARKUP_TEXT = r"[*]<img src=x onerror=alert(1)>|\input{x}_50%&$#^~`{{7*7}}"
PROMPTS = [f"ego-car hits a car {letter}" for letter in "abcde"]


class ParsedHTML(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Two runs: `base` has a manifest and real windows; `new` has larger frames and file names in reverse order."""
    root = tmp_path_factory.mktemp("runs")
    rows = [{"prompt": prompt, "clip_id": f"c{index}"} for index, prompt in enumerate(PROMPTS)]
    entries = [row | {"video": f"v{index}.mp4", "protocol": "aedit"} for index, row in enumerate(rows)]
    write_manifest(write_videos(root / "base", range(5)), entries)
    write_videos(root / "base/real", range(5), step_px=2)
    write_videos(root / "new", range(10, 15), size=(64, 96), step_px=3)
    write_prompts(root / "new.csv", [row | {"video": f"v{14 - index}"} for index, row in enumerate(rows)])
    return root


@pytest.fixture
def settings(tiny_clip, tiny_i3d):
    return Settings(clip_model=tiny_clip, feature_weights=tiny_i3d)


def test_directories_share_settings_and_are_paired_by_clip_and_prompt(root, settings, capsys):
    comparison = compare([root / "base", root / "new"], prompts=root / "new.csv", settings=settings)
    assert "all are scored at 48x32" in capsys.readouterr().err
    baseline, candidate = (
        {video.clip: video.values["clip"] for video in run.videos} for run in comparison.runs.values()
    )
    expected = scipy.stats.ttest_rel(
        [candidate[clip] for clip in baseline], list(baseline.values())
    ).confidence_interval()
    differences = comparison.differences["new"]
    assert (differences["clip"].low, differences["clip"].high) == pytest.approx(expected)
    assert list(differences) == ["fvd", "fvd_matched", "fvd_floor", "kvd", "clip", "tempc", "motion"]
    for metric, score in differences.items():
        assert score.value == pytest.approx(
            comparison.runs["new"][metric].value - comparison.runs["base"][metric].value
        )
    assert differences["motion"].low > 0 and differences["fvd"].low < differences["fvd"].value < differences["fvd"].high


def test_saved_runs_compare_like_their_directories(root, settings, tmp_path):
    options = ["--clip-model", settings.clip_model, "--feature-weights", settings.feature_weights, "--json"]
    new_options = ["--prompts", root / "new.csv"]
    expected = json.loads(run_eval_command("compare", root / "base", root / "new", *new_options, *options).stdout)
    assert list(expected) == ["baseline", "runs", "differences"] and expected["baseline"] == "base"
    run_eval_command("all", root / "base", "--save", tmp_path / "base.json", *options)
    mixed = run_eval_command(
        "compare", tmp_path / "base.json", root / "new", "--real", root / "base/real", *new_options, *options
    )
    new_options += ["--size", "48x32", "--real", root / "base/real", "--save", tmp_path / "new.json"]
    run_eval_command("all", root / "new", *new_options, *options)
    saved = run_eval_command("compare", tmp_path / "base.json", tmp_path / "new.json", "--json")
    assert json.loads(saved.stdout, parse_constant=pytest.fail) == json.loads(mixed.stdout) == expected
    spec = (Path(__file__).parents[2] / "data_specs/saved-run.md").read_text(encoding="utf-8")
    stored = json.loads((tmp_path / "base.json").read_text())
    assert {*stored, *stored["videos"][0], *stored["jackknives"]["clip"]} <= set(re.findall(r"`(\w+)`", spec))
    (tmp_path / "example.json").write_text(re.search(r"```json\n(.*?)```", spec, re.DOTALL)[1])
    assert Scores.load(tmp_path / "example.json")["motion"].n == 2


@pytest.mark.parametrize("real", [None, "sources", "saved"])
def test_local_and_global_identity_edits_have_zero_fvd(tmp_path, settings, real):
    entries = [{"video": f"v{index}.mp4", "clip_id": f"v{index}", "protocol": "aedit"} for index in range(4)]
    for directory in "local", "local/real":
        shutil.copytree(write_videos(tmp_path / "sources", range(4), size=(64, 96)), tmp_path / directory)
    for name, directory in product([entry["video"] for entry in entries], ["global", "global/real"]):
        write_video(
            tmp_path / directory / name,
            read_frames(tmp_path / "sources" / name, None, (32, 48)),
            30,
            crf=GENERATED_VIDEO_CRF,
        )
    write_manifest(tmp_path / "local", [entry | {"region": {"origin": "box", "masks": "m"}} for entry in entries])
    global_run, sources = write_manifest(tmp_path / "global", entries), real and tmp_path / "sources"
    settings = replace(settings, judge_model=settings.clip_model, judge_region="frame")
    if real == "saved":
        global_run = evaluate(global_run, real=sources, settings=settings)
    runs = compare([tmp_path / "local", global_run], real=sources, settings=settings).runs.values()
    assert [run["fvd"].value for run in runs] == pytest.approx([0, 0], abs=1e-12)
    assert [run["fvd"].protocol["counts"]["videos_encoded_again"] for run in runs] == [4, 0]


def test_runs_with_different_protocols_are_rejected_with_the_differing_field(root, settings, tmp_path, tiny_dinov2):
    def assert_rejected(message, directory=root / "base", real=None, prompts=None, **changes):
        second = evaluate(directory, real=real, prompts=prompts, settings=replace(settings, **changes))
        with pytest.raises(InputError, match=message):
            compare([first, second], names=["A", "B"])

    first = evaluate(root / "base", settings=settings)
    assert_rejected(r"frames \(--frames\) differs: 10 in A, 9 in B", frames=9)
    assert_rejected(r"size \(--size\) differs: 48x32 in A, 24x16 in B", size=(16, 24))
    assert_rejected("fvd in A, fd_dinov2 in B", features="dinov2", feature_weights=tiny_dinov2)
    model = shutil.copytree(settings.clip_model, tmp_path / "model")
    compare([first, evaluate(root / "base", settings=replace(settings, clip_model=str(model)))], names=["A", "B"])
    (model / "config.json").write_text((model / "config.json").read_text().replace("quick_gelu", "gelu"))
    assert_rejected(r"the model differs: .* in A, .*model \(\w+\) in B \[clip, tempc\]", clip_model=str(model))
    real = write_videos(tmp_path / "real", range(20, 25))
    assert_rejected(r"set of real windows \(--real\) differs", real=real, compress_real=False)
    assert_rejected(r"compression \(--compress-real\) differs", real=real)
    assert_rejected(
        "number of real windows differs: 5 in A, 6 in B", real=write_videos(real, [25]), compress_real=False
    )
    table = write_prompts(tmp_path / "prompts.csv", [{"video": "v1", "prompt": "a bus"}])
    assert_rejected(r"Only A has 'ego-car hits a car b' \(clip c1, frame 0\).\nOnly B has 'a bus'", prompts=table)
    manifest = shutil.copytree(root / "base", tmp_path / "fewer") / "manifest.jsonl"
    manifest.write_text("".join(manifest.read_text().splitlines(keepends=True)[:4]))
    with pytest.raises(InputError, match=r"differ \(5 and 4 videos\)"):  # raised before any model is resolved
        compare([root / "base", manifest.parent], settings=Settings(feature_weights="/absent", clip_model="/absent"))


def test_runs_with_different_gaze_entities_sources_or_regions_are_rejected(tmp_path, tiny_clip, tiny_detr, monkeypatch):
    def detect_car(self, frames, _):
        input_sizes.append(self.get_input_size(frames.shape[1:3]))
        boxes = np.tile([0.1, 0.4, 0.3, 0.6], (2, 1))
        return {"boxes": boxes, "scores": np.ones(2), "labels": np.full(2, 2), "counts": np.ones(2, int)}

    def score_run(gaze="left", columns=(), **changes):
        row = {"prompt": "a car", "source_prompt": "a taxi"}
        rows = [
            row | {"video": f"v{index}", "clip_id": f"v{index}", "source": f"out/v{index}.mp4"} | dict(columns)
            for index in (0, 1)
        ]
        table = write_prompts(tmp_path / "prompts.csv", rows)
        settings = Settings(clip_model=tiny_clip, detector=tiny_detr, **changes)
        metrics = "afd", "background", "direction"
        return evaluate(tmp_path / "out", metrics, gaze=tmp_path / gaze, prompts=table, settings=settings)

    patch_class_detector(monkeypatch, detect_car)
    write_videos(tmp_path / "out", [0, 1], count=2)
    for (gaze, x), name in product({"left": 0.2, "right": 0.8}.items(), ["v0", "v1"]):
        write_frame_directory(tmp_path / gaze / name / "maps", [make_gaze_map(x, 0.5)] * 2)
    input_sizes = []
    first = score_run()
    for message, second in {
        "the gaze": score_run("right"),
        "the set of entities": score_run(columns={"entity": "cyclist"}),
        "the set of source prompts": score_run(columns={"source_prompt": "a van"}),
        "the set of source videos": score_run(columns={"source": "out/v0.mp4"}),
        "the background region": score_run(region="frame"),
        "the detector's input": score_run(detector_size=32),
    }.items():
        with pytest.raises(InputError, match=f"- {message} .* differs"):
            compare([first, second], names=["A", "B"])
    assert input_sizes == [(96, 144)] * 2 + [(32, 48)] * 2  # detections are cached by input size
    difference = compare([first, score_run()], names=["A", "B"]).differences["B"]["afd"]
    # Agreement on two clips is weak evidence that the runs are equal, so the interval is wide.
    assert difference.low < -50 < difference.value == 0 < 50 < difference.high


def test_unrelated_files_are_neither_read_as_runs_nor_overwritten(root, settings, tmp_path):
    printed = run_eval_command("tempc", root / "base", "--clip-model", settings.clip_model, "--json").stdout
    for name in "printed.json", "page.html":
        (tmp_path / name).write_text(printed)
    with pytest.raises(InputError, match=r"printed.json is not a saved run .*--save"):
        compare([tmp_path / "printed.json", root / "base"])
    for option, name in ("save", "printed.json"), ("report", "page.html"):
        with pytest.raises(InputError, match=f"{name} exists, and .* did not write it"):
            evaluate(root / "absent", **{option: tmp_path / name})
    for _ in range(2):
        evaluate(root / "base", ["clip"], settings=settings, save=tmp_path / "a.json", report=tmp_path / "a.html")
    for runs, message in ([root / "base"], "two or more"), ([root / "base"] * 2, "need distinct names"):
        with pytest.raises(InputError, match=message):
            compare(runs)


def test_tables_mark_the_best_value_and_escape_run_names(root, settings):
    comparison = compare(
        [root / "base", root / "new"], names=["base", MARKUP_TEXT], prompts=root / "new.csv", settings=settings
    )
    page = ParsedHTML(MarkdownIt().enable("table").render(comparison.markdown()))
    texts, (baseline, candidate) = list(filter(None, page.texts)), comparison.runs.values()
    assert texts[:5] == ["Method", "CLIPs ↑", "FVD ↓", "TempC ↑", "base"] and texts[8] == MARKUP_TEXT
    assert {tag for tag, _ in page.tags} <= {"table", "thead", "tbody", "tr", "th", "td", "strong", "ul", "li"}
    best, worst = (f"{select(baseline['clip'].value, candidate['clip'].value):.2f}" for select in (max, min))
    assert f"**{best}**" in comparison.markdown() and f"**{worst}**" not in comparison.markdown()
    latex = comparison.latex()
    for text in comparison.markdown(), latex:
        assert text.count("Fréchet Video Distance") == text.count("Kernel Video Distance") == 1
    assert set(re.findall(r"\\([a-z]+)", latex)) <= set(
        "begin end toprule midrule bottomrule textbf uparrow downarrow textbackslash textless textgreater textbar "  # noqa: SIM905
        "textasciicircum textasciitilde".split()
    )
    rows = [line for line in latex.split(r"\end")[0].splitlines() if line.endswith(r"\\")]
    assert [len(re.findall(r"(?<!\\)&", row)) for row in rows] == [3, 3, 3] and not re.search(r"(?<!\\)[%#_]", latex)


@pytest.fixture
def report_path(tmp_path, tiny_clip, tiny_detr, monkeypatch):
    """The report of seven gray videos with a car on the left. Only the last video's gaze is on the car."""
    detections = {
        "boxes": np.tile([0.125, 0.25, 0.375, 0.75], (10, 1)),
        "scores": np.ones(10),
        "labels": np.full(10, 2),
    }
    patch_class_detector(monkeypatch, lambda *_: detections | {"counts": np.ones(10, int)})
    rows = []
    for index, name in enumerate([*"abcdef", "z&lt;b&gt; {{7}}"]):
        write_video(tmp_path / "out" / f"{name}.mp4", make_panning_video(index, size=(36, 64)) // 16 + 100, 30)
        write_frame_directory(tmp_path / name / "maps", [make_gaze_map(0.25 if index == 6 else 0.75, 0.5)] * 10)
        rows.append({"video": name, "prompt": f"a car </video>{MARKUP_TEXT}", "group": MARKUP_TEXT})
    options = ["--prompts", write_prompts(tmp_path / "p.csv", rows), "--clip-model", tiny_clip, "--detector", tiny_detr]
    run_eval_command("all", tmp_path / "out", "--gaze", tmp_path, "--report", tmp_path / "report.html", *options)
    return tmp_path / "report.html"


def test_report_shows_the_best_clip_with_overlays_and_escapes_text(report_path, tmp_path):
    page = ParsedHTML(report_path.read_text(encoding="utf-8"))
    assert not {"img", "script", "link"} & {tag for tag, _ in page.tags}
    assert {f"a car </video>{MARKUP_TEXT}", MARKUP_TEXT, "14.3"} <= set(page.texts)
    videos = [attributes for tag, attributes in page.tags if tag == "video"]
    assert len(videos) == 12 and videos[0]["aria-label"] == "z&lt;b&gt; {{7}}"
    (tmp_path / "best.mp4").write_bytes(base64.b64decode(videos[0]["src"].split(",")[1]))
    frames = read_frames(tmp_path / "best.mp4").astype(int)
    assert frames.shape == (10, 270, 480, 3)
    assert np.abs(frames[:, 100, 60] - ENTITY_COLOR).max() < 70
    red_minus_blue = frames[:, 135, [120, 360], 0] - frames[:, 135, [120, 360], 2]
    assert red_minus_blue[:, 0].min() > 50 > 20 > red_minus_blue[:, 1].max()
