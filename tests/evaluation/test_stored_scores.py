"""Generated directories and saved scores that version 0.2.0 wrote still open, score and compare.

The fixtures are synthetic: four clips, each edited by a local and by a full-frame editor, and scored by tiny models.
"""

import csv
import json
from pathlib import Path

import pytest

from helpers.evaluation_fixtures import run_eval_command
from vidsyn_eval import Scores, Settings, compare, evaluate

FIXTURES = Path(__file__).parents[1] / "fixtures" / "evaluation1"
UNCHANGED_METRICS = ["fd_dinov2", "motion", "background_psnr", "background_ssim", "region_area"]


@pytest.fixture
def settings(tiny_clip, tiny_dinov2, monkeypatch):
    monkeypatch.chdir(FIXTURES)  # The manifests' source paths are relative.
    models = {"clip_model": tiny_clip, "judge_model": tiny_clip, "feature_weights": tiny_dinov2}
    return Settings(**models, features="dinov2", region="frame", compress_real=False)


def test_saved_runs_load_completely_and_can_be_compared():
    stored = {name: json.loads((FIXTURES / f"{name}.json").read_bytes())["scores"] for name in ("local", "whole")}
    comparison = compare([FIXTURES / "local.json", FIXTURES / "whole.json"])
    expected = {metric: stored["whole"][metric]["value"] - score["value"] for metric, score in stored["local"].items()}
    assert {metric: score.value for metric, score in comparison.differences["whole"].items()} == pytest.approx(expected)
    assert "saved with CLIP's center crop" in comparison.markdown() and "No frame rate" in comparison.latex()


def test_saved_runs_are_compared_as_csv():
    paths = FIXTURES / "local.json", FIXTURES / "whole.json"
    comparison = compare(paths, names=["=local", "whole"])
    output = run_eval_command("compare", *paths, "--name", "=local", "--name", "whole", "--csv").stdout
    rows = [row for row in csv.DictReader(output.splitlines()) if not row["breakdown"]]
    actual = {(row["run"], row["minus"], row["metric"]): float(row["value"]) for row in rows}
    expected = {
        ("'=local", ""): comparison.runs["=local"],
        ("whole", ""): comparison.runs["whole"],
        ("whole", "'=local"): comparison.differences["whole"],
    }
    assert actual == {(*key, metric): run[metric].value for key, run in expected.items() for metric in run}


def test_stored_generated_directory_keeps_its_scores_except_for_clip(settings):
    scores, stored = evaluate("local", real="sources", settings=settings), Scores.load("local.json")
    assert set(scores) == {*stored, "entity", "entity_source", "entity_gain"}
    for metric in "motion", "background_psnr", "background_ssim":
        assert scores[metric].value == pytest.approx(stored[metric].value, rel=0.02)
    assert [video.group for video in scores.videos] == ["P2V", *["pedestrian to cyclist"] * 3]


def test_compare_does_not_mix_cropped_and_full_frame_clip_scores(settings, tmp_path):
    current = evaluate("whole", real="sources", settings=settings)
    stored = json.loads(Path("local.json").read_bytes())
    for metric, score in stored["scores"].items():
        if "weights" in score["protocol"]:  # The tiny models' files differ between versions of transformers.
            score["protocol"]["weights"] = current[metric].protocol["weights"]
    (tmp_path / "local.json").write_text(json.dumps(stored))
    for run in current, "whole":
        comparison = compare([tmp_path / "local.json", run], real="sources", settings=settings)
        assert list(comparison.differences["whole"]) == list(comparison.runs["local"]) == UNCHANGED_METRICS
        assert "clip" not in comparison.runs["whole"] and "excluded from the comparison" in comparison.markdown()
