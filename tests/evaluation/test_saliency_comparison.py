"""Saved saliency runs, their tables, their paired comparison, the causal hit rate and the HTML report."""

import base64
import copy
import io
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import scipy.stats
from markdown_it import MarkdownIt

import drivegaze
from drivegaze.utils.errors import InputError
from helpers.evaluation_fixtures import run_eval_command
from helpers.saliency_fixtures import FRAME_COUNT, GAZE_Y_PX, SIZE, build_gaze_dataset
from vidsyn_eval import SaliencyScores, SaliencySettings, Settings, compare, score_saliency, write_saliency_report
from vidsyn_eval.metrics.interpolation import resize_bilinear
from vidsyn_eval.metrics.saliency import PredictedMap, render_box_mask
from vidsyn_eval.saliency.baselines import build_baselines

VIDEO_RUN = Path(__file__).parents[1] / "fixtures" / "evaluation1" / "local.json"
CLIP_IDS = ("a", "b", "c", "t1")
WEATHER = {"a": "rain", "b": "=1+1", "c": "rain", "t1": "=1+1"}
ANNOTATIONS = """clip_id,split,weather,collision_frame,collision
a,test,rain,12,ego-car hits a <script>
b,test,=1+1,3,
c,test,rain,,
t1,test,=1+1,5,
t2,train,,,
"""
BOX_FRAMES = range(2, 12)


def add_boxes(dataset, path, right=0.5):
    """In every clip but `c`, the causal object covers the left half of `BOX_FRAMES`, and another object the rest."""
    rows = [
        f"{clip_id},{frame},{box}"
        for clip_id in CLIP_IDS
        for frame in BOX_FRAMES
        for box in (f"0,car,{int(clip_id != 'c')},0,0,{right},1", "1,car,0,0.5,0,1,1")
    ]
    path.write_text("\n".join(["clip_id,frame,object,kind,causal,x0,y0,x1,y1", *rows]))
    drivegaze.add_boxes(dataset.path, path, overwrite=True)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    dataset = build_gaze_dataset(root := tmp_path_factory.mktemp("study"), GAZE_Y_PX, ANNOTATIONS)
    add_boxes(dataset, root / "boxes.csv")
    return dataset


@pytest.fixture(scope="module")
def maps(dataset):
    """Two models' maps by clip id. The noise of `sharp` increases from clip to clip."""
    rng, shape = np.random.default_rng(0), (FRAME_COUNT, *SIZE)
    return {
        "blurred": {key: dataset[key].maps(sigma_px=8) + 60 * rng.random(shape) for key in CLIP_IDS},
        "sharp": {key: dataset[key].maps() + 20 * 2**i * rng.random(shape) for i, key in enumerate(CLIP_IDS)},
    }


def score_maps(predictions, dataset, **settings):
    return score_saliency(predictions, dataset, SaliencySettings(workers=1, **settings))


def select_frames(maps, frames_by_clip):
    return [(clip_id, frames, maps[clip_id][frames]) for clip_id, frames in frames_by_clip.items()]


@pytest.fixture(scope="module")
def runs(dataset, maps):
    """`blurred` has no first frames and is streamed in reverse order, and `sharp` has no last frames of `b`."""
    frames = {
        "blurred": dict.fromkeys(CLIP_IDS[::-1], np.arange(FRAME_COUNT)[:1:-1]),
        "sharp": {clip_id: np.arange(8 if clip_id == "b" else FRAME_COUNT) for clip_id in CLIP_IDS},
    }
    return {name: score_maps(select_frames(maps[name], frames[name]), dataset) for name in maps}


@pytest.fixture(scope="module")
def run_paths(runs, tmp_path_factory):
    directory = tmp_path_factory.mktemp("runs")
    for name, run in runs.items():
        run.save(directory / f"{name}.parquet")
    return [directory / f"{name}.parquet" for name in runs]


