"""The quality report, on synthetic subjects with injected data quality problems."""

import base64
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import drivegaze
from drivegaze import InputError
from drivegaze.report import agreement, charts, map_analysis, sample_statistics, write_report
from drivegaze.report.agreement import compute_dispersion, compute_leave_one_out_nss
from drivegaze.report.statistics import estimate_mean
from drivegaze.utils.workers import WorkerPool
from helpers.dataset_fixtures import get_gaze_position, make_gaussian_map, write_precomputed_dataset
from helpers.studies import (
    make_fixed_gaze,
    make_prolab_table,
    make_random_gaze,
    write_indexed_video,
    write_log,
    write_table,
)

# Each of these subjects has one quality problem, and a name that needs escaping or a special font.
LOSSY, NOISY = "$x$ ${", "<script>document.title='injected'</script>"
SHIFTED, OFF_STIMULUS = "张伟", '"><img src=x onerror=alert(1)>'
SUBJECTS = ["A", "B", "C", "D", LOSSY, NOISY, SHIFTED, OFF_STIMULUS]
CLIP_IDS, COLLISION_FRAME = ["c0", "c1", "c2", "c3"], 90


class ParsedReport(HTMLParser):
    """The `tags`, `tables` and whitespace-normalized `text` of the HTML file at `path`."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.tables, self.text, self._cell_text = [], {}, "", None
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._cell_text = ""

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self._rows[-1].append(self._cell_text.strip())
            self._cell_text = None

    def handle_data(self, data):
        self.text += data
        if self._cell_text is not None:
            self._cell_text += data

    def get_table(self, table_id):
        """Return the cells by the text of their row's first cell, and then by column heading."""
        header, *rows = self.tables[table_id]
        return {row[0]: dict(zip(header, row, strict=True)) for row in rows}

    def find_images(self, image_format):
        images = [attributes for tag, attributes in self.tags if tag == "img"]
        return [image for image in images if image["src"].startswith(f"data:image/{image_format}")]


def make_gaze(subject, clip_index):
    """Return gaze that follows a clip-specific target, with a large error until one second before the collision."""

    def compute_positions(times_s):
        rng = np.random.default_rng([SUBJECTS.index(subject), clip_index])
        target = [[500 + 250 * clip_index], [350 + 120 * clip_index]] + 40 * np.array(
            [np.sin(times_s), np.cos(times_s)]
        )
        error = rng.normal(0, 1, (2, 8))[:, (times_s * 2).astype(int)] * np.where(times_s < 2, 35, 5)
        x, y = target + error + rng.normal(0, 9 if subject == NOISY else 1, target.shape)
        x = x + 180 * (subject == SHIFTED) - 3000 * ((subject == OFF_STIMULUS) & (times_s % 1 > 0.7))
        is_invalid = (subject == LOSSY) & (times_s % 1 > 0.6)
        return np.where(is_invalid, np.nan, x), np.where(is_invalid, np.nan, y)

    return compute_positions


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    for clip_id in CLIP_IDS:
        write_indexed_video(directory / "clips" / f"{clip_id}.mp4", 105, size=(180, 320))
    for subject_index, subject in enumerate(SUBJECTS):
        stimuli = [(clip_id, 3.5, make_gaze(subject, index)) for index, clip_id in enumerate(CLIP_IDS)]
        table = make_prolab_table(stimuli, subject=subject, rate_hz=125, media=(320, 180))
        since_onset_s = (table["Recording timestamp"] / 1e6 - 1) % 3.5
        in_saccade = (table["Eye movement type"] == "Fixation") & (since_onset_s % 0.5 < 0.04) & (since_onset_s < 2)
        table.loc[in_saccade, "Eye movement type"] = "Saccade"
        write_table(directory / "logs" / f"{subject_index}.tsv", table)
    annotations = pd.DataFrame({"clip_id": CLIP_IDS, "collision_frame": COLLISION_FRAME})
    inputs = {"clips": directory / "clips", "annotations": write_table(directory / "annotations.csv", annotations)}
    options = {"keep_names": True, "labels": "log", "maps": False, "workers": 1}
    drivegaze.build_maps(directory / "logs", directory / "dataset", **inputs, **options)
    return directory


@pytest.fixture(scope="module")
def report(study):
    return write_report(study / "dataset", study / "report.html", workers=1)


