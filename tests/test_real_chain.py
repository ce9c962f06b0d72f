"""An end-to-end test of the three programs with real gaze, real video and pretrained weights."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import loadmat
from typer.testing import CliRunner

import drivegaze
import drivegaze.cli
import vidsyn.cli
import vidsyn_eval.cli
from drivegaze.formats.manifest import read_manifest
from drivegaze.video import read_frames
from drivegaze.video.png import GrayPngEncoder
from helpers.oracles import compute_reference_map
from helpers.studies import write_table

pytestmark = [pytest.mark.weights, pytest.mark.thorough]

SCREEN_PX, VIDEO_PX = np.array([1024, 768]), np.array([720, 576])
VIDEO_OFFSET_PX = (SCREEN_PX - VIDEO_PX) // 2
"""The Lund2013 files do not record the position of the video, so it is assumed to be centered and unscaled."""
EVENT_LABELS = {1: "Fixation", 2: "Saccade", 4: "Fixation"}


def run_command(package, *arguments):
    result = CliRunner().invoke(package.cli.app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def convert_lund_to_pro_lab(path):
    """Return a Lund2013 recording as a Tobii Pro Lab table, in which the video starts at the first sample."""
    time_us, _, _, x, y, labels = loadmat(path, simplify_cells=True)["ETdata"]["pos"].T
    columns = {
        "Recording timestamp [\u03bcs]": (time_us - time_us[0]).astype(int),
        "Participant name": path.name[:4],
        "Gaze point X": x,
        "Gaze point Y": y,
        "Eye movement type": [EVENT_LABELS.get(label, "Unclassified") for label in labels],
        "Presented Media name": "BergoDalbana.avi",
        "Presented Media position X (DACSpx)": VIDEO_OFFSET_PX[0],
        "Presented Media position Y (DACSpx)": VIDEO_OFFSET_PX[1],
        "Presented Media width": VIDEO_PX[0],
        "Presented Media height": VIDEO_PX[1],
    }
    return pd.DataFrame(columns)


@pytest.fixture(scope="module")
def lund_directory(samples, tmp_path_factory):
    """A directory with Lund2013's `logs`, their `dataset`, and a `run` that was trained on it."""
    directory = tmp_path_factory.mktemp("lund")
    for path in samples.glob("eye/lund2013/*BergoDalbana*MN.mat"):
        write_table(directory / f"logs/{path.stem}.tsv", convert_lund_to_pro_lab(path))
    # The video shows a roller-coaster ride. The annotations are placeholders that the training stages require.
    (directory / "annotations.csv").write_text(
        "clip_id,collision_frame,cause,collision,prevention,options,answer\n"
        "BergoDalbana,100,the track dips,the cart speeds up,hold on,the track dips|rain|fog|a dog|ice,0\n"
    )
    options = ["--clips", samples / "eye/lund2013", "--annotations", directory / "annotations.csv"]
    run_command(drivegaze, "build-maps", directory / "logs", "--out", directory / "dataset", *options)
    settings = ["--preset", "small", "--steps", 3, "--set", "video.frames=9"]
    run_command(vidsyn, "train", directory / "dataset", "--out", directory / "run", *settings)
    return directory


def test_lund_gaze_builds_dataset_and_trains_all_stages(lund_directory):
    dataset = drivegaze.open(lund_directory / "dataset")
    clip = dataset["BergoDalbana"]
    assert (clip.num_frames, clip.fps, clip.width, clip.height) == (203, 25, 720, 576)
    assert dataset.recordings.num_samples.tolist() == [4025, 4023, 1610]
    assert dataset.recordings.rate_hz.round().tolist() == [500, 500, 200]

    logs = pd.concat(pd.read_csv(path, sep="\t") for path in (lund_directory / "logs").iterdir())
    gaze_px = logs[logs.iloc[:, 0] // 40_000 == 100][["Gaze point X", "Gaze point Y"]].to_numpy()
    x, y = ((gaze_px - VIDEO_OFFSET_PX) / VIDEO_PX).T
    assert np.abs(clip.maps([100])[0] - compute_reference_map(x, y, (576, 720), 21.2 * 720 / 1280)).max() <= 1

    training_log = pd.read_json(lund_directory / "run/log.jsonl", lines=True)
    assert training_log.stage.tolist() == [0] * 3 + [1] * 3 + [2] * 3
    assert np.isfinite(training_log.loss).all() and (training_log.gradient_norm > 0).all()
    assert training_log.negative_similarity.count() == training_log.xe_causal.count() == 3


def test_real_dashcam_clip_is_edited_and_scored(lund_directory, samples, tmp_path):
    source_path, edits = samples / "driving/clips/jaad_0067.mp4", tmp_path / "edits"
    prompt = "a street, resulting in that the ego-car hits a pedestrian"
    options = ["--prompt", prompt, "--steps", 20, "--strength", 0.1]
    options += ["--set", "video.frames=4", "--set", "video.height=144", "--set", "video.width=256"]
    run_command(vidsyn, "edit", lund_directory / "run", source_path, "--out", edits, *options)
    (entry,) = read_manifest(edits)
    assert (entry.source_frames, entry.entity) == ([236, 237, 238, 239], "pedestrian")
    edited = read_frames(edits / entry.video).astype(int)
    source, unrelated = (read_frames(source_path, indices, (144, 256)) for indices in (entry.source_frames, range(4)))
    assert np.abs(edited - source).mean() < 0.6 * np.abs(edited - unrelated).mean()

    (tmp_path / "gaze/jaad_0067/maps").mkdir(parents=True)
    synthetic_gaze = GrayPngEncoder(144, 256).encode(
        compute_reference_map([0.5], [0.6], (144, 256), 20).astype(np.uint8)
    )
    for index in range(240):
        (tmp_path / f"gaze/jaad_0067/maps/{index:06d}.png").write_bytes(synthetic_gaze)
    models = ["--detector", "detr", "--detector-size", 360, "--judge-model", "ViT-B-32-quickgelu:openai"]
    scores = json.loads(run_command(vidsyn_eval, "all", edits, "--gaze", tmp_path / "gaze", *models, "--json"))
    assert scores["clip"]["value"] > 22 and 0.8 < scores["tempc"]["value"] < 1
    assert scores["afd"]["value"] >= 75 and scores["afd_strict"]["value"] >= 50
    assert scores["afd"]["protocol"]["model"] == "facebook/detr-resnet-50"