@pytest.fixture(scope="module")
def predictions(maps, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharp")
    for clip_id, images in maps["sharp"].items():
        np.save(directory / f"{clip_id}.npy", np.log(images))
    return directory


def compute_expected_scores(dataset, maps):
    """Return a DataFrame of CC, KLD and causal hit by clip and frame, computed without vidsyn_eval."""
    rows = []
    for clip_id, images in maps.items():
        for frame, (image, gaze) in enumerate(zip(images, dataset[clip_id].maps().astype(float), strict=True)):
            if gaze.any():
                is_hit = image.argmax() % SIZE[1] < SIZE[1] // 2
                hit = 100 * is_hit if clip_id != "c" and frame in BOX_FRAMES else np.nan
                cc = scipy.stats.pearsonr(image.ravel(), gaze.ravel()).statistic
                rows.append((clip_id, frame, cc, scipy.stats.entropy(gaze.ravel(), image.ravel()), hit))
    return pd.DataFrame(rows, columns=["clip_id", "frame", "cc", "kld", "causal_hit"]).set_index(["clip_id", "frame"])


def compute_jackknife_interval(values):
    """Return the mean of a Series indexed by clip and frame, and the bounds of its leave-one-clip-out t interval."""
    replicates = [values.drop(clip_id).mean() for clip_id in values.index.unique("clip_id")]
    standard_error = np.sqrt((len(replicates) - 1) * np.var(replicates))
    return values.mean(), *scipy.stats.t.interval(0.95, len(replicates) - 1, values.mean(), standard_error)


def test_paired_differences_equal_pandas_on_the_shared_frames(dataset, maps, run_paths):
    blurred, sharp = (
        compute_expected_scores(dataset, model).query("frame >= 2 and (clip_id != 'b' or frame < 8)")
        for model in maps.values()
    )
    comparison = compare(run_paths, by=["weather"])
    for metric in "cc", "kld":
        differences, actual = (sharp - blurred)[metric], comparison.differences["sharp"][metric]
        assert (actual.value, actual.low, actual.high) == pytest.approx(compute_jackknife_interval(differences), 1e-5)
        assert (actual.n, actual.protocol["counts"]["frames"]) == (4, len(differences))
        for weather, values in differences.groupby(lambda index: WEATHER[index[0]]):
            group = actual.protocol["breakdowns"]["weather"][weather]
            expected = compute_jackknife_interval(values)
            assert (group["value"], group["low"], group["high"]) == pytest.approx(expected, 1e-5)
    for name, expected in ("blurred", blurred), ("sharp", sharp):
        assert {key: comparison.runs[name][key].value for key in expected} == pytest.approx(dict(expected.mean()))
    assert comparison.differences["sharp"]["causal_hit"].value == pytest.approx((sharp - blurred).causal_hit.mean())
    assert comparison.runs["blurred"]["nss_human"] == comparison.runs["sharp"]["nss_human"]
    assert "same 44 frames of 4 clips" in comparison.notes[0] and "7 of 51 frames are excluded" in comparison.notes[1]


def test_interval_equals_the_paired_t_test_for_clips_of_equal_length(dataset, maps):
    frames_by_clip = dict.fromkeys(CLIP_IDS, np.arange(3))
    # The second model is stored as log densities, which is not a difference in protocol.
    log_maps = {clip_id: np.log(images) for clip_id, images in maps["sharp"].items()}
    blurred = score_maps(select_frames(maps["blurred"], frames_by_clip), dataset)
    sharp = score_maps(select_frames(log_maps, frames_by_clip), dataset, log_density=True)
    actual = compare([blurred, sharp], names=["a", "b"]).differences["b"]["nss"]
    expected = scipy.stats.ttest_rel(*(run.to_table()["nss"].to_numpy() for run in (sharp, blurred)))
    assert (actual.low, actual.high) == pytest.approx(tuple(expected.confidence_interval()))


def test_clip_that_one_run_does_not_have_is_excluded(dataset, maps, runs):
    partial = score_maps({"c": maps["blurred"]["c"], "t1": maps["blurred"]["t1"]}, dataset)
    comparison = compare([runs["blurred"], partial], names=["a", "b"])
    assert {score.value for score in comparison.differences["b"].values()} == {0}
    assert comparison.runs["a"].to_table()["clip_id"].to_pylist() == ["c", "t1"]
    with pytest.raises(InputError, match="no frame is scored in all of them"):
        compare([runs["blurred"], score_maps([("a", 0, maps["sharp"]["a"][0])], dataset)], names=["a", "b"])


def test_saved_run_loads_unchanged(runs, run_paths):
    loaded = SaliencyScores.load(run_paths[0])
    assert loaded == runs["blurred"] == copy.deepcopy(loaded)
    assert all(loaded.to_table(per).equals(runs["blurred"].to_table(per)) for per in ("clip", "frame"))
    assert loaded["kld"].protocol["breakdowns"] == {}


def test_corrupt_foreign_and_newer_files_are_rejected(runs, run_paths, tmp_path):
    content, path = run_paths[0].read_bytes(), tmp_path / "run.parquet"
    column = pq.read_metadata(run_paths[0]).row_group(0).column(30)
    offset = column.data_page_offset + column.total_compressed_size - 5
    for data, message in [
        (content[:-100], "not a readable saliency run"),
        (content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :], "checksum"),
        (content.replace(b'"format":1', b'"format":2'), "its format is 2"),
    ]:
        path.write_bytes(data)
        with pytest.raises(InputError, match=message):
            SaliencyScores.load(path)
    runs["sharp"].write_table(table_path := tmp_path / "table.parquet")
    with pytest.raises(InputError, match="no run metadata"):
        compare([run_paths[0], table_path])
    with pytest.raises(InputError, match="did not write it"):
        runs["sharp"].save(table_path)


