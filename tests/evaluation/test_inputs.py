"""Discovery and validation of videos, prompts, sources, gaze and real clips."""

import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import drivegaze
from drivegaze.dataset.windows import select_window_ending_at
from drivegaze.utils.errors import InputError
from drivegaze.video import write_video
from helpers.evaluation_fixtures import (
    PROMPT,
    make_gaze_map,
    make_panning_video,
    write_frame_directory,
    write_manifest,
    write_prompts,
    write_videos,
)
from helpers.studies import decode_frame_indices, write_indexed_video, write_log
from vidsyn_eval import Settings, evaluate
from vidsyn_eval.inputs.gaze import read_gaze
from vidsyn_eval.inputs.reference_videos import find_real_windows
from vidsyn_eval.inputs.sources import find_sources
from vidsyn_eval.inputs.videos import find_videos

# These models cannot be loaded, so any other error proves that the inputs are validated before loading.
MISSING_MODELS = Settings(feature_weights="/absent", clip_model="/absent", detector="/absent", judge_model="/absent")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """The path of a dataset of 2 s clips whose frames encode their index. The gaze moves from left to right."""
    root = tmp_path_factory.mktemp("study")
    rates = {"slow": 30, "fast": 60, "plain": 30, "trained": 30}
    for name, fps in rates.items():
        write_indexed_video(root / "clips" / f"{name}.mp4", 2 * fps, fps)
    log = write_log(root / "log.tsv", [(name, 2, lambda times_s: (times_s * 950, 540)) for name in rates])
    table = root / "annotations.csv"
    table.write_text("clip_id,split,collision_frame\nslow,test,40\nfast,test,100\nplain,test,\ntrained,train,2\n")
    drivegaze.build_maps([log], root / "dataset", clips=root / "clips", annotations=table, workers=1)
    return root / "dataset"


def get_gaze_x(gaze):
    """Return the horizontal center of each frame's strict region, as a fraction of the width."""
    return [(regions.strict[:, 0].min() + regions.strict[:, 2].max()) / 2 for regions in gaze.regions]


def test_videos_gifs_and_frame_directories_are_matched_to_prompts(tmp_path):
    write_video(tmp_path / "deep" / "a.mp4", make_panning_video(0), 30)
    write_frame_directory(tmp_path / "b", make_panning_video(1))
    first, *rest = map(Image.fromarray, make_panning_video(2))
    first.save(tmp_path / "c.gif", save_all=True, append_images=rest, duration=20)
    rows = [{"video": "deep\\a.mp4", "prompt": "A"}, {"video": "./b/", "prompt": "B"}, {"video": "c", "prompt": "C"}]
    rows[2]["fps"] = 30  # The GIF plays at 50 fps.
    videos = find_videos(tmp_path, write_prompts(tmp_path / "prompts.csv", rows), None)
    assert {video.name: video.metadata.prompt for video in videos} == {"deep/a": "A", "b": "B", "c": "C"}
    assert [video.window.read().shape for video in videos] == [(10, 32, 48, 3)] * 3


def test_spec_example_is_parsed(tmp_path):
    text = (Path(__file__).parents[2] / "data_specs" / "prompts.md").read_text(encoding="utf-8")
    (table := tmp_path / "prompts.csv").write_text(re.search(r"```csv\n(.*?)```", text, re.DOTALL)[1])
    write_video(tmp_path / "edits" / "0001.mp4", make_panning_video(0), 30)
    write_frame_directory(tmp_path / "0002", make_panning_video(1))
    second, first = (video.metadata for video in find_videos(tmp_path, table, None))
    assert (first.entity, first.clip_id, first.start_frame) == ("cyclist", "11/003380", 40)
    assert (second.prompt, second.entity, second.start_frame) == ("ego-car hits a truck", None, 0)


def test_table_overrides_the_manifest_prompt_and_preserves_the_source(tmp_path):
    entry = {"entity": "car", "clip_id": "c", "source_frames": list(range(5, 15))}
    write_manifest(write_videos(tmp_path, [0, 1, 2]), [entry | {"video": "v0.mp4"}, entry | {"video": "v1.mp4"}])
    table = write_prompts(tmp_path / "prompts.csv", [{"video": "v1.mp4", "prompt": "a\u00a0bus"}])
    unchanged, changed = find_videos(tmp_path, table, 4)
    assert (unchanged.metadata.prompt, unchanged.metadata.entity) == (PROMPT, "car")
    assert (changed.metadata.prompt, changed.metadata.entity, changed.get_source_frames(30)) == (
        "a bus",
        None,
        [5, 6, 7, 8],
    )


