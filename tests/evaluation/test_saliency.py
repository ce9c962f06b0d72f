"""Scoring of saved and streamed predictions against small synthetic datasets."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import cv2
import numpy as np
import pytest
import scipy.stats
import torch

import drivegaze
from drivegaze.importers import import_dataset
from drivegaze.synthetic import write_study
from drivegaze.utils.errors import InputError
from drivegaze.video import write_video
from helpers.evaluation_fixtures import PROMPT, make_gaze_map, make_panning_video, write_prompts, write_videos
from helpers.reference_saliency import PYSALIENCY_MISSING_MESSAGE, compute_pysaliency_metrics, import_pysaliency
from helpers.saliency_fixtures import FRAME_COUNT, GAZE_Y_PX, SIZE, build_gaze_dataset
from vidsyn_eval import SaliencyScores, SaliencySettings, saliency_metrics, saliency_table, score_saliency
from vidsyn_eval.inputs.gaze import read_gaze
from vidsyn_eval.inputs.reference_videos import find_real_windows
from vidsyn_eval.inputs.sources import find_sources
from vidsyn_eval.inputs.videos import find_videos
from vidsyn_eval.metrics.saliency import METRICS
from vidsyn_eval.saliency.baselines import build_baselines

ROOT = Path(__file__).parents[2]
TEST_CLIP_IDS = ("a", "b", "c")
ANNOTATIONS = (
    "clip_id,split,accident_type,collision_frame\na,test,10,12\nb,test,9,3\nc,test,10,\nt1,train,,\nt2,train,,"
)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return build_gaze_dataset(tmp_path_factory.mktemp("study"), GAZE_Y_PX, ANNOTATIONS)


@pytest.fixture(scope="module")
def maps(dataset):
    """Predicted 8-bit maps: the gaze with blur and noise. Each map matches only its own frame."""
    noise = np.random.default_rng(0).integers(1, 40, (FRAME_COUNT, *SIZE), np.uint8)
    return {clip_id: dataset[clip_id].maps(sigma_px=3) // 2 + noise for clip_id in TEST_CLIP_IDS}


@pytest.fixture(scope="module")
def scores(dataset, maps):
    return score_maps(maps, dataset)


def score_maps(predictions, dataset, **settings):
    return score_saliency(predictions, dataset, SaliencySettings(**{"workers": 1} | settings))


def get_values(scores):
    return {name: score.value for name, score in scores.items()}


def save_maps(directory, maps, pattern="{clip}/{frame:06d}.png", convert=np.asarray, first_number=0, frames=None):
    for clip_id, images in maps.items():
        for frame in frames or range(len(images)):
            path = directory / pattern.format(clip=clip_id, upper=clip_id.upper(), frame=frame + first_number)
            path.parent.mkdir(parents=True, exist_ok=True)
            (np.save if path.suffix == ".npy" else cv2.imwrite)(str(path), convert(images[frame]))
    return directory


def read_pixel_samples(clip):
    samples = clip.points()
    return samples.assign(x=(samples.x * SIZE[1] + 1e-3).astype(int), y=(samples.y * SIZE[0] + 1e-3).astype(int))


def render_center_bias(dataset, clip_id, split="test"):
    return cv2.resize(build_baselines(dataset.handle, split, 1).get_center_bias(clip_id), SIZE[::-1])


def test_scores_equal_the_mean_of_pysaliency_over_frames(dataset, maps, scores):
    if import_pysaliency() is None:
        pytest.skip(PYSALIENCY_MISSING_MESSAGE)
    samples, expected = {clip_id: read_pixel_samples(dataset[clip_id]) for clip_id in TEST_CLIP_IDS}, []
    for clip_id in TEST_CLIP_IDS:
        negatives = np.concatenate([table[["x", "y"]] for other_id, table in samples.items() if other_id != clip_id])
        for frame, fixations in samples[clip_id].groupby("frame"):
            gaze = dataset[clip_id].maps([frame])[0], fixations[["x", "y"]].to_numpy(), negatives
            expected.append(
                compute_pysaliency_metrics(maps[clip_id][frame], *gaze, render_center_bias(dataset, clip_id))
            )
    assert len(expected) == scores["kld"].protocol["counts"]["frames"] == 3 * FRAME_COUNT - 1
    for metric in METRICS:
        assert scores[metric].value == pytest.approx(np.mean([row[metric] for row in expected]), abs=1e-6, rel=0)


def test_breakdowns_and_intervals_use_the_correct_frames(dataset, maps):
    scores = score_maps(maps, dataset, by=["accident_type", "time_to_collision"])

    def compute_cc(clip_id, frames):
        return [np.corrcoef(maps[clip_id][i].ravel(), dataset[clip_id].maps([i]).ravel())[0, 1] for i in frames]

    all_frames = range(FRAME_COUNT)
    a, b, c = compute_cc("a", np.delete(all_frames, 5)), compute_cc("b", all_frames), compute_cc("c", all_frames)
    expected = {
        "accident_type": {"9": b, "10": a + c},
        "time_to_collision": {
            "1 to 2 s": compute_cc("a", [0, 1]),
            "0.5 to 1 s": compute_cc("a", [2, 3, 4, 6]),
            "0 to 0.5 s": compute_cc("a", range(7, 13)) + b[:4],
            "after": a[-2:] + b[4:],
            "unknown": c,
        },
    }
    assert list(scores["cc"].protocol["breakdowns"]) == list(expected)
    assert "Time to collision: 0 to 0.5 s" in saliency_table(scores)
    assert "Time to collision" not in saliency_table(scores, breakdowns=False)
    for field, groups in scores["cc"].protocol["breakdowns"].items():
        assert list(groups) == list(expected[field])
        for name, estimate in groups.items():
            values = expected[field][name]
            assert (estimate["value"], estimate["frames"]) == pytest.approx((np.mean(values), len(values)))
            assert (estimate["low"] is None) == (estimate["n"] == 1)
    replicates = [np.mean(values) for values in (a + b, a + c, b + c)]
    half_width = scipy.stats.t.ppf(0.975, 2) * np.sqrt(2 * np.var(replicates))
    assert (scores["cc"].n, scores["cc"].low) == (3, pytest.approx(np.mean(a + b + c) - half_width))
    assert scores["cc_minus_centre"].value == pytest.approx(scores["cc"].value - scores["cc_centre"].value)


def test_model_and_human_ceiling_use_the_same_held_out_subjects(dataset, maps):
    clip, bias = dataset["b"], render_center_bias(dataset, "b")
    expected = {"_single": [], "_single_centre": [], "_human": []}
    for (frame, subject), samples in read_pixel_samples(clip).query("frame < 3").groupby(["frame", "subject"]):
        peer_map = clip.maps([frame], subjects=set(dataset.subjects) - {subject}, sigma_px=8**0.5)[0]
        mixture = 2 / 3 * peer_map / peer_map.sum() + 1 / 3 * bias / bias.sum()
        for suffix, image in zip(expected, (maps["b"][frame], bias, mixture), strict=True):
            gaze = clip.maps([frame], subjects=[subject])[0], samples[["x", "y"]].to_numpy()
            expected[suffix].append(saliency_metrics(image, *gaze, baseline=bias))
    actual = score_maps([("b", range(3), maps["b"][:3])], dataset, held_out=9)
    for suffix, rows in expected.items():
        for metric in "kld", "cc", "sim", "nss", "ig":
            assert actual[metric + suffix].value == pytest.approx(np.mean([row[metric] for row in rows]), abs=1e-5)
    single_subject_nss = score_maps([("b", [0], maps["b"][:1])], dataset)["nss_human"].value
    assert any(single_subject_nss == pytest.approx(row["nss"]) for row in expected["_human"][:3])


def test_center_bias_is_fitted_without_the_scored_clip(dataset, tmp_path):
    def get_peak_y_px(dataset, clip_id, split):
        return (render_center_bias(dataset, clip_id, split).sum(axis=1).argmax() + 0.5) * 1080 / SIZE[0]

    assert get_peak_y_px(dataset, "c", "test") == pytest.approx(520, abs=130)
    assert get_peak_y_px(dataset, "t1", "train") == pytest.approx(GAZE_Y_PX["t2"] + 20, abs=45)
    # A dataset with the same training clips and other test clips has the same center bias.
    subset = build_gaze_dataset(tmp_path / "train", ["t1", "t2", "b"], "clip_id,split\nt1,train\nt2,train\nb,test")
    assert np.array_equal(render_center_bias(dataset, "c"), render_center_bias(subset, "b"))
    unsplit = build_gaze_dataset(tmp_path, ["a", "c"])
    assert get_peak_y_px(unsplit, "a", "all") > 700 and get_peak_y_px(unsplit, "c", "all") < 400


def test_single_clip_warns_about_undefined_scores(tmp_path, maps, capsys):
    actual = score_maps({"b": maps["b"]}, build_gaze_dataset(tmp_path, ["b"]))
    assert list(actual) == list(METRICS[:5]) and actual["kld"].low is None
    stderr = capsys.readouterr().err
    assert "Cannot compute IG, center bias, human ceiling: there is no other clip" in stderr
    assert "Cannot compute sAUC: no other clip" in stderr


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pattern": "{clip}/maps/{frame}.PNG", "first_number": 1},
        {"pattern": "{upper}/run2_{frame}_224x224.png", "convert": lambda image: image.astype(np.uint16) * 257},
        {"pattern": "{clip}/{frame}.bmp", "convert": lambda image: cv2.cvtColor(image, cv2.COLOR_GRAY2RGB)},
        {"convert": lambda image: cv2.cvtColor(image, cv2.COLOR_GRAY2RGBA)},
        {"pattern": "{clip}/{frame}.tif", "convert": lambda image: image / np.float32(256)},
        {"pattern": "{clip}/{frame:04d}.npy", "convert": lambda image: np.asfortranarray(image[None] / 256, ">f4")},
    ],
)
def test_scores_do_not_depend_on_file_format_or_naming(dataset, maps, scores, tmp_path, options):
    (save_maps(tmp_path, maps, **options) / "notes.txt").write_text("the last run")
    assert get_values(score_maps(tmp_path, dataset)) == pytest.approx(get_values(scores))


def test_arrays_and_videos_need_all_frames_or_a_start_frame(dataset, maps, scores, tmp_path):
    for clip_id, images in maps.items():
        write_video(tmp_path / "video" / f"{clip_id}.mp4", np.repeat(images[..., None], 3, -1), 10, crf=0)
        for name, array in ("complete", images[:, None]), ("strided", images[3::4]):
            (tmp_path / name).mkdir(exist_ok=True)
            np.save(tmp_path / name / f"{clip_id}.npy", array)
    assert get_values(score_maps(tmp_path / "complete", dataset)) == get_values(scores)
    assert score_maps(tmp_path / "video", dataset)["cc"].value == pytest.approx(scores["cc"].value, abs=0.01)
    expected = score_maps(((clip_id, [3, 7, 11], images[3::4]) for clip_id, images in maps.items()), dataset)
    assert get_values(score_maps(tmp_path / "strided", dataset, start=3, step=4)) == get_values(expected)
    with pytest.raises(InputError, match=r"a\.npy has 3 maps, but the clip has 15 frames.*--start"):
        score_maps(tmp_path / "strided", dataset)
    with pytest.raises(InputError, match="would be for frame 15"):
        score_maps(tmp_path / "strided", dataset, start=7, step=4)


def test_splitting_clips_into_tasks_does_not_change_scores(dataset, maps, scores, tmp_path, monkeypatch):
    monkeypatch.setattr("vidsyn_eval.saliency.scoring.FRAMES_PER_TASK", 4)
    monkeypatch.setattr("vidsyn_eval.saliency.scoring._SMALL_JOB_FRAMES", 0)
    np.save(save_maps(tmp_path, {"a": maps["a"], "b": maps["b"]}) / "c.npy", maps["c"])
    assert get_values(score_maps(tmp_path, dataset, workers=2)) == pytest.approx(get_values(scores))


def test_ambiguous_file_numbers_require_first_number(dataset, maps, tmp_path):
    save_maps(tmp_path, maps, first_number=1, frames=[3, 7])
    with pytest.raises(InputError, match="--first-number 0 or --first-number 1"):
        score_maps(tmp_path, dataset)
    correct, shifted = (score_maps(tmp_path, dataset, first_number=first_number)["cc"] for first_number in (1, 0))
    assert correct.value > shifted.value + 0.1
    assert correct.protocol["left_out"]["frames_without_prediction"]["b"] == "0-2, 4-6, 8-14"
    with pytest.raises(InputError, match=r"000004\.png is outside the clip's frame numbers, 5 to 19"):
        score_maps(tmp_path, dataset, first_number=5)


def test_files_numbered_by_prediction_require_first_number(dataset, maps, tmp_path):
    save_maps(tmp_path, maps, first_number=-3, frames=range(3, FRAME_COUNT))
    with pytest.raises(InputError, match="do not determine the frame indices"):
        score_maps(tmp_path, dataset)
    expected = score_maps(((clip_id, range(3, FRAME_COUNT), images[3:]) for clip_id, images in maps.items()), dataset)
    assert get_values(score_maps(tmp_path, dataset, first_number=-3)) == pytest.approx(get_values(expected))


def test_dreyeve_validation_split_excludes_frames_of_other_splits(tmp_path):
    lines = [f"{frame} 900 500 Fixation Scene" for frame in range(3480, 4020)]
    (tmp_path / "06.txt").write_text("\n".join(["frame_gar X_gar Y_gar event_type loc", *lines]))
    import_dataset("dreyeve", tmp_path, tmp_path / "dataset", val_clips=True, window_ms=1000, workers=1)
    item = "06_val", [3499, 3500, 3999, 4000], [make_gaze_map(0.5, 0.5, SIZE)] * 4
    protocol = score_maps([item], tmp_path / "dataset", split="val", size=SIZE)["kld"].protocol
    assert protocol["counts"]["frames"] == 2
    assert protocol["left_out"] == {
        "frames_without_prediction": {"06_val": "3501-3998"},
        "frames_without_gaze": {"06_val": "3499, 4000"},
        "frames_without_second_viewer": {"06_val": "3500, 3999"},
    }


def test_skipped_clips_and_frames_are_counted_and_listed(dataset, maps, tmp_path, capsys):
    save_maps(tmp_path, {"a": maps["a"] / 255, "t1": maps["a"], "unknown": maps["a"]}, "{clip}/{frame}.npy")
    np.save(tmp_path / "a" / "1.npy", np.full(SIZE, np.nan))
    np.save(tmp_path / "a" / "0.npy", np.array([{}]), allow_pickle=True)
    (tmp_path / "a" / "3.npy").unlink()
    (save_maps(tmp_path, {"b": maps["b"]}) / "b" / "000009.png").write_bytes(b"")
    protocol = score_maps(tmp_path, dataset)["nss"].protocol
    assert protocol["left_out"] == {
        "clips_without_prediction": ["c"],
        "clips_of_other_splits": ["t1"],
        "unknown_clips": ["unknown"],
        "frames_without_prediction": {"a": "3"},
        "frames_unreadable": {"a": "0", "b": "9"},
        "frames_not_finite": {"a": "1"},
        "frames_without_gaze": {"a": "5"},
    }
    assert (protocol["counts"]["frames"], protocol["counts"]["frames_unreadable"]) == (2 * FRAME_COUNT - 5, 2)
    assert "NaN or infinity: 1; a (1)." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a/000003.png", np.full((4, 4, 3), (0, 0, 200), np.uint8), "has color"),
        ("a/000003.jpg", np.zeros((4, 4), np.uint8), "have the same frame number"),
        ("a/mean.png", np.zeros((4, 4), np.uint8), r"cannot infer a frame number from mean\.png"),
        ("a/000015.png", np.zeros((4, 4), np.uint8), "do not determine the frame indices"),
        ("a.npy", np.zeros((FRAME_COUNT, 4, 4)), "are both for the clip 'a'"),
        ("b.npy", np.zeros((FRAME_COUNT, 3, 4, 4)), r"b\.npy: each frame must .* got float64 of shape \(3, 4, 4\)"),
        ("b.npy", np.array([{}]), r"b\.npy is not a valid numeric \.npy file"),
    ],
)
def test_invalid_files_are_rejected(dataset, maps, tmp_path, name, content, message):
    (np.save if name.endswith("npy") else cv2.imwrite)(str(save_maps(tmp_path, {"a": maps["a"]}) / name), content)
    with pytest.raises(InputError, match=message):
        score_maps(tmp_path, dataset)


def test_maps_with_large_negative_values_need_an_explicit_interpretation(dataset, maps):
    logits = {clip_id: np.log(images + 1.0) - 5 for clip_id, images in maps.items()}
    with pytest.raises(InputError, match=r"is not a density\. Specify --log-density"):
        score_maps(logits, dataset)
    shifted = {clip_id: images - images.min(axis=(1, 2), keepdims=True) for clip_id, images in logits.items()}
    expected = score_maps(shifted, dataset)["kld"].value
    assert score_maps(logits, dataset, log_density=False)["kld"].value == pytest.approx(expected)


def test_default_split_is_all_for_a_dataset_without_splits(tmp_path, maps):
    kld = score_maps({clip_id: maps[clip_id] for clip_id in "ac"}, build_gaze_dataset(tmp_path, ["a", "c"]))["kld"]
    assert (kld.n, kld.protocol["split"]) == (2, "all")


def test_streamed_tensors_may_be_unordered_and_duplicated(dataset, maps, scores):
    logits = {clip_id: torch.tensor(images[:, None]).double().log() + 900 for clip_id, images in maps.items()}
    windows = torch.arange(FRAME_COUNT).flip(0).unfold(0, 9, 6)
    items = [(clip_id, frames, logits[clip_id][frames]) for frames in windows for clip_id in TEST_CLIP_IDS]
    actual = score_maps([*items, ("a", torch.tensor(0), logits["a"][0])], dataset.path, log_density=True)
    assert get_values(actual) == pytest.approx(get_values(scores))
    assert actual["kld"].protocol["counts"]["frames_repeated"] == 3 * 3 + 1


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (("z", [0], np.ones((1, 4, 4))), "has no clip 'z'"),
        (("a", [0, 1], np.ones((1, 4, 4))), "1 map for 2 frames"),
        (("a", [15], np.ones((1, 4, 4))), "has frames 0 to 14"),
        (("a", [5], np.ones((1, 4, 4))), r"(?s)No frame of --split test.*frames without gaze: 1; a \(5\)"),
    ],
)
def test_invalid_items_are_rejected(dataset, item, message):
    with pytest.raises(InputError, match=message):
        score_maps([item], dataset)


def test_wrong_argument_type_is_rejected(dataset, maps):
    with pytest.raises(InputError, match="`settings` must be of type SaliencySettings or None, got dict"):
        score_saliency(maps, dataset, {"split": "test"})


def import_precomputed_maps(root, has_masks):
    """Import a directory in the layout of DADA-2000, in which 1/003 has no gaze and 1/004 has no frames."""
    for index in range(1, 5):
        gaze_maps = [make_gaze_map(0.1 * frame + 0.1, index / 5, SIZE) for frame in range(6)]
        images = {} if index == 4 else {"images": make_panning_video(index, 6, SIZE)}
        if index != 3:
            images["maps"] = gaze_maps
        if index != 3 and has_masks:
            images["fixation"] = [255 * (gaze_map == gaze_map.max()).astype(np.uint8) for gaze_map in gaze_maps]
        save_maps(root / "DADA-DATA" / "1" / f"00{index}", images, "{clip}/{frame:04d}.png", first_number=1)
    import_dataset("dada", root / "DADA-DATA", root / "dataset", workers=1)
    return drivegaze.open(root / "dataset")


@pytest.mark.parametrize("has_masks", [False, True])
def test_precomputed_maps_and_masks_determine_the_available_metrics(tmp_path, has_masks, capsys):
    imported = import_precomputed_maps(tmp_path, has_masks)
    predictions = {clip_id: imported[clip_id].maps() for clip_id in ("1/001", "1/002")}
    (tmp_path / "DADA-DATA/1/002/maps/0003.png").write_bytes(b"corrupt")
    actual = score_maps(save_maps(tmp_path / "out", predictions), imported)
    protocol = actual["kld"].protocol
    assert [name for name in METRICS if name in actual] == list(METRICS if has_masks else METRICS[:3])
    assert (actual["kld"].value, actual["cc"].value, actual["sim"].value) == pytest.approx((0, 1, 1), abs=1e-9)
    assert actual["cc_centre"].value < 0.5 and "which viewer" in protocol["absent"]["cc_human"]
    assert protocol["left_out"]["clips_without_gaze"] == ["1/003"]
    assert protocol["left_out"]["frames_with_unreadable_gaze"] == {"1/002": "2"}
    if has_masks:
        assert (actual["auc_judd"].value, actual["sauc"].value) == (1, 1)
    else:
        expected = "Cannot compute NSS, AUC-Judd, sAUC, IG: the dataset has maps but no fixations"
        assert expected in capsys.readouterr().err


def test_afd_and_fvd_skip_clips_without_maps_or_video(tmp_path, capsys):
    imported = import_precomputed_maps(tmp_path, has_masks=False)
    real = find_real_windows(imported.path, "all", 4, None)
    assert (list(real.windows), real.missing_video_count) == (["1/001", "1/002", "1/003"], 1)
    assert "no video in the dataset: 1/004" in capsys.readouterr().err
    rows = [{"video": f"v{i}", "prompt": PROMPT, "clip_id": f"1/00{i}", "start_frame": 0} for i in (3, 4)]
    videos = find_videos(write_videos(tmp_path / "out", [3, 4]), write_prompts(tmp_path / "prompts.csv", rows), 4)
    gaze_without_maps, gaze_without_video = read_gaze(imported.path, videos)
    assert not any(gaze_without_maps.regions) and all(gaze_without_video.regions)
    assert list(find_sources(videos, imported)) == ["v3"]


def test_cli_runs_without_torch_and_prints_the_specified_keys(dataset, maps, scores, tmp_path):
    def run_without_torch(*options):
        code = "import sys; sys.modules['torch'] = None; from vidsyn_eval.__main__ import main; main()"
        arguments = [sys.executable, "-c", code, "saliency", tmp_path, "--gaze", dataset.path, *options]
        return subprocess.run(arguments, capture_output=True, text=True)

    save_maps(tmp_path, maps)
    output = json.loads(run_without_torch("--json").stdout, parse_constant=pytest.fail)
    assert output == {name: asdict(score) for name, score in scores.items()} and len(output) == 7 * 6
    specified_keys = set(re.findall(r"`(\w+)`", (ROOT / "data_specs" / "scores.md").read_text("utf-8")))
    for name, score in output.items():
        protocol, suffix = score["protocol"], re.sub("|".join(METRICS), "", name, count=1) or name
        assert {suffix, *protocol, *protocol["counts"], *protocol["breakdowns"]} <= specified_keys
    table = saliency_table(scores)
    assert f"{scores['nss_human'].value:.3f} +-" in table and "Time to collision" not in table
    for clip_id in TEST_CLIP_IDS:
        shutil.rmtree(tmp_path / clip_id)
    result = run_without_torch()
    assert result.returncode == 1 and re.fullmatch("Error: .* has no prediction for the 3 clips.*\n", result.stderr)


def run_example(tmp_path, clip_count, step_count):
    write_study(study := tmp_path / "study", clips=clip_count, subjects=5, seed=7, size=(180, 320))
    tables = {name: study / f"{name}.csv" for name in ("playlists", "annotations")}
    drivegaze.build_maps(study / "logs", tmp_path / "out", clips=study / "clips", maps=False, **tables)
    arguments = [sys.executable, ROOT / "examples" / "attention_model.py", tmp_path / "out", str(step_count)]
    arguments.append(tmp_path / "run.parquet")
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


@pytest.mark.thorough
def test_example_scores_the_held_out_clip(tmp_path):
    assert re.search(r"model - center bias +1 +\d\d ", run_example(tmp_path, clip_count=2, step_count=4))
    assert SaliencyScores.load(tmp_path / "run.parquet")["kld"].n == 1


@pytest.mark.thorough
def test_example_outperforms_the_center_bias_on_held_out_clips(tmp_path):
    table = run_example(tmp_path, clip_count=120, step_count=400)
    row = re.search(r"model - center bias +24 +500 (.*)", table)[1]
    gains, half_widths = np.array(re.findall(r"(\S+) \+-(\S+)", row), float).T
    assert (gains * [-1, 1, 1, 1, 1, 1, 1] > half_widths).all()  # lower is better only for KLD
