"""The synthetic study: its scenes, boxes, annotations, simulated gaze and output directory."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import av
import cv2
import numpy as np
import pandas as pd
import pytest

from drivegaze import video
from drivegaze.formats import prompts
from drivegaze.synthetic import shortcut_scores, write_study
from drivegaze.synthetic.attention_model import ClipContent
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.synthetic.recording import simulate_session
from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.rng import create_rng
from drivegaze.synthetic.scenario import BEHAVIORS, Scenario, generate_texts, sample_scenario
from drivegaze.synthetic.scene import Scene, compose_scene
from drivegaze.utils.errors import InputError

ROOT = Path(__file__).parents[2]
MINIMAL_OPTIONS = {"subjects": 1, "size": (64, 64), "workers": 1}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    summary = write_study(directory, clips=10, subjects=4, size=(120, 160), workers=1)
    assert "synthetic" in str(summary)
    return directory


@pytest.fixture(scope="module")
def scenes():
    return [compose_scene(3, index) for index in range(30)]


def read_export(path):
    """Return all rows, and the tracker rows during the video with their playlist frame and normalized gaze."""
    has_units = "[ms]" in path.read_text(encoding="utf-8")[:40]
    log = pd.read_csv(path, sep="\t", decimal="," if has_units else ".", low_memory=False)
    log.columns = [re.sub(r" (\[(ms|px|DACS px|mm)\]|\(DACSpx\))$", "", name) for name in log.columns]
    log["time_s"] = log["Recording timestamp"] / (1e3 if has_units else 1e6)
    onset = log[log.Event == "VideoStimulusStart"].iloc[0]
    rows = log[(log.Sensor == "Eye Tracker") & (log["Presented Stimulus name"] == onset["Event value"])]
    return log, rows.assign(
        playlist=onset["Event value"],
        playlist_frame=((rows.time_s - onset.time_s) * 30).astype(int),
        x=(rows["Gaze point X"] - rows["Presented Media position X"]) / rows["Presented Media width"],
        y=(rows["Gaze point Y"] - rows["Presented Media position Y"]) / rows["Presented Media height"],
    )


def read_snapshot(directory):
    """Return the bytes of each file by relative path, without the hidden work directory."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {name: path.read_bytes() for path in paths if (name := path.relative_to(directory).as_posix())[0] != "."}


def to_rotated_rect(trajectory, frame):
    """Return the footprint in OpenCV's format, in centimeters."""
    center = (100 * float(trajectory.x_m[frame]), 100 * float(trajectory.z_m[frame]))
    size = (100 * trajectory.width_m, 100 * trajectory.length_m)
    return center, size, -float(np.degrees(trajectory.heading_rad[frame]))


def is_overlapping(first, second, frame):
    status, _ = cv2.rotatedRectangleIntersection(to_rotated_rect(first, frame), to_rotated_rect(second, frame))
    return status != cv2.INTERSECT_NONE


def test_tables_match_videos(study):
    clips = pd.read_csv(study / "playlists.csv").merge(pd.read_csv(study / "annotations.csv"))
    assert sorted(path.stem for path in (study / "clips").iterdir()) == clips.clip_id.tolist()
    assert clips.playlist.nunique() == 2
    assert set(clips.split) == {"train", "val", "test"}
    assert (clips.groupby("playlist").num_frames.cumsum() - clips.num_frames == clips.start_frame).all()
    for clip in clips.itertuples():
        path = study / "clips" / f"{clip.clip_id}.mp4"
        assert video.read_video_info(path) == video.VideoInfo(160, 120, clip.num_frames, clip.fps)
        assert 0 < clip.abnormal_frame < clip.collision_frame < clip.end_frame < clip.num_frames <= 120
        assert clip.collision_frame >= 32
        assert clip.options.split(" | ")[clip.answer] == clip.cause
        with av.open(str(path)) as container:
            assert "Synthetic" in container.metadata["comment"]