def test_different_datasets_boxes_protocols_and_kinds_are_rejected(dataset, maps, run_paths, tmp_path):
    item = [("b", 4, maps["sharp"]["b"][4])]
    copied = drivegaze.open(shutil.copytree(dataset.path, tmp_path / "copy"))
    add_boxes(copied, tmp_path / "boxes.csv", right=0.4)
    for run, options, message in [
        (score_maps(item, dataset, size=(18, 32)), {}, "size.* each clip's own in blurred, 32x18 in model"),
        (score_maps(item, dataset, jitter=True), {}, "--jitter"),
        (score_maps(item, copied), {}, "causal objects' boxes differs"),
        (score_maps(item, build_gaze_dataset(tmp_path, ["b"])), {}, "the dataset, or its revision"),
        (VIDEO_RUN, {}, r"only with each other, got .*local\.json"),
        (run_paths[1], {"settings": Settings(size=(8, 8)), "gaze": dataset.path}, "got --gaze, --size"),
        (run_paths[1], {"by": "colour"}, "--by must be one of time_to_collision, .*weather.*got 'colour'"),
    ]:
        with pytest.raises(InputError, match=message):
            compare([run_paths[0], run], **options)
    with pytest.raises(InputError, match="--by applies only"):
        compare([VIDEO_RUN] * 2, names=["a", "b"], by=["weather"])


def test_run_without_boxes_is_compared_on_the_other_metrics(dataset, maps, runs, tmp_path):
    shutil.copytree(dataset.path, tmp_path / "copy", ignore=shutil.ignore_patterns("boxes.parquet"))
    run = score_maps({"b": maps["sharp"]["b"]}, tmp_path / "copy")
    comparison = compare([run, runs["blurred"]], names=["old", "new"], by="weather")
    assert "causal_hit" not in comparison.differences["new"] and "cc" in comparison.differences["new"]
    assert re.search(r"Causal hit.*\n.*\n\| old \|.* - \|\n\| new \|.*\d\** \|\n", comparison.markdown())


def test_tables_show_baselines_and_escape_names(run_paths):
    comparison = compare(run_paths, names=["Center bias", "a_b|<i>&"], by=["weather"])
    html = MarkdownIt().enable("table").render(comparison.markdown())
    assert html.count("<table>") == 5 and "<i>" not in html
    for text in "Center bias (built in)", "Human ceiling", "a_b|&lt;i&gt;&amp; minus Center bias", "=1+1":
        assert text in html
    main_table = comparison.markdown().split("\n\n")[0]
    assert (
        re.findall(r"\*\*(.*?)\*\*", main_table.splitlines()[3])[1] == f"{comparison.runs['a_b|<i>&']['cc'].value:.3f}"
    )
    for table in re.findall(r"(?s)\\begin.*?\\end", comparison.latex()):
        assert len({len(re.findall(r"(?<!\\)&", row)) for row in table.splitlines() if row.endswith(r"\\")}) == 1
    assert "Weather" in comparison.latex() and "Weather" not in compare(run_paths).latex()


def test_long_breakdown_is_split_between_groups(run_paths, monkeypatch):
    monkeypatch.setattr("vidsyn_eval.report.saliency_comparison._MAX_TABLE_ROWS", 8)
    tables = re.findall(r"(?s)\| Weather .*?\n\n", compare(run_paths, by="weather").markdown())
    assert [table.splitlines()[2].split()[1] for table in tables] == ["**=1+1**", "**rain**"]


def test_compare_command_prints_csv_and_json(run_paths):
    expected = compare(run_paths, by="weather").differences["sharp"]["sim"]
    output = run_eval_command("compare", *run_paths, "--by", "weather", "--csv").stdout
    rows = (
        pd.read_csv(io.StringIO(output)).query("minus == 'blurred' and metric == 'sim'").fillna("").set_index("group")
    )
    assert list(rows.index) == ["", "'=1+1", "rain"]
    assert tuple(rows.loc["", ["value", "low", "high"]]) == pytest.approx((expected.value, expected.low, expected.high))
    assert rows.value["rain"] == pytest.approx(expected.protocol["breakdowns"]["weather"]["rain"]["value"])
    output = json.loads(run_eval_command("compare", *run_paths, "--json").stdout)
    assert output["differences"]["sharp"]["sim"]["high"] == expected.high


