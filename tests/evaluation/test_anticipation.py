"""AP, AUC and TTA: comparisons with torchmetrics and worked examples, and scoring of a table against a dataset."""

import json
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import binary_auroc, binary_average_precision

import drivegaze
from drivegaze import InputError
from drivegaze.importers import import_dataset
from drivegaze.video import write_video
from helpers.evaluation_fixtures import make_panning_video, run_eval_command
from helpers.generated_fixtures import write_generated_videos
from vidsyn_eval import anticipation_metrics, downstream_table, labelled_windows, score_anticipation

ROOT = Path(__file__).parents[2]
SCORES = st.lists(st.integers(0, 8).map(lambda eighths: eighths / 8), min_size=1, max_size=5)


@given(st.lists(st.tuples(SCORES, SCORES), min_size=1, max_size=8), st.lists(SCORES, min_size=1, max_size=8))
def test_ap_and_auc_match_torchmetrics_on_frames_up_to_the_collision(accidents, normal_clips):
    collision_frames = [len(before) - 1 for before, _ in accidents] + [None] * len(normal_clips)
    actual = anticipation_metrics([before + after for before, after in accidents] + normal_clips, collision_frames, 30)
    max_scores = torch.tensor([max(before) for before, _ in accidents] + list(map(max, normal_clips)))
    labels = torch.tensor([int(frame is not None) for frame in collision_frames])
    assert actual["ap"].value == pytest.approx(binary_average_precision(max_scores, labels).item())
    assert actual["auc"].value == pytest.approx(binary_auroc(max_scores, labels).item())


def test_tta_is_the_mean_lead_time_of_accidents_with_an_alarm():
    scores = [[0, 0.5, 0, 0, 1], [-np.inf, 0.1, 0.9], [0.49, 0.2, 1], [0.6], [0.1], [0], [0]]
    actual = anticipation_metrics(scores, [4, 2, 1, None, None, None, None], [10, 20, 5, 1, 1, 1, 1])
    expected = {"tta": (0.3 + 0) / 2, "tta_always": (0.4 + 0.05 + 0.2) / 3, "recall": 2 / 3, "false_alarms": 1 / 4}
    assert {name: actual[name].value for name in expected} == pytest.approx(expected)
    assert "tta" not in anticipation_metrics([[0.4, 1], [1]], [0, None], 30)


@pytest.mark.parametrize(("frame_count", "auc"), [(16, 0.5), (48, 0.75), (4, 0.2)])
def test_random_scores_match_the_reported_baseline(frame_count, auc):
    rng = np.random.default_rng(0)
    scores, groups = [*rng.random((400, 64)), *rng.random((800, 16))], [str(i % 40) for i in range(1200)]
    actual = anticipation_metrics(scores, [frame_count - 1] * 400 + [None] * 800, 30, groups)
    assert actual["auc_chance"].value == pytest.approx(auc)
    assert all(actual[name].low < actual[f"{name}_chance"].value < actual[name].high for name in ("ap", "auc"))


def test_auc_interval_has_nominal_coverage_and_is_not_narrowed_by_duplicates():
    rng, covered_count = np.random.default_rng(0), 0
    collision_frames, groups = [0] * 20 + [None] * 20, [str(i % 20) for i in range(40)]
    for _ in range(100):
        scores = rng.random((40, 1)) ** np.repeat([1 / 4, 1], 20)[:, None]  # the true AUC is 4 / 5
        auc = anticipation_metrics(scores, collision_frames, 30, groups)["auc"]
        covered_count += auc.low < 0.8 < auc.high
    assert 90 <= covered_count < 100
    assert anticipation_metrics([*scores] * 4, collision_frames * 4, 30, groups * 4)["auc"] == pytest.approx(auc)
    assert anticipation_metrics([[1], [1], [0], [0]], [0, 0, None, None], 30, list("abab"))["auc"].low < 0.5
    assert anticipation_metrics([[1], [0], [0]], [0, None, None], 30)["auc"].low is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.1], [np.nan]], [0, None], 30), r"`scores\[1\]` must be from 0 to 1.* got nan"),
        (([[2.0], [0.1]], [0, None], 30), r"`scores\[0\]` must be from 0 to 1.* got 2"),
        (([[0.1], [0.1]], [1, None], 30), r"`collision_frames\[0\]` must be an integer from 0 to 0, got 1"),
        (([[-np.inf, 1], [0.1]], [0, None], 30), "no score up to the collision"),
        (([[0.1], [0.1]], [0, 0], 30), "both with and without a collision.* has no None"),
        (([[0.1], [0.1]], [0, None], 0), "`fps` must be finite and > 0, got 0"),
        (([[0.1], [0.1]], [0, None], 30, ["a"]), "must have the length of `scores`, 2, got 2, 1 and 1"),
        (([[0.1], [0.1]], 0, 30), "`collision_frames` must be a sequence, got int"),
    ],
)
def test_invalid_arrays_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        anticipation_metrics(*arguments)


@pytest.fixture(scope="module")
def paired_dataset(tmp_path_factory):
    """The path of a dataset of generated accidents, each paired with its accident-free source."""
    directory = tmp_path_factory.mktemp("pairs")
    videos = write_generated_videos(directory, {"a": "a", "a-2": "a", "b": "b"}, fps=10)
    return import_dataset("n2a", videos, directory / "pairs", workers=1, unverified=True).dataset


@pytest.fixture(scope="module")
def accident_dataset(tmp_path_factory):
    """The path of a dataset that, like DADA-2000, has no accident-free clip."""
    directory = tmp_path_factory.mktemp("accidents")
    rows = ["a,train,20,39", "b,train,30,35", "=c,test,18,36", "d,test,20,39", "e,other,,39", "f,other,3,9"]
    for seed, row in enumerate(rows):
        write_video(directory / f"clips/{row.split(',')[0]}.mp4", make_panning_video(seed, 40), 30)
    (directory / "clips/annotations.csv").write_text("\n".join(["clip_id,split,abnormal_frame,collision_frame", *rows]))
    return import_dataset("videos", directory / "clips", directory / "dataset", workers=1).dataset