def test_causal_entity_has_visible_box_until_collision(study):
    boxes = pd.read_csv(study / "boxes.csv").merge(pd.read_csv(study / "annotations.csv"))
    assert boxes[["x0", "y0", "x1", "y1", "visible"]].stack().between(0, 1).all()
    assert ((boxes.x0 < boxes.x1) & (boxes.y0 < boxes.y1)).all()
    for _, entity_boxes in boxes[boxes.causal == 1].groupby("clip_id"):
        annotation = entity_boxes.iloc[0]
        event_boxes = entity_boxes[entity_boxes.frame.between(annotation.abnormal_frame, annotation.collision_frame)]
        assert event_boxes.frame.tolist() == list(range(annotation.abnormal_frame, annotation.collision_frame + 1))
        assert (entity_boxes["kind"] == annotation.entity).all()
        assert event_boxes.visible.mean() > 0.6


def test_specification_lists_box_columns(study):
    text = (ROOT / "data_specs" / "boxes.md").read_text(encoding="utf-8").partition("## Tracked boxes")[0]
    header = (study / "boxes.csv").read_text().splitlines()[0]
    assert header in text
    assert re.findall(r"`(\w+)`", "".join(re.findall(r"^\| (`.*?) \|", text, re.MULTILINE))) == header.split(",")


@pytest.mark.parametrize("scene_index", range(3))
def test_box_contains_pixels_that_change_when_road_user_is_removed(scenes, scene_index):
    scene, size = scenes[scene_index], (180, 320)
    scene = replace(scene, atmosphere=replace(scene.atmosphere, shadow_opacity=0))
    frame_index, renderer = scene.timing.collision_frame - 12, SceneRenderer(scene, size)
    image = renderer.render_frame(frame_index)

    def render_subset(object_ids):
        road_users = {object_id: scene.road_users[object_id] for object_id in object_ids}
        return SceneRenderer(replace(scene, road_users=road_users), size).render_frame(frame_index)

    background = render_subset([])
    for object_id, (*box, visible_fraction) in enumerate(renderer.boxes[frame_index]):
        is_changed = (image != render_subset(set(scene.road_users) - {object_id})).any(axis=2)
        if np.isnan(visible_fraction) or not is_changed.any():
            assert not is_changed.any() and not visible_fraction > 0.1
            continue
        x, y, width, height = cv2.boundingRect(is_changed.astype(np.uint8))
        margins_px = (np.array([x, y, x + width, y + height]) - np.array(box) * (size[::-1] * 2)) * (1, 1, -1, -1)
        assert margins_px.min() > -1.5
        if visible_fraction > 0.98:
            assert margins_px.max() < 2.5
        unoccluded_area_px = (render_subset([object_id]) != background).any(axis=2).sum()
        if unoccluded_area_px > 1000 and box[3] < 0.7:
            assert visible_fraction == pytest.approx(is_changed.sum() / unoccluded_area_px, abs=0.15)


def test_only_entity_collides_and_first_contact_is_at_collision_frame(scenes: list[Scene]):
    for scene in scenes:
        entity, collision_frame = scene.road_users[scene.causal_id].trajectory, scene.timing.collision_frame
        contacts = [is_overlapping(scene.ego, entity, frame) for frame in range(collision_frame + 1)]
        assert contacts == [False] * collision_frame + [True]
        obstacles, frames = [scene.ego, entity], scene.timing.frames
        for object_id, user in scene.road_users.items():
            if object_id != scene.causal_id:
                assert not any(is_overlapping(user.trajectory, path, frame) for path in obstacles for frame in frames)
                obstacles.append(user.trajectory)
        assert Counter(user.category for user in scene.road_users.values())[scene.scenario.category] >= 2


def test_cause_text_matches_trajectory(scenes: list[Scene]):
    assert {scene.scenario.behavior for scene in scenes} == set(BEHAVIORS)
    for scene in scenes:
        cause, entity = (
            generate_texts(scene.scenario, scene.create_rng("options"))["cause"],
            scene.road_users[scene.causal_id].trajectory,
        )
        start, end = scene.timing.abnormal_frame, scene.timing.collision_frame
        start_x_m, dx_m, dz_m = entity.x_m[start], *(axis[end] - axis[start] for axis in (entity.x_m, entity.z_m))
        initial_m_s, final_m_s = np.diff(entity.z_m)[[start - 2, end - 1]] * 30
        assert np.ptp(entity.x_m[:start]) < 1e-9
        conditions_by_phrase = {
            "from the left": start_x_m < -2.5 and dx_m > 0.8,
            "from the right": start_x_m > 2.5 and dx_m < -0.8,
            "crosses": abs(dz_m) < 0.01,
            "cuts in": initial_m_s > 2 and final_m_s > 2,
            "stops suddenly ahead": abs(start_x_m) < 1.55 and initial_m_s > 2 and abs(final_m_s) < 0.01,
            "opposite lane": start_x_m < scene.road.divider_x_m and initial_m_s < -2 and dx_m > 0.8,
            "roadside": start_x_m > scene.road.shoulder_x_m and initial_m_s == 0 and final_m_s > 2 and dx_m < -0.5,
        }
        conditions = [condition for phrase, condition in conditions_by_phrase.items() if phrase in cause]
        assert conditions and all(conditions), (scene.index, cause)