def test_videos_of_different_lengths_are_truncated_to_16_frames_with_a_warning(tmp_path, capsys):
    write_indexed_video(tmp_path / "a.mp4", 16)
    write_indexed_video(tmp_path / "b.mp4", 40, fps=60)
    indices = [decode_frame_indices(video.window.read()) for video in find_videos(tmp_path, None, None)]
    assert indices == [list(range(16)), list(range(0, 32, 2))]
    assert "only the first 16 frames of 1 longer video;" in capsys.readouterr().err


def test_real_windows_end_at_the_collision_at_up_to_30_fps(dataset):
    real = find_real_windows(dataset, "test", 4, (32, 48))
    indices = {name: decode_frame_indices(window.read()) for name, window in real.windows.items()}
    assert indices == {"slow": [37, 38, 39, 40], "fast": [94, 96, 98, 100], "plain": [0, 1, 2, 3]}
    assert real.windows["slow"].read().shape == (4, 32, 48, 3)
    assert find_real_windows(dataset, "all", 4, None).windows["trained"].frames == [0, 1, 2, 3]


def test_short_real_clips_are_counted_and_listed(tmp_path, capsys):
    write_videos(write_videos(tmp_path, [0, 1]), [2], count=5)
    real = find_real_windows(tmp_path, "auto", 10, None)
    assert (sorted(real.windows), real.too_short_count) == (["v0", "v1"], 1)
    assert "v2.mp4" in capsys.readouterr().err


@pytest.mark.parametrize("metadata_format", ["manifest", "table"])
def test_gaze_and_source_are_aligned_with_the_video_frames(dataset, tmp_path, metadata_format):
    frames, table = list(range(50, 70, 2)), None
    write_videos(tmp_path, [0])
    if metadata_format == "manifest":
        write_manifest(tmp_path, [{"video": "v0.mp4", "clip_id": "fast", "source": "/moved", "source_frames": frames}])
    else:
        row = {"video": "v0", "prompt": PROMPT, "clip_id": "fast", "start_frame": 50}
        table = write_prompts(tmp_path / "prompts.csv", [row])
    videos = find_videos(tmp_path, table, None)
    (gaze,), source = read_gaze(dataset, videos), find_sources(videos, drivegaze.open(dataset))["v0"]
    assert decode_frame_indices(source.read()) == frames
    assert source.size == (32, 48)
    assert get_gaze_x(gaze) == pytest.approx((np.array(frames) + 0.5) / 60 * 950 / 1920, abs=0.012)


@pytest.mark.parametrize(("fps", "length"), [(50, 17), (48, 17), (45, 16)])
def test_start_frame_reproduces_the_window_of_generation(tmp_path, fps, length):
    window = select_window_ending_at(60, length, 100, fps)
    write_videos(tmp_path, [0], count=length)
    table = write_prompts(tmp_path / "prompts.csv", [{"video": "v0", "prompt": PROMPT, "start_frame": window[0]}])
    assert find_videos(tmp_path, table, None)[0].get_source_frames(fps) == window


def test_gaze_directory_has_maps_of_the_video_or_of_its_source_clip(tmp_path):
    x_positions = np.linspace(0.2, 0.8, 20)
    write_frame_directory(tmp_path / "gaze" / "v0" / "maps", [make_gaze_map(x, 0.5) for x in x_positions[:10]])
    write_frame_directory(tmp_path / "gaze" / "1" / "007" / "maps", [make_gaze_map(x, 0.5) for x in x_positions])
    entries = [{"video": "v0.mp4"}, {"video": "v1.mp4", "clip_id": "1/007", "source_frames": list(range(7, 17))}]
    videos = find_videos(write_manifest(write_videos(tmp_path / "out", [0, 1]), entries), None, None)
    video_gaze, source_gaze = read_gaze(tmp_path / "gaze", videos)
    assert get_gaze_x(video_gaze) == pytest.approx(x_positions[:10], abs=0.005)
    assert get_gaze_x(source_gaze) == pytest.approx(x_positions[7:17], abs=0.005)


def test_gaze_directory_uses_the_stride_of_a_60_fps_source(tmp_path):
    x_positions = np.linspace(0.2, 0.8, 24)
    write_frame_directory(tmp_path / "gaze/fast/maps", [make_gaze_map(x, 0.5) for x in x_positions])
    write_indexed_video(tmp_path / "fast.mp4", 24, 60)
    row = {"video": "v0", "prompt": PROMPT, "clip_id": "fast", "start_frame": 3, "source": "fast.mp4"}
    videos = find_videos(write_videos(tmp_path / "out", [0]), write_prompts(tmp_path / "prompts.csv", [row]), None)
    assert find_sources(videos, None)["v0"].frames == list(range(3, 23, 2))
    assert get_gaze_x(*read_gaze(tmp_path / "gaze", videos)) == pytest.approx(x_positions[3:23:2], abs=0.005)


def assert_rejected(message, *arguments, **options):
    with pytest.raises(InputError, match=message):
        evaluate(*arguments, **{"settings": MISSING_MODELS} | options)