def write_scores(directory, rows):
    path = directory / "scores.csv"
    path.write_text("clip_id,frame,score\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def test_spec_example_is_scored_and_pairs_count_as_one_source(paired_dataset, tmp_path):
    example = re.search(r"```csv\n(.*?)```", (ROOT / "data_specs/frame-scores.md").read_text(), re.DOTALL)[1]
    (table := tmp_path / "scores.csv").write_text(example + "a-2/normal,0,0.95\n")
    result = run_eval_command("anticipation", table, "--dataset", paired_dataset, "--split", "train", "--json")
    scores = json.loads(result.stdout)
    assert [scores[name]["value"] for name in ("ap", "auc", "tta", "false_alarms")] == [0.5, 0.5, 0.2, 0.5]
    assert (scores["auc"]["low"], scores["auc"]["protocol"]["counts"]["source_clips"]) == (None, 1)
    assert "a-2/accident, b/accident, b/normal" in result.stderr
    assert all(f"`{name}`" in (ROOT / "data_specs/scores.md").read_text() for name in scores)


def test_accident_free_window_precedes_the_accident_window_and_abnormal_frame(accident_dataset):
    windows = {
        clip.clip_id: [(frames[0], frames[-1], is_accident) for frames, is_accident in labelled_windows(clip, 16)]
        for clip in drivegaze.open(accident_dataset).select("all")
    }
    assert windows["=c"] == [(21, 36, True), (2, 17, False)]
    assert windows["b"] == [(20, 35, True), (4, 19, False)]
    assert (windows["e"], windows["f"]) == ([(24, 39, True)], [])


def test_dataset_of_only_accidents_is_scored_by_windows(accident_dataset, tmp_path):
    rows = [(clip_id, frame, int(frame >= 30)) for clip_id in ("=c", "d", "a") for frame in range(40)]
    table = write_scores(tmp_path, rows)
    with pytest.raises(InputError, match=r"2 accidents and 0 accident-free clips.*--window 16"):
        score_anticipation(table, accident_dataset)
    scores = score_anticipation(table, accident_dataset, window=16)
    assert [scores[name].value for name in ("auc", "auc_chance", "tta")] == pytest.approx([1, 0.5, (6 + 9) / 2 / 30])
    assert scores["auc"].protocol["counts"]["clips_of_other_splits"] == 1
    assert "scored frames" not in downstream_table(scores)


def test_table_has_caveats_for_unequal_lengths_and_constant_alarms(paired_dataset, tmp_path):
    rows = [(f"{name}/accident", frame, 1) for name in "ab" for frame in range(4)]
    table = write_scores(tmp_path, [*rows, ("a/normal", 0, 1), ("b/normal", 0, 1)])
    output = run_eval_command("anticipation", table, "--dataset", paired_dataset, "--split", "all").stdout
    for caveat in (
        "more scored frames",
        "AUC of 0.800",
        "AUC is not significantly",
        "100% of the",
        "2 generated accidents",
    ):
        assert caveat in output


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (("c/normal", 0, 0.5), "line 3: .* has no clip 'c/normal'"),
        (("normal", 0, 0.5), "line 3: 'normal' could be several"),
        (("a/normal", 4, 0.5), "frame must be from 0 to 3 for 'a/normal', got '4'"),
        (("a/normal", 0, -1.5), "not a logit"),
        (("a/normal", 0, "nan"), "score must be from 0 to 1.* got 'nan'"),
        (("a/accident", 0, 0.25), r"already has the score 0\.5"),
    ],
)
def test_invalid_tables_are_rejected(paired_dataset, tmp_path, row, message):
    with pytest.raises(InputError, match=message):
        score_anticipation(write_scores(tmp_path, [("a/accident", 0, 0.5), row]), paired_dataset, split="train")


@pytest.fixture(scope="module")
def example():
    """The global names of the example script."""
    return runpy.run_path(str(ROOT / "examples/anticipation.py"))


def test_example_model_learns_and_ignores_future_frames(example):
    clips, labels = np.stack([make_panning_video(seed, 4, (48, 48)) // 2 for seed in range(24)]), np.arange(24) % 2
    for frame in range(4):
        clips[labels == 1, frame, 20 - 4 * frame : 28 + 4 * frame, 20 - 4 * frame : 28 + 4 * frame] = 255
    model = example["train"](clips[:16], labels[:16], seed=0, steps=30)
    scores = example["score"](model, clips[16:])
    assert scores[1::2, -1].min() > 0.5 > scores[::2, -1].max()
    clips[:, 2:] = 0
    changed = example["score"](model, clips[16:])
    assert np.allclose(changed[:, :2], scores[:, :2], atol=1e-6) and not np.allclose(changed[:, 2], scores[:, 2])


def test_example_writes_scores_of_held_out_clips(example, accident_dataset, tmp_path, capsys):
    example["main"](accident_dataset, accident_dataset, table := tmp_path / "scores.csv", "test", 2)
    assert "Training on 4 windows" in capsys.readouterr().err and "\n=" not in table.read_text()
    assert score_anticipation(table, accident_dataset, window=16)["auc"].n == 4
    with pytest.raises(InputError, match="exists"):
        example["main"](accident_dataset, accident_dataset, table, "test", 2)
    with pytest.raises(InputError, match="no training video that is independent of the test clips"):
        example["main"](accident_dataset, accident_dataset, tmp_path / "other.csv", "train", 2)