def test_projection_matches_opencv_pinhole_model(scenes):
    camera = replace(scenes[0].camera, curvature_per_m=0.0)
    points = np.random.default_rng(0).uniform((-5, 0, 5), (5, 3, 40), (20, 3))
    focal_px, yaw_rad = camera.focal_length * 640, camera.yaw_rad[0]
    intrinsics = np.array([[focal_px, 0, 320], [0, focal_px, camera.horizon_y[0] * 360], [0, 0, 1]])
    opencv_points = (points - camera.position_m[0]) * (1, -1, 1)  # OpenCV's y axis points down
    expected = cv2.projectPoints(opencv_points, np.array([0, -yaw_rad, 0]), np.zeros(3), intrinsics, None)[0][:, 0]
    actual = camera.project_to_pixels(camera.transform_to_view(points[None]), (360, 640))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("behavior", BEHAVIORS)
def test_swapped_prompt_equals_prompt_of_new_category(behavior):
    def build_prompt(category):
        annotation = generate_texts(Scenario("train", category, behavior), create_rng(0, "options"))
        return prompts.format_forward_prompt(annotation["cause"], annotation["collision"])

    for category in CATEGORY_SPECS:
        prompt = build_prompt(category)
        assert prompts.find_main_entity(prompt) == category
        assert prompts.find_entities(prompt) == [category]
        for new_category in CATEGORY_SPECS:
            assert prompts.swap_entity(prompt, category, new_category) == build_prompt(new_category)


def test_categories_are_balanced_per_split_for_any_clip_count():
    assert [sample_scenario(0, index).split for index in range(2)] == ["train", "test"]
    counts = {split: Counter(dict.fromkeys(CATEGORY_SPECS, 0)) for split in ("train", "val", "test")}
    for index in range(200):
        scenario = sample_scenario(1, index)
        counts[scenario.split][scenario.category] += 1
        assert np.ptp(list(counts[scenario.split].values())) <= 1


def test_answer_is_not_predictable_from_options():
    rows = [generate_texts(sample_scenario(0, index), create_rng(0, "options", index)) for index in range(2000)]
    answer_counts = Counter(row["cause"] for row in rows[:1000])
    questions = [(row["options"].split(" | "), row["cause"]) for row in rows[1000:]]

    def count_shared_words(option, options):
        return sum(len(set(option.split()) & set(peer.split())) for peer in options if peer != option)

    for heuristic in (lambda option, _: answer_counts[option], count_shared_words, lambda option, _: len(option)):
        is_correct = [max(options, key=lambda text: heuristic(text, options)) == cause for options, cause in questions]
        assert np.mean(is_correct) == pytest.approx(0.2, abs=0.045)
    assert all(len(set(row["options"].split(" | "))) == 5 for row in rows)
    np.testing.assert_allclose(np.bincount([row["answer"] for row in rows]) / len(rows), 0.2, atol=0.03)


def test_shortcut_scores_match_worked_example(tmp_path):
    (tmp_path / "annotations.csv").write_text("clip_id,abnormal_frame,collision_frame\na,1,2\n")
    rows = [f"a,{frame},0,car,1,0.5,0.4,1.0,0.9,1" for frame in range(3)]
    rows += ["a,1,1,truck,0,0.1,0.0,0.9,1.0,1", "a,2,1,truck,0,0.1,0.0,0.9,1.0,0.2"]
    (tmp_path / "boxes.csv").write_text("\n".join(["clip_id,frame,object,kind,causal,x0,y0,x1,y1,visible", *rows]))
    scores = shortcut_scores(tmp_path)["abnormal to collision"]
    assert scores.tolist() == pytest.approx([0.5, 0.5, 0.5, 0.75, 0.75, 0.35])