@pytest.fixture
def without_charts(monkeypatch):
    """Skip the charts, which take most of the time of a small report, in tests that check only text and numbers."""
    for name in ("plot_histogram", "plot_curve", "plot_density"):
        monkeypatch.setattr(charts, name, lambda *_: "data:,")


def compute_reference_points(dataset):
    """Return each trial's gaze point on each frame in pixels, computed independently with pandas."""
    samples = pd.concat(clip.points() for clip in dataset).query("event != 'saccade'")
    groups = samples.groupby(["clip_id", "frame", "presentation"])
    points = samples[(groups.cumcount() == groups["x"].transform("size") // 2).to_numpy()]
    return points.assign(x=points["x"].astype(float) * 320, y=points["y"].astype(float) * 180)


def compute_reference_nss(centers, positions, size_xy, sigma):
    """Return the NSS at `positions` by its definition, with the mean and deviation of a rendered map."""
    columns, rows = np.meshgrid(*((np.arange(2 * side) + 0.5) / 2 for side in size_xy), sparse=True)

    def evaluate_map(x, y):
        return sum(np.exp(-((x - a) ** 2) / 2 / sigma**2) * np.exp(-((y - b) ** 2) / 2 / sigma**2) for a, b in centers)

    gaze_map = evaluate_map(columns, rows)
    return (evaluate_map(*positions.T) - gaze_map.mean()) / gaze_map.std()


@given(st.integers(0, 2**32 - 1), st.floats(2, 30))
def test_closed_form_nss_matches_rendered_map(seed, sigma):
    rng, size_xy = np.random.default_rng(seed), np.array([64, 36])
    points, baseline_points = rng.random((2, 5, 2)) * size_xy, rng.random((2, 3, 2)) * size_xy
    points[rng.random((2, 5)) < 0.3] = np.nan
    subjects = rng.integers(0, 4, 5)
    scores, baselines = compute_leave_one_out_nss(
        points, subjects[:, None] != subjects, baseline_points, size_xy, sigma
    )
    for frame, trial in np.ndindex(scores.shape):
        other_points = points[frame, (subjects != subjects[trial]) & ~np.isnan(points[frame, :, 0])]
        expected = np.full(4, np.nan)
        if len(other_points) and not np.isnan(points[frame, trial, 0]):
            positions = np.vstack([points[frame, trial], baseline_points[frame]])
            expected = compute_reference_nss(other_points, positions, size_xy, sigma)
        actual = [scores[frame, trial], baselines[frame, trial]]
        assert actual == pytest.approx([expected[0], expected[1:].mean()], rel=2e-3, abs=2e-3, nan_ok=True)


def test_scores_are_independent_of_chunk_size(monkeypatch):
    rng, is_other_subject = np.random.default_rng(0), ~np.eye(4, dtype=bool)
    points, baseline_points = rng.random((50, 4, 2)) * 36, rng.random((50, 3, 2)) * 36

    def compute_scores():
        nss = compute_leave_one_out_nss(points, is_other_subject, baseline_points, np.array([64, 36]), 3)
        return [*nss, compute_dispersion(points, is_other_subject)]

    expected_scores = compute_scores()
    monkeypatch.setattr(agreement, "_PAIRS_PER_CHUNK", 7 * 16)
    for actual, expected in zip(compute_scores(), expected_scores, strict=True):
        np.testing.assert_allclose(actual, expected)


def test_confidence_intervals_match_scipy():
    values = np.random.default_rng(0).normal(size=(9, 3))
    values[5:, 1] = values[2:, 2] = np.nan
    result = estimate_mean(values)
    for column in (0, 1):
        expected = stats.ttest_1samp(values[:, column], 0, nan_policy="omit").confidence_interval()
        assert (result.low[column], result.high[column]) == pytest.approx(tuple(expected))
    assert np.isnan(result.low[2])
    assert result.mean[2] == pytest.approx(values[:2, 2].mean())


def test_injected_problems_rank_worst_and_are_flagged(study, report):
    trials, subjects = report.trials, report.subjects
    outliers = {"data_loss": LOSSY, "precision_px": NOISY, "off_stimulus": OFF_STIMULUS, "offset_px": SHIFTED}
    for measure, subject in (outliers | {"agreement": SHIFTED}).items():
        assert [trials.labels["subject"][row] for row in trials.find_worst_rows(measure, 4)] == [subject] * 4
    assert subjects[LOSSY].data_loss == pytest.approx(1.2 / 3.5, abs=0.01)
    assert subjects[OFF_STIMULUS].off_stimulus == pytest.approx(0.9 / 3.5, abs=0.01)
    # Noise of 9 screen pixels per axis gives an RMS distance of 18, and one clip pixel is 6 screen pixels.
    assert subjects[NOISY].precision_px == pytest.approx(18 / 6, rel=0.05)
    assert subjects[SHIFTED].offset_xy == pytest.approx((180 / 6, 0), abs=1)
    text = ParsedReport(study / "report.html").text
    assert {subject for subject in SUBJECTS if f"{subject} is an outlier" in text} == set(outliers.values())
    assert re.search(rf"{SHIFTED} is an outlier: agreement of \S+; offset of (29|30|31) px right", text)


def test_tables_match_pandas(study, report):
    trials, page = drivegaze.open(study / "dataset").recordings, ParsedReport(study / "report.html")
    for column, table_id in (("subject", "subject-table"), ("clip_id", "clip-table")):
        cells = page.get_table(table_id)
        assert set(cells) == set(trials[column])
        for name, group in trials.groupby(column):
            assert cells[name]["Data loss"] == f"{np.average(group.data_loss, weights=group.duration_us):.1%}"
            assert cells[name]["Precision (px)"] == f"{group.precision_px.median():.1f}"
            assert cells[name]["Off stimulus"] == f"{group.num_off_picture.sum() / group.num_valid.sum():.1%}"


def test_center_bias_and_collision_effects_match_pandas(study, report):
    dataset = drivegaze.open(study / "dataset")
    points = compute_reference_points(dataset)
    is_central = points.x.between(80, 240, "left") & points.y.between(45, 135, "left")
    assert report.center_bias.central_fraction == pytest.approx(is_central.mean(), abs=0.002)
    assert report.center_bias.mean_xy == pytest.approx((points.x.mean() / 320, points.y.mean() / 180), abs=0.002)
    assert report.center_bias.std_xy == pytest.approx((points.x.std() / 320, points.y.std() / 180), abs=0.002)

    pairs = points.merge(points, on=["clip_id", "frame"]).query("subject_x < subject_y")
    samples = pd.concat(clip.points() for clip in dataset)
    measures = {
        "dispersion": pairs.assign(value=np.hypot(pairs.x_x - pairs.x_y, pairs.y_x - pairs.y_y)),
        "saccades": samples.assign(value=100.0 * (samples.event == "saccade")),
    }
    for measure, rows in measures.items():
        frames = rows.groupby(["clip_id", "frame"]).value.mean().reset_index()
        bins = frames.groupby(["clip_id", (frames.frame - COLLISION_FRAME) // 6]).value.mean().unstack()
        effect = report.collision[measure]
        np.testing.assert_allclose(effect.curve.mean[:18], bins.mean(), atol=1e-9)
        np.testing.assert_allclose((effect.curve.high - effect.curve.mean)[:18], bins.sem() * 3.182446, atol=1e-5)
        expected_difference = bins.loc[:, -5:-1].mean(axis=None) - bins.loc[:, :-6].mean(axis=None)
        assert effect.difference.mean == pytest.approx(expected_difference)
    assert report.collision["agreement"].difference.low > 0 > report.collision["dispersion"].difference.high


def test_trial_agreement_matches_rendered_maps(study, report):
    points, scores = compute_reference_points(drivegaze.open(study / "dataset")).query("clip_id == 'c1'"), []
    for _, frame in points.groupby("frame"):
        if (is_subject := (frame.subject == "B").to_numpy()).any():
            positions = frame[["x", "y"]].to_numpy()
            scores.append(compute_reference_nss(positions[~is_subject], positions[is_subject], (320, 180), 5.3))
    (row,) = report.trials.group_rows(report.trials.included_rows, "clip_id", "subject")["c1", "B"]
    assert report.trials.values["agreement"][row] == pytest.approx(np.mean(scores), rel=1e-3)
    assert report.agreement.observed.mean > 5 > 0.1 > report.agreement.baseline.mean


def build_dataset(directory, stimuli_by_subject, **options):
    for index, stimuli in enumerate(stimuli_by_subject):
        write_log(directory / "logs" / f"{index}.tsv", stimuli, subject=f"P{index}", rate_hz=60)
    drivegaze.build_maps(directory / "logs", directory / "dataset", maps=False, workers=1, **options)
    return directory / "dataset"


def test_center_bias_alone_gives_baseline_agreement(tmp_path, without_charts):
    def make_central_gaze(*seed):
        return lambda times_s: np.random.default_rng(seed).normal([[960], [540]], 60, (2, len(times_s)))

    stimuli = [[(f"c{clip}", 3, make_central_gaze(subject, clip)) for clip in range(6)] for subject in range(4)]
    result = write_report(build_dataset(tmp_path, stimuli, labels="log"), tmp_path / "r.html", workers=1).agreement
    assert result.observed.mean > 2
    assert result.baseline.mean == pytest.approx(result.observed.mean, rel=0.06)
    assert "does not show that subjects follow" in ParsedReport(tmp_path / "r.html").text


def test_names_are_escaped_and_page_is_self_contained(study, report):
    page = ParsedReport(study / "report.html")
    assert set(page.get_table("subject-table")) == set(SUBJECTS)
    assert [tag for tag, _ in page.tags].count("script") == 1
    for _, attributes in page.tags:
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("src", "data:").startswith("data:")
        assert attributes.get("href", "#").startswith("#")
    assert len(page.find_images("svg")) == 9
    assert str(study) not in (study / "report.html").read_text(encoding="utf-8")
    assert "shows subjects' names" in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_page_loads_in_a_browser_without_errors(study, report, tmp_path):
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update "
    flags += "disable-sync enable-logging=stderr dump-dom" + " no-sandbox" * (getattr(os, "geteuid", lambda: 1)() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}"]
    process = subprocess.run([*command, (study / "report.html").as_uri()], capture_output=True, text=True, timeout=120)
    assert "<title>Gaze quality: dataset</title>" in process.stdout
    assert "CONSOLE" not in process.stderr  # logged for script errors and Content-Security-Policy violations


def test_thumbnail_shows_gaze_position_of_the_trial(study, report):
    images = ParsedReport(study / "report.html").find_images("jpeg")
    url = [image["src"] for image in images if image["alt"] == f"Gaze of {SHIFTED} on c0"][-1]
    pixels = cv2.imdecode(np.frombuffer(base64.b64decode(url.split(",")[1]), np.uint8), cv2.IMREAD_COLOR)
    rows, columns = np.nonzero(pixels[:270, :, 2].astype(int) - pixels[:270, :, 0] > 150)
    assert (columns.mean() * 4, rows.mean() * 4) == pytest.approx((500 + 20 + 180, 350), abs=30)


def test_excluded_trials_are_listed_and_not_counted(study, report, tmp_path, without_charts):
    dataset = shutil.copytree(study / "dataset", tmp_path / "dataset")
    drivegaze.build_maps([], dataset, max_loss=0.2, exclude=SHIFTED, workers=1)
    filtered_report = write_report(dataset, tmp_path / "r.html", workers=1)
    page = ParsedReport(tmp_path / "r.html")
    rows = page.get_table("exclusion-table")
    expected_reasons = {LOSSY: "data loss is above 0.2", SHIFTED: "excluded by name"}
    assert {subject: row["Reason"] for subject, row in rows.items()} == expected_reasons
    assert rows[LOSSY]["Data loss"] == f"{report.subjects[LOSSY].data_loss:.1%}"
    assert set(filtered_report.subjects) == set(SUBJECTS) - set(rows)
    assert filtered_report.overall.data_loss == 0
    assert filtered_report.agreement.observed.mean > report.agreement.observed.mean
    assert "--max-loss 0.2" in page.text
    assert "the video cannot be read" in page.text  # the relative path to the videos is invalid for the copy


def test_cli_handles_one_subject_without_videos_or_annotations(tmp_path):
    dataset = build_dataset(tmp_path, [[("../x", 1, make_random_gaze(0)), ("<b>", 1, make_fixed_gaze(np.nan, np.nan))]])
    existing_paths, output_path = set(tmp_path.rglob("*")), tmp_path / "r.html"
    command = [sys.executable, "-W", "error::RuntimeWarning", "-m", "drivegaze", "report", dataset]
    process = subprocess.run([*command, "--out", output_path], capture_output=True, text=True)
    assert (process.returncode, process.stdout.strip()) == (0, str(output_path)), process.stderr
    assert set(tmp_path.rglob("*")) - existing_paths == {output_path}
    page = ParsedReport(output_path)
    assert set(page.get_table("clip-table")) == {"../x", "<b>"}
    for message in ("requires two subjects", "No clip has a collision_frame", "No gaze on 1 clip: <b>"):
        assert message in page.text
    assert not re.search(r"\bnan\b", page.text)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_report_of_only_off_stimulus_gaze(tmp_path):
    write_report(build_dataset(tmp_path, [[("a", 1, make_fixed_gaze(-5, -5))]]), tmp_path / "r.html", workers=1)
    assert ParsedReport(tmp_path / "r.html").get_table("clip-table")["a"]["Off stimulus"] == "100.0%"


def test_precision_is_scaled_to_a_common_clip_width(tmp_path, without_charts):
    for index, (clip_id, width) in enumerate([("a", 640), ("b", 640), ("c", 1920)]):
        stimuli = [(clip_id, 1, lambda times_s: (900 + 6 * (np.arange(len(times_s)) % 2), 500))]
        write_log(tmp_path / "logs" / f"{clip_id}.tsv", stimuli, subject=f"P{index}", media=(width, width * 9 // 16))
    drivegaze.build_maps(tmp_path / "logs", tmp_path / "dataset", maps=False, labels="log", workers=1)
    clips = write_report(tmp_path / "dataset", tmp_path / "r.html", workers=1).clips
    assert [quality.precision_px for quality in clips.values()] == pytest.approx([2, 2, 2], rel=1e-3)


def test_worker_count_has_no_effect_and_seed_affects_only_baseline(study, monkeypatch):
    monkeypatch.setattr(sample_statistics, "_MIN_PARALLEL_FRAMES", 0)

    def compute_measures(seed, worker_count):
        with WorkerPool(worker_count) as pool:
            result = sample_statistics.compute_sample_statistics(list(drivegaze.open(study / "dataset")), seed, pool)
        return np.concatenate([clip.trial_measures for clip in result.clips])

    np.testing.assert_array_equal(compute_measures(0, 1), compute_measures(0, 2))
    assert (compute_measures(0, 1) != compute_measures(1, 1)).any(axis=0).tolist() == [False, True, False, False]


def test_overwrites_only_earlier_reports(study, report, tmp_path, without_charts):
    (user_file := tmp_path / "user.html").write_text("user data")
    for path, message in ((user_file, "did not write"), (study / "dataset/dataset.json", r"ends in \.html")):
        with pytest.raises(InputError, match=message):
            write_report(study / "dataset", path)
    assert user_file.read_text() == "user data"
    write_report(study / "dataset", shutil.copy(study / "report.html", tmp_path), seed=7, workers=1)
    assert "seed 7" in ParsedReport(tmp_path / "report.html").text


def test_real_logs_give_expected_quality(samples, tmp_path, without_charts):
    drivegaze.build_maps(sorted(samples.glob("eye/prolab_video_*.tsv")), tmp_path / "dataset", maps=False, workers=1)
    good, lossy = write_report(tmp_path / "dataset", tmp_path / "r.html", workers=1).subjects.values()
    assert good.data_loss < 0.15 < 0.4 < lossy.data_loss
    assert (good.off_stimulus, lossy.off_stimulus) == pytest.approx((396 / 4727, 707 / 2004), abs=0.01)


def test_report_shows_hit_rate_and_lead_time_of_causal_objects(tmp_path):
    def make_reaction(reaction_time_s):
        return lambda times_s: (np.where(times_s < reaction_time_s, 200.0, 1500.0), np.full(len(times_s), 540.0))

    clip_ids, category = ["a", "b", "c"], "<b>$x$"
    for subject, reaction_time_s in enumerate([0.4, np.inf]):
        stimuli = [(clip_id, 1.2, make_reaction(reaction_time_s)) for clip_id in clip_ids]
        write_log(tmp_path / f"logs/{subject}.tsv", stimuli, subject=f"P{subject}")
    annotations = pd.DataFrame({"clip_id": clip_ids, "collision_frame": 30, "accident_type": ["x", "x", "y"]})
    annotations_path, dataset = write_table(tmp_path / "annotations.csv", annotations), tmp_path / "dataset"
    drivegaze.build_maps(tmp_path / "logs", dataset, annotations=annotations_path, labels="log", maps=False, workers=1)
    rows = [f"{clip_id},{frame},1,{category},1,0.7,0.4,0.9,0.6" for clip_id in clip_ids for frame in range(35)]
    (tmp_path / "boxes.csv").write_text("\n".join(["clip_id,frame,object,kind,causal,x0,y0,x1,y1", *rows]))
    drivegaze.add_boxes(dataset, tmp_path / "boxes.csv")
    # The command starts with pandas blocked, which only a new process reproduces.
    command = [sys.executable, "-m", "drivegaze", "report", dataset, "--out", tmp_path / "r.html", "--workers", "1"]
    subprocess.run(command, check=True)
    tables = ParsedReport(tmp_path / "r.html").tables
    # One of two subjects reacts 0.6 s before the collision.
    assert tables["causal-kind-table"][1:] == [[category, "3", "6", "50.0%", "50.0% to 50.0%", "0.30", "0.30 to 0.30"]]
    assert [row[:5] for row in tables["causal-accident_type-table"][1:]] == [
        ["x", "2", "4", "50.0%", "too few clips"],
        ["y", "1", "2", "50.0%", "too few clips"],
    ]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_report_of_precomputed_maps_with_boxes(tmp_path, without_charts):
    dataset = write_precomputed_dataset(tmp_path)
    clips = pq.read_table(dataset / "clips.parquet")
    column_index = clips.column_names.index("collision_frame")
    clips = clips.set_column(column_index, clips.field(column_index), pa.array([12, None, None, None], pa.int32()))
    pq.write_table(clips, dataset / "clips.parquet")
    (tmp_path / "boxes.csv").write_text("clip_id,frame,object,kind,causal,x0,y0,x1,y1\nblind,3,1,car,0,0,0,0.5,1\n")
    drivegaze.add_boxes(dataset, tmp_path / "boxes.csv")
    result, page = write_report(dataset, tmp_path / "r.html", workers=1), ParsedReport(tmp_path / "r.html")
    assert result.means["spread_px"] == pytest.approx(12 * 2**0.5, rel=0.05)
    # The bins from -0.4 s to 0.2 s are centered on the frames 3, 9 and 15.
    expected_distances = [np.hypot(*np.add(get_gaze_position(frame), (-89.5, -159.5))) for frame in (3, 9, 15)]
    distances = result.collision["center_distance_px"].curve.mean
    assert np.flatnonzero(~np.isnan(distances)).tolist() == [13, 14, 15]
    assert distances[13:16] == pytest.approx([stats.rice.mean(d / 12, scale=12) for d in expected_distances], abs=1)
    assert page.get_table("clip-table")["blind"]["Missing maps"] == "1"
    car, gaze_map = page.get_table("all-kind-table")["car"], make_gaussian_map(3)
    assert car["Fraction of the map"] == f"{gaze_map[:, :160].sum() / gaze_map.sum():.1%}"
    assert car["Fraction of the area"] == "50.0%"
    assert "No gaze on 1 clip: unseen" in page.text
    assert len(page.find_images("jpeg")) == 3
    assert not re.search(r"\bnan\b", page.text)


def test_map_measures_match_scipy():
    densities = np.random.default_rng(0).dirichlet(np.full(96 * 96, 0.01), 3)
    rows, columns = (np.indices((96, 96)).reshape(2, -1) + 0.5) / 96
    points = np.array([columns * 1280, rows * 720])
    measures = map_analysis.measure_densities(densities.reshape(3, 96, 96), 1280, 720)
    for density, values in zip(densities, measures, strict=True):
        spread_px = np.trace(np.cov(points, aweights=density, bias=True)) ** 0.5
        distance_px = np.average(np.linalg.norm(points.T - (640, 360), axis=1), weights=density)
        assert values == pytest.approx([spread_px, stats.entropy(density, base=2), distance_px])


def test_map_report_samples_clips_by_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(map_analysis, "MAX_SAMPLED_CLIPS", 1)
    clips = [clip for clip in drivegaze.open(write_precomputed_dataset(tmp_path)) if clip.has_gaze]
    first, repeated, other = (list(map_analysis.analyze_maps(clips, seed, WorkerPool(1)).clips) for seed in (0, 0, 1))
    assert (len(first), first) == (1, repeated)
    assert first != other