def test_error_lists_every_undecodable_video(tmp_path):
    write_videos(tmp_path, [0, 1])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video")
    assert_rejected(r"empty.mp4 is not a readable video.*\n.*text.mp4 is not a readable", tmp_path, ["tempc"])


def test_manifest_inconsistent_with_its_directory_is_rejected(tmp_path):
    write_videos(tmp_path, [0])
    for entries, message in [
        ([{"video": "missing.mp4"}], "missing.mp4 does not exist"),
        ([{"video": "v0.mp4", "source_frames": [0, 1]}], "has 10 frames, but .* lists 2"),
        ([], "lists no videos"),
    ]:
        assert_rejected(message, write_manifest(tmp_path, entries))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("video,prompt\nv0,a car\n", r"No prompt for \S*v1.mp4\."),
        ("video,prompt\nv0,a car\nv2,a car\n", "line 3: there is no video 'v2'"),
        ("video,prompt\nv0,a car\nv0.mp4,a bus\n", "line 3: video 'v0' is also on line 2"),
        ("video,prompt\nv0,a car\nv1,\n", "line 3: prompt is blank"),
        ("video,prompt,start_frame\nv0,a car,-1\n", "line 2: start_frame is '-1'"),
        ("video,prompt,source\nv0,a car,missing.mp4\n", r"line 2: source \S*missing.mp4 does not exist"),
        ("video,prompt,mask\nv0,a car,missing\n", r"line 2: mask \S*missing does not exist"),
        ("video,caption\nv0,a car\n", "no header with the columns video, prompt"),
    ],
)
def test_invalid_prompt_tables_are_rejected(tmp_path, table, message):
    (tmp_path / "prompts.csv").write_text(table)
    assert_rejected(message, write_videos(tmp_path, [0, 1]), real=tmp_path, prompts=tmp_path / "prompts.csv")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"clip_id": "other", "start_frame": 0}, r"v0.mp4: .* has no clip 'other'"),
        ({"clip_id": "slow"}, r"v0.mp4: .* needs the clip_id and start_frame"),
        ({"clip_id": "slow", "start_frame": 55}, r"v0.mp4: .* frames 0 to 59; frame 60"),
        ({"prompt": "ego-car skids"}, r"no entity to detect in \S*v0.mp4"),
    ],
)
def test_afd_rejects_videos_that_cannot_be_matched_to_dataset_gaze(dataset, tmp_path, row, message):
    table = write_prompts(tmp_path / "prompts.csv", [{"video": "v0", "prompt": PROMPT} | row])
    assert_rejected(message, write_videos(tmp_path, [0]), gaze=dataset, prompts=table)


@pytest.mark.parametrize(
    ("name", "maps", "message"),
    [
        ("other", [make_gaze_map(0.5, 0.5)] * 10, r"the directory \S*v0.maps is missing"),
        ("v0", [make_gaze_map(0.5, 0.5)] * 9, "the video has 10 frames, but .* has 9 maps"),
        ("v0", [0 * make_gaze_map(0.5, 0.5)] * 10, "no gaze on any scored frame"),
        ("v0", make_panning_video(0), "contains color images"),
    ],
)
def test_invalid_gaze_directories_are_rejected(tmp_path, name, maps, message):
    write_frame_directory(tmp_path / "gaze" / name / "maps", maps)
    videos = write_manifest(write_videos(tmp_path / "out", [0]), [{"video": "v0.mp4"}])
    assert_rejected(message, videos, gaze=tmp_path / "gaze")


def test_unmet_metric_requirements_are_rejected(tmp_path):
    one_video, two_videos = write_videos(tmp_path / "one", [0]), write_videos(tmp_path / "two", [0, 1])
    short_videos = write_videos(tmp_path / "short", [0, 1], count=8)
    assert_rejected("at least 2 videos", one_video, ["fvd"], real=two_videos)
    assert_rejected("at least 2 real clips of 10 frames", two_videos, ["fvd"], real=short_videos)
    assert_rejected("i3d needs at least 9 frames", short_videos, ["fvd"], real=two_videos)
    assert_rejected("TempC needs at least 2 frames", write_videos(tmp_path / "still", [0], count=1), ["tempc"])
    assert_rejected(
        r"too short for 12 frames.*v0.mp4 \(10 frames\)", one_video, ["tempc"], settings=Settings(frames=12)
    )
    assert_rejected("fvd needs real clips: specify `real`", two_videos, ["fvd"])
    assert_rejected("`metrics` must be among", two_videos, ["kvd"])
    message = "background needs the videos' sources.*direction needs a source_prompt"
    assert_rejected(message, two_videos, ["background", "direction"])
    message = "v0.mp4: 10 frames of 8000x8000 exceed the limit of 1 GiB"
    assert_rejected(message, two_videos, settings=Settings(size=(8000, 8000)))