def test_saliency_command_writes_the_run_and_tables(dataset, maps, predictions, tmp_path):
    arguments = "saliency", predictions, "--gaze", dataset.path, "--log-density", "--held-out", 0, "--table"
    run_eval_command(*arguments, tmp_path / "frames.csv", "--per", "frame", "--save", tmp_path / "run.parquet")
    expected = compute_expected_scores(dataset, maps["sharp"])
    frames = pd.read_csv(tmp_path / "frames.csv", index_col=["clip_id", "frame"])
    pd.testing.assert_frame_equal(frames[expected.columns], expected, check_dtype=False)
    assert frames.time_to_collision_s["b", 5] == -0.2 and frames.time_to_collision_s["c"].isna().all()
    run = SaliencyScores.load(tmp_path / "run.parquet")
    for name, read_table, weather in ("frames.csv", pd.read_csv, "'=1+1"), ("clips.parquet", pd.read_parquet, "=1+1"):
        run.write_table(tmp_path / name)
        clips = read_table(tmp_path / name).set_index("clip_id")
        pd.testing.assert_frame_equal(clips[expected.columns], expected.groupby("clip_id").mean(), check_dtype=False)
        assert (clips.weather["b"], clips.scored_frames["a"]) == (weather, 14)
    run.write_table(tmp_path / "clips.parquet", "frame")
    assert len(pd.read_parquet(tmp_path / "clips.parquet")) == len(expected)
    (tmp_path / "notes.csv").write_text("clip_id,frame\n")
    with pytest.raises(InputError, match="did not write it"):
        run.write_table(tmp_path / "notes.csv")


def test_baselines_have_a_causal_hit_rate(dataset, runs):
    table = runs["sharp"].to_table("frame").to_pandas().dropna(subset="causal_hit")
    bias = build_baselines(dataset.handle, "test", 1).get_center_bias("a")
    assert set(table.causal_hit_centre) == {100 * (bias.sum(axis=0).argmax() < bias.shape[1] / 2)}
    # The subjects' gaze crosses the middle of the frame, at 960 screen pixels, on frame 8.
    assert set(table.query("frame < 8").causal_hit_human) == {100}
    assert set(table.query("frame > 8").causal_hit_human) == {0}
    assert runs["sharp"]["causal_hit"].n == 3


@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_ties_and_flat_maps_do_not_inflate_the_hit_rate(dtype):
    mask = render_box_mask(np.array([[-0.1, 0, 0.25, 0.5], [0.125, 0, 0.25, 0.5]]), SIZE)
    image = np.zeros(SIZE, dtype)
    assert PredictedMap(image).compute_peak_percentage(mask) == 12.5
    image[0, 0] = image[17, 16] = image[18, 15] = image[-1, -1] = 7
    assert PredictedMap(image).compute_peak_percentage(mask) == 25
    image[17, 15] = 8
    assert PredictedMap(image).compute_peak_percentage(mask) == 100
    # Interpolation adds rounding errors to a plateau, which must not break its ties.
    plateau = np.full((5, 7), 77, dtype)
    plateau[-1, -1] = 0
    resized = resize_bilinear(plateau, SIZE)
    assert PredictedMap(resized).compute_peak_percentage(mask) == 100 * mask[resized > 76.999].mean()


def test_report_shows_the_best_and_worst_clips(dataset, predictions, tmp_path):
    path = tmp_path / "report.html"
    options = "--log-density", "--held-out", 0, "--by", "weather", "--report", path, "--save", tmp_path / "run.parquet"
    run_eval_command("saliency", predictions, "--gaze", dataset.path, *options)
    html = path.read_text("utf-8")
    assert re.findall(r"<h3><bdi>(\w+)", html) == ["a", "b", "t1", "c"]
    assert "<script" not in html and "hits a &lt;script&gt;" in html and "Weather: rain" in html
    urls = re.findall(r'src="(.*?)"', html)
    assert len(urls) == 4 * 4 * 2 and all(url.startswith("data:image/jpeg") for url in urls)
    # On the first frame of `a`, both heatmaps are yellowest at the gaze.
    for url in urls[:2]:
        image = cv2.imdecode(np.frombuffer(base64.b64decode(url.split(",")[1]), np.uint8), cv2.IMREAD_COLOR).astype(int)
        position = np.unravel_index((image[..., 1] - image[..., 0]).argmax(), image.shape[:2])
        assert np.divide(position, image.shape[:2]) == pytest.approx((320 / 1080, 130 / 1920), abs=0.05)
    moved = drivegaze.open(dataset.path, roots={"clips": tmp_path})
    write_saliency_report(path, SaliencyScores.load(tmp_path / "run.parquet"), predictions, moved)
    assert path.read_text("utf-8").count("Its video is missing or unreadable.") == 4