def test_shortcut_scores_reject_invalid_study(tmp_path):
    with pytest.raises(InputError, match=r"has no boxes\.csv or annotations\.csv"):
        shortcut_scores(tmp_path / "missing")
    with pytest.raises(InputError, match="`study` must be a string or a path, got int 3"):
        shortcut_scores(3)


def test_heuristics_do_not_identify_entity(study):
    assert shortcut_scores(study)["abnormal to collision"].drop("share of its box in the middle quarter").max() < 0.55


@pytest.mark.parametrize(("subject_id", "header"), [(1, "Recording timestamp\t"), (2, "Recording timestamp [ms]\t")])
def test_logs_are_complete_pro_lab_exports(study, subject_id, header):
    path = study / "logs" / f"Synthetic{subject_id:02d}_playlist_01.tsv"
    log, rows = read_export(path)
    assert path.read_text(encoding="utf-8").startswith(header)
    assert 400 < path.stat().st_size / len(log) < 600
    assert log.time_s.is_monotonic_increasing
    assert log.Event.iloc[[0, -1]].tolist() == ["RecordingStart", "RecordingEnd"]
    assert log[log.Sensor == "Mouse"]["Gaze point X"].isna().tolist() == [True] * 12
    frame_count = pd.read_csv(study / "playlists.csv").query("playlist == 'playlist_01'").num_frames.sum()
    assert len(rows) == pytest.approx(frame_count / 30 * 250, abs=1)
    assert rows.filter(like="Presented Media").iloc[0].tolist() == ["playlist_01.mp4", 1440, 1080, 240, 0]
    is_blink = (rows["Validity left"] == "Invalid") & (rows["Validity right"] == "Invalid")
    assert 0.005 < is_blink.mean() < 0.12
    assert (is_blink == rows.x.isna()).all() and (is_blink == (rows["Eye movement type"] == "EyesNotFound")).all()
    media_x = rows.filter(regex=r"Gaze point X .MCS").iloc[:, 0]
    assert (media_x - rows.x).abs().max() < 0.001
    assert rows["Pupil diameter left"].dropna().between(2, 5).all()


@pytest.mark.parametrize(("subject_id", "name"), [(1, "prolab_video_us_dot_a"), (2, "prolab_units_ms_comma_300hz")])
def test_headers_match_real_exports(study, samples, subject_id, name):
    paths = study / "logs" / f"Synthetic{subject_id:02d}_playlist_01.tsv", samples / "eye" / f"{name}.tsv"
    actual, expected = (pd.read_csv(path, sep="\t", nrows=0).columns.tolist() for path in paths)
    assert actual == expected


def test_gaze_is_on_entity_only_after_reaction_time(study):
    columns = ["playlist", "playlist_frame", "x", "y"]
    gaze = pd.concat(read_export(path)[1][columns] for path in (study / "logs").iterdir()).dropna()
    boxes = pd.read_csv(study / "boxes.csv").query("causal == 1")
    boxes = boxes.merge(pd.read_csv(study / "annotations.csv")).merge(pd.read_csv(study / "playlists.csv"))
    gaze = gaze.merge(boxes.assign(playlist_frame=boxes.start_frame + boxes.frame))
    is_on_entity = gaze.x.between(gaze.x0 - 0.02, gaze.x1 + 0.02) & gaze.y.between(gaze.y0 - 0.02, gaze.y1 + 0.02)
    since_abnormal_s = (gaze.frame - gaze.abnormal_frame) / 30
    assert is_on_entity[since_abnormal_s.between(-0.4, 0.15)].mean() < 0.35
    assert 0.65 < is_on_entity[(since_abnormal_s > 0.7) & (gaze.frame <= gaze.collision_frame)].mean() < 0.97


def test_long_session_has_few_off_screen_samples():
    clip = ClipContent(np.tile([0.4, 0.4, 0.6, 0.6, 1.0], (90, 1, 1)), 0, 40, np.full((90, 2), 0.5))
    y_px = simulate_session(0, 1, 1, [clip] * 100, (360, 640)).samples.gaze_px[:, 0, 1]
    assert 0.001 < np.mean((y_px < 0) | (y_px > 1080)) < 0.03


