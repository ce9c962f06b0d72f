"""AOI measures and summaries, against pandas, SciPy and the simulated subjects' reaction times."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError
from drivegaze.aoi import compute_aoi_table, summarize_aoi
from drivegaze.cli import app
from drivegaze.gaze.visual_angle import parse_geometry
from drivegaze.importers import import_dataset
from drivegaze.logs.viewing_geometry import read_log_geometry
from drivegaze.synthetic import display, write_study
from drivegaze.synthetic.eye_movements import SubjectProfile
from helpers.dataset_fixtures import make_gaussian_map, write_precomputed_dataset
from helpers.import_fixtures import write_dreyeve, write_scout_file
from helpers.studies import make_fixed_gaze, write_log

KEYS = ["clip_id", "subject", "presentation", "object"]
HEADER = "clip_id,frame,object,kind,causal,x0,y0,x1,y1\n"


def build_study(root, clip_count, subject_count, size):
    write_study(root, clips=clip_count, subjects=subject_count, size=size, workers=1)
    tables = {name: root / f"{name}.csv" for name in ("playlists", "annotations")}
    dataset = root.with_name(f"{root.name}-dataset")
    drivegaze.build_maps(root / "logs", dataset, clips=root / "clips", maps=False, keep_names=True, workers=1, **tables)
    drivegaze.add_boxes(dataset, root / "boxes.csv")
    return drivegaze.open(dataset)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    return root, build_study(root, 3, 3, (72, 128))


def compute_expected_table(dataset, boxes_path, margin):
    """Merge the Parquet and CSV files with pandas. `margin` is (x, y) in fractions of the frame."""
    gaze = pd.read_parquet(dataset.path / "gaze").sort_values(["clip_id", "presentation", "time_us"])
    previous = gaze.groupby(["clip_id", "presentation"])[["event", "time_us"]].shift()
    gaze["fixation"] = ((previous["event"] != "fixation") | (gaze["time_us"] - previous["time_us"] > 75_000)).cumsum()
    clips = dataset.clips[["clip_id", "abnormal_frame", "collision_frame", "num_frames"]]
    boxes = pd.read_csv(boxes_path, dtype={"object": str, "causal": bool})
    pairs = (
        gaze.query("event == 'fixation'").merge(boxes).merge(clips).assign(time_s=lambda rows: rows["time_us"] / 1e6)
    )
    for axis, growth in zip("xy", margin, strict=True):
        low, high = (pairs[f"{axis}0"] - growth).astype("f4"), (pairs[f"{axis}1"] + growth).astype("f4")
        pairs = pairs[pairs[axis].between(low, high)]
    measures = pairs.groupby(KEYS).agg(
        sample_count=("x", "size"), fixation_count=("fixation", "nunique"), first_fixation_s=("time_s", "min")
    )
    measures["time_s"] = pairs[pairs["frame"] >= pairs["abnormal_frame"]].groupby(KEYS)["time_s"].min()
    objects = boxes[["clip_id", "object", "kind", "causal"]].drop_duplicates()
    table = dataset.recordings.merge(objects).merge(clips).merge(measures.reset_index(), how="left")
    return table.assign(
        dwell_time_s=table["sample_count"].fillna(0) / table["rate_hz"],
        fixation_count=table["fixation_count"].fillna(0),
        time_to_first_fixation_s=table["time_s"] - table["abnormal_frame"].astype(float) / 30,
        lead_time_s=table["collision_frame"].astype(float) / 30 - table["time_s"],
        censored=table["time_s"].isna(),
        hit=table["time_s"] < table["collision_frame"].astype(float) / 30,
        trial_duration_s=table["duration_us"] / 1e6,
    )


@pytest.mark.parametrize("margin_deg", [0, 1.5])
def test_every_column_equals_pandas_computation(study, margin_deg):
    root, dataset = study
    table = compute_aoi_table(dataset, margin_deg=margin_deg, geometry="48x27cm@60cm")
    margin_cm = 60 * np.tan(np.radians(margin_deg))
    expected = compute_expected_table(dataset, root / "boxes.csv", (margin_cm / 48, margin_cm / 27))[table.columns]
    tables = (rows.sort_values(KEYS, ignore_index=True) for rows in (table, expected))
    pd.testing.assert_frame_equal(*tables, check_dtype=False, rtol=0, atol=2e-6)
    assert 0 < table["censored"].sum() < len(table)
    assert table["fixation_count"].max() > 1


def test_overlapping_full_frame_boxes_both_count_all_fixations(study, tmp_path):
    clip = next(iter(study[1]))
    rows = [f"{clip.clip_id},{frame},{name},car,0,0,0,1,1\n" for frame in range(clip.num_frames) for name in "ab"]
    (tmp_path / "boxes.csv").write_text(HEADER + "".join(rows))
    table = compute_aoi_table(study[1], boxes=tmp_path / "boxes.csv")
    expected_counts = [len(fixations) for fixations in clip.scanpaths().values() for _ in "ab"]
    assert table["fixation_count"].tolist() == expected_counts


@pytest.mark.thorough
def test_lead_times_agree_with_simulated_reaction_times(tmp_path):
    dataset = build_study(tmp_path / "study", 16, 6, (90, 160))
    table = compute_aoi_table(dataset, margin_deg=1, geometry="528x297mm@630mm").query("causal").merge(dataset.clips)
    delays_s = (table["collision_frame"] - table["abnormal_frame"]).astype(float) / 30 - table["lead_time_s"]
    # A subject who already looks at the entity when the hazard begins has no reaction time.
    medians_s = delays_s[delays_s > 0.15].groupby(table["subject"]).median()
    expected_s = [SubjectProfile.from_seed(0, int(name[-2:])).reaction_time_s for name in medians_s.index]
    assert (medians_s - expected_s).between(0.02, 0.12).all()  # the saccade to the entity takes at least 21 ms
    assert np.corrcoef(medians_s, expected_s)[0, 1] > 0.8


def test_summary_equals_scipy_kaplan_meier_estimate(study):
    dataset, rng = study[1], np.random.default_rng(0)
    clips = dataset.clips.sample(300, replace=True, random_state=0)
    lead_s, end_s = rng.normal(0.5, 0.6, 300).round(1), np.minimum(rng.normal(0.3, 0.6, 300).round(1), 0)
    is_hit = (lead_s > 0) & (-lead_s < end_s)
    table = pd.DataFrame({"clip_id": clips["clip_id"].to_numpy(), "kind": "car", "causal": True, "hit": is_hit})
    table["lead_time_s"], table["first_fixation_s"] = np.where(is_hit, lead_s, np.nan), 0.0
    table["trial_duration_s"] = clips["collision_frame"].to_numpy(float) / 30 + end_s + 1e-5
    curve = stats.ecdf(stats.CensoredData(-lead_s[is_hit], right=end_s[~is_hit])).cdf
    (row,) = summarize_aoi(table, dataset).itertuples()
    assert row.hit_rate == pytest.approx(curve.evaluate(0))
    assert row.hit_rate > is_hit.mean()
    assert row.lead_time_s == pytest.approx(curve.evaluate(np.arange(-3, 0, 0.1) + 0.05).sum() * 0.1)
    assert row.median_lead_time_s == -curve.quantiles[curve.probabilities >= 0.5][0]


def test_intervals_resample_clips_instead_of_rows(study):
    dataset = study[1]
    table = compute_aoi_table(dataset).query("causal")
    is_miss = table["clip_id"] == "scene_0000"
    table = table.assign(hit=~is_miss, lead_time_s=np.where(is_miss, np.nan, 1.0))
    (row,) = summarize_aoi(pd.concat([table] * 20, ignore_index=True), dataset, None).itertuples()
    assert (row.clip_count, row.hit_rate, row.lead_time_s) == pytest.approx((3, 2 / 3, 2 / 3))
    assert (row.hit_rate_low, row.hit_rate_high) == (0, 1)
    (row,) = summarize_aoi(table.assign(hit=True, lead_time_s=1.0), dataset, None).itertuples()
    assert row.hit_rate_low == pytest.approx(stats.binomtest(3, 3).proportion_ci(method="wilson").low)
    assert summarize_aoi(table, dataset, "accident_type")["clip_count"].sum() == 3
    assert summarize_aoi(table.assign(causal=False), dataset).empty
    with pytest.raises(InputError, match="--by must be one of kind"):
        summarize_aoi(table, dataset, "color")


def test_dataset_of_maps_has_map_and_area_fractions(tmp_path):
    dataset = write_precomputed_dataset(tmp_path)
    rows = [f"pictures,{frame},1,car,1,0.1,0.2,0.3,0.5\n" for frame in (0, 2, 3, 7)] + ["pictures,7,2,bus,0,0,0,1,1\n"]
    (tmp_path / "boxes.csv").write_text(HEADER + "".join(rows))
    table = compute_aoi_table(dataset, boxes=tmp_path / "boxes.csv")
    expected = np.mean([image[36:90, 32:96].sum() / image.sum() for image in map(make_gaussian_map, (2, 3))])
    assert table["frame_count"].tolist() == [2, 0]  # frames 0 and 7 have no gaze
    np.testing.assert_allclose(table[["map_fraction", "area_fraction"]], [[expected, 0.06], [np.nan] * 2], rtol=1e-5)
    assert summarize_aoi(table, dataset)["map_fraction"].tolist() == [pytest.approx(expected)]


def test_repeated_trials_have_own_rows_and_excluded_ones_have_none(tmp_path):
    stimuli = [("a", 0.4, make_fixed_gaze(x, 500)) for x in (500, 1500)]
    write_log(tmp_path / "logs/0.tsv", [stimuli[0], ("b", *stimuli[0][1:]), stimuli[1]])
    write_log(tmp_path / "logs/1.tsv", stimuli[1:], subject="P02")
    drivegaze.build_maps(tmp_path / "logs", tmp_path / "dataset", maps=False, labels="log", exclude=["S002"], workers=1)
    (tmp_path / "boxes.csv").write_text(HEADER + "a,0,1,car,1,0,0,0.5,1\n")
    table = compute_aoi_table(tmp_path / "dataset", boxes=tmp_path / "boxes.csv")
    assert table[["subject", "hit", "censored"]].to_numpy().tolist() == [["S001", True, False], ["S001", False, True]]
    assert table["dwell_time_s"].tolist() == pytest.approx([9 / 250, 0])
    (row,) = summarize_aoi(table, tmp_path / "dataset").itertuples()
    assert row.hit_rate == 0.5
    assert np.isnan(row.lead_time_s)  # no collision is annotated


def test_gaps_of_imported_samples_end_fixations(tmp_path):
    root = write_dreyeve(tmp_path)
    for run_id in ("37", "38"):
        write_scout_file(tmp_path / f"gaze_data/{run_id}.txt", 40)
    import_dataset("dreyeve", root, tmp_path / "dataset", gaze_root=tmp_path / "gaze_data", workers=1)
    clips = list(drivegaze.open(tmp_path / "dataset"))
    rows = [f"{clip.clip_id},{frame},1,car,1,0,0,1,1\n" for clip in clips for frame in range(clip.num_frames)]
    (tmp_path / "boxes.csv").write_text(HEADER + "".join(rows))
    table = compute_aoi_table(tmp_path / "dataset", boxes=tmp_path / "boxes.csv")
    assert table["fixation_count"].tolist() == [len(*clip.scanpaths().values()) for clip in clips]
    assert table["fixation_count"].min() > 30


def test_command_writes_spreadsheet_safe_tables(study, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("boxes.csv").write_text(HEADER + "scene_0000,0,-1,=1+1,1,0,0,0.01,0.01\n")
    log = next((study[0] / "logs").iterdir())
    arguments = ["aoi", str(study[1].path), "--boxes", "boxes.csv", "--summary", "summary.csv", "--margin", "1"]
    for _ in range(2):
        result = CliRunner().invoke(app, [*arguments, "--out", "aoi.csv", "--geometry", str(log)])
        assert result.exit_code == 0, result.exception
    assert pd.read_csv("aoi.csv")[["object", "kind", "censored"]].to_numpy().tolist() == [["'-1", "'=1+1", True]] * 3
    assert pd.read_csv("summary.csv")[["kind", "hit_rate"]].to_numpy().tolist() == [["'=1+1", 0]]
    assert "Pass --geometry" in str(CliRunner().invoke(app, [*arguments, "--out", "aoi.csv"]).exception)
    assert "not earlier output" in str(CliRunner().invoke(app, [*arguments, "--out", "boxes.csv"]).exception)


def test_program_can_create_dataframes_despite_its_pandas_blocker(study, tmp_path):
    options = ["--out", tmp_path / "aoi.parquet", "--summary", tmp_path / "summary.csv", "--by", "accident_type"]
    subprocess.run([sys.executable, "-m", "drivegaze", "aoi", study[1].path, *options], check=True)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "aoi.parquet"), compute_aoi_table(study[1]))


def test_geometry_converts_angles_of_letterboxed_frames():
    geometry = parse_geometry("53,3 x 30 cm @ 0.6 m")
    assert geometry.to_pixels(45, (480, 640)) == pytest.approx(600 / 300 * 480)
    assert geometry.to_degrees(geometry.to_pixels(2, (480, 640)), (480, 640)) == pytest.approx(2)
    assert parse_geometry("90deg").get_distance_px((480, 640)) == pytest.approx(320)
    for text in ("53x30@65", "0cm@65cm", "180deg"):
        with pytest.raises(InputError, match="must be"):
            parse_geometry(text)


def test_geometry_is_read_from_logs(study, tmp_path):
    for log in (study[0] / "logs").iterdir():
        geometry = parse_geometry(read_log_geometry(log))
        assert (geometry.screen_width_mm, geometry.screen_height_mm) == (528, 297)
        assert geometry.distance_mm == pytest.approx(display.EYE_DISTANCE_MM, abs=15)
    session_log = Path(__file__).parents[1] / "fixtures/format1/P01_a.sitting.tsv"
    details = pd.read_csv(session_log, sep="\t").dropna(subset="details").set_index("kind")["details"].map(json.loads)
    geometry = parse_geometry(read_log_geometry(session_log))
    assert geometry.screen_width_mm == pytest.approx(details["setup"]["screen_mm"][0], abs=0.5)
    distances_mm = [point["distance_mm"] for point in details["validation"]["points"]]
    assert geometry.distance_mm == pytest.approx(min(distances_mm), abs=10)
    with pytest.raises(InputError, match="does not state the viewing geometry"):
        read_log_geometry(write_log(tmp_path / "log.tsv", [("a", 0.1, make_fixed_gaze(9, 9))]))