def test_saccades_follow_main_sequence(study):
    measurements = []
    for path in (study / "logs").iterdir():
        rows = read_export(path)[1]
        for _, saccade in rows[rows["Eye movement type"] == "Saccade"].groupby("Eye movement type index"):
            gaze_deg = saccade[["Gaze point X", "Gaze point Y"]].to_numpy() / 40
            if len(saccade) > 4:
                speeds_deg_s = np.hypot(*np.diff(gaze_deg, axis=0).T) * 250
                measurements.append((np.hypot(*(gaze_deg[-1] - gaze_deg[0])), 4 * len(saccade), speeds_deg_s.max()))
    amplitude_deg, duration_ms, peak_deg_s = np.array(measurements).T
    assert 2 < np.median(duration_ms[amplitude_deg > 5] / amplitude_deg[amplitude_deg > 5]) < 6
    assert 300 < np.median(peak_deg_s[(amplitude_deg > 8) & (amplitude_deg < 12)]) < 500
    assert np.corrcoef(amplitude_deg, peak_deg_s)[0, 1] > 0.85


def test_files_depend_only_on_seed(tmp_path):
    def write_snapshot(name, **options):
        write_study(tmp_path / name, **MINIMAL_OPTIONS | options)
        return read_snapshot(tmp_path / name)

    serial, parallel = write_snapshot("serial", clips=2), write_snapshot("parallel", clips=2, workers=2)
    shorter, reseeded = write_snapshot("shorter", clips=1), write_snapshot("reseeded", clips=1, seed=1)
    assert serial == parallel
    assert serial["clips/scene_0000.mp4"] == shorter["clips/scene_0000.mp4"] != reseeded["clips/scene_0000.mp4"]
    assert serial["boxes.csv"].startswith(shorter["boxes.csv"])


def test_rerun_replaces_only_generated_files(tmp_path):
    write_study(tmp_path, clips=2, **MINIMAL_OPTIONS | {"subjects": 2})
    user_files = {"dataset/dataset.json": b"{}", "clips/scene_0002.mp4": b"user", "logs/Anna.tsv": b"user"}
    (tmp_path / "dataset").mkdir()
    for name, data in user_files.items():
        (tmp_path / name).write_bytes(data)
    write_study(tmp_path, clips=1, **MINIMAL_OPTIONS)
    snapshot = read_snapshot(tmp_path)
    assert user_files.items() <= snapshot.items()
    tables = {"annotations.csv", "boxes.csv", "playlists.csv"}
    assert set(snapshot) - set(user_files) == {"clips/scene_0000.mp4", "logs/Synthetic01_playlist_01.tsv", *tables}
    with pytest.raises(InputError, match=r"scene_0002\.mp4"):
        write_study(tmp_path, clips=3, **MINIMAL_OPTIONS)
    assert read_snapshot(tmp_path) == snapshot
    (tmp_path / "annotations.csv").write_text("edited")
    with pytest.raises(InputError, match=r"annotations\.csv"):
        write_study(tmp_path, clips=1, **MINIMAL_OPTIONS)


def test_failed_run_preserves_previous_study(tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    write_study(tmp_path, clips=1, **MINIMAL_OPTIONS)
    snapshot = read_snapshot(tmp_path)
    monkeypatch.setattr("drivegaze.synthetic.study.write_export", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_study(tmp_path, clips=1, seed=1, **MINIMAL_OPTIONS)
    assert read_snapshot(tmp_path) == snapshot


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"clips": 0}, "--clips .* 1 to 10,000, got 0"),
        ({"clips": 2.5}, "`clips` must be an integer, got float 2.5"),
        ({"subjects": 100}, "--subjects .* 1 to 99, got 100"),
        ({"seed": -1}, "--seed"),
        ({"workers": 0}, "--workers"),
        ({"workers": "2"}, "`workers` must be an integer or None"),
        ({"size": (32, 64)}, "height .* 64 to 3,840"),
        ({"size": (361, 640)}, "even"),
        ({"size": (640, 360)}, "times the height"),
        ({"size": (360,)}, "height, width"),
        ({"size": 360}, "`size` must be a sequence, got int 360"),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        write_study(tmp_path / "study", **arguments)
    assert not (tmp_path / "study").exists()
