"""Overlays with predictions, boxes and scanpaths, checked by their decoded pixels. All gaze is synthetic."""

import shlex
import shutil

import cv2
import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image, ImageSequence
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError
from drivegaze.cli import app
from drivegaze.report import PredictionSource, drawing, write_overlay
from drivegaze.report.overlay_video import PanelGrid
from drivegaze.report.panels import BOX_COLORS
from drivegaze.video import read_frames, read_video_info, write_gif, write_video
from helpers.dataset_fixtures import get_gaze_position, write_precomputed_dataset
from helpers.studies import decode_frame_indices, write_indexed_video, write_log

SIZE, FRAME_COUNT = (90, 160), 20


def make_prediction(frame):
    """Return a uint8 map whose peak is at (x, y) = (20 + 6 * frame, 60) in a panel of `SIZE`."""
    rows, columns = np.indices((46, 80)) + 0.5
    return np.uint8(255 * np.exp(-((rows * 90 / 46 - 60) ** 2 + (columns * 2 - 20 - 6 * frame) ** 2) / 50))


def find_heat_center(panel):
    """Return the (x, y) centroid of the heatmap in the coordinates of `SIZE`, or None if there is no heatmap."""
    rows, columns = np.nonzero(panel[..., 0].astype(int) - panel[..., 2] > 60)
    return tuple((np.array([columns.mean(), rows.mean()]) + 0.5) * 160 / panel.shape[1]) if len(rows) else None


def split_panels(image, count):
    return [image[-SIZE[0] :, left : left + SIZE[1]] for left in range(0, 164 * count, 164)]


def simulate_fixations(times_s):
    """Return gaze that moves from a quarter to three quarters of the width after 0.4 s."""
    return np.where(times_s < 0.4, 480.0, 1440.0), np.full(len(times_s), 810.0)


def run_overlay(arguments):
    CliRunner().invoke(app, ["overlay", "dataset", *shlex.split(arguments)], catch_exceptions=False)


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("predictions")
    for clip_id in "ab":
        write_indexed_video(directory / "clips" / f"{clip_id}.mp4", FRAME_COUNT, 25, SIZE)
    write_log(directory / "log.tsv", [(clip_id, 0.8, simulate_fixations) for clip_id in "ab"])
    (directory / "annotations.csv").write_text("clip_id,collision_frame\na,15\nb,2\n")
    inputs = {"clips": directory / "clips", "annotations": directory / "annotations.csv"}
    drivegaze.build_maps(directory / "log.tsv", directory / "dataset", **inputs, maps=False, workers=1)
    (directory / "boxes.csv").write_text(
        "clip_id,frame,object,kind,causal,x0,y0,x1,y1\nb,7,1,car,1,0.1,0.4,0.3,0.6\nb,7,2,bus,0,0.6,0.4,0.9,0.6\n"
    )
    drivegaze.add_boxes(directory / "dataset", directory / "boxes.csv")
    maps = np.stack([make_prediction(frame) for frame in range(FRAME_COUNT)])
    for name in ("images/a", "images/b", "nested/a/maps", "array", "logits", "lr=0.1"):
        (directory / name).mkdir(parents=True)
    for frame in range(FRAME_COUNT):
        cv2.imwrite(str(directory / f"images/a/{frame + 1}.png"), maps[frame])
        np.save(directory / f"nested/a/maps/{frame + 100}.npy", maps[frame] * 1e-9)
    for frame in (5, 6):  # these numbers are ambiguous without those of the clip a
        cv2.imwrite(str(directory / f"images/b/{frame + 1}.png"), maps[frame])
    np.save(directory / "array/a.npy", maps[:, None])
    np.save(directory / "logits/a.npy", np.log(maps + 1e-3) - 20)
    np.save(directory / "lr=0.1/a.npy", maps[3::4])
    write_video(directory / "video/a.mp4", np.stack([maps[3::4]] * 3, axis=-1), 25)
    return directory


@pytest.fixture
def study(study_directory, monkeypatch):
    monkeypatch.chdir(study_directory)


@pytest.fixture
def figures(monkeypatch):
    """The figures that are saved during the test."""
    saved_figures, save_figure = [], Figure.savefig

    def record_figure(figure, *args, **kwargs):
        saved_figures.append(figure)
        save_figure(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", record_figure)
    return saved_figures


@pytest.mark.parametrize(
    "options",
    [
        "--prediction images",
        "--prediction nested --first-number 100",
        "--prediction M=array",
        "--prediction M=logits --log-density M",
        "--prediction M=video --start M=3 --start 0 --step 4",
        "--prediction lr=0.1 --start lr=0.1=3 --step 4",
    ],
)
def test_each_layout_is_drawn_on_the_matching_frame(study, tmp_path, options):
    run_overlay(f"a {options} --frames 7:16:4 --size 160x90 --no-video --out '{tmp_path}/o.mp4'")
    assert read_video_info(tmp_path / "o.mp4").fps == 25 / 4
    for frame, image in zip((7, 11, 15), read_frames(tmp_path / "o.mp4"), strict=True):
        assert find_heat_center(split_panels(image, 2)[1]) == pytest.approx((20 + 6 * frame, 60), abs=1.5)


def test_missing_prediction_is_marked_and_reported(study, tmp_path, caplog):
    (path,) = write_overlay("dataset", "b", tmp_path / "o.mp4", predictions={"M": "images"}, frames=[5, 4], size=SIZE)
    (truth_4, model_4), (truth_5, model_5) = (split_panels(image, 2) for image in read_frames(path))
    assert decode_frame_indices(np.stack([truth_4, truth_5, model_5])) == [4, 5, 5]
    assert (find_heat_center(model_4), find_heat_center(model_5)) == (None, pytest.approx((50, 60), abs=1.5))
    assert "'M' has no prediction for 1 frame of 'b' (4)" in caplog.text


@pytest.mark.parametrize(("boxes", "expected"), [("all", [1, 1]), ("causal", [1, 0]), ("none", [0, 0])])
def test_boxes_are_drawn_on_the_matching_frame(study, tmp_path, figures, boxes, expected):
    write_overlay("dataset", "b", tmp_path / "o.png", frames=[6, 7], boxes=boxes, size=SIZE, with_video=False)
    frame_6, _, frame_7, _ = (axes.images[0].get_array() for axes in figures[0].axes)
    assert (frame_6 == drawing.BACKGROUND_COLOR).all()
    assert [(frame_7[36, x] == BOX_COLORS[is_causal]).all() for x, is_causal in ((32, True), (120, False))] == expected


def test_scanpath_connects_only_recent_fixations(study, tmp_path, figures):
    write_overlay("dataset", "a", tmp_path / "o.png", frames=[5, 12, 19], scanpath_s=0.2, size=SIZE, with_video=False)
    midpoints = [axes.images[0].get_array()[67, 80] for axes in figures[0].axes[::2]]
    assert [(pixel != drawing.BACKGROUND_COLOR).any() for pixel in midpoints] == [False, True, False]


@pytest.mark.parametrize(("layout", "name"), [("rows", "o.png"), ("columns", "o.pdf")])
def test_figure_has_labeled_panels_at_the_frames_nearest_to_the_collisions(study, tmp_path, figures, layout, name):
    model = r"$\frac$ <b>"
    write_overlay("dataset", ["a", "b"], tmp_path / name, predictions={model: "images"}, layout=layout, size=SIZE)
    images = np.array([axes.images[0].get_array() for axes in figures[0].axes])
    grid = images.reshape(2, 3, *SIZE, 3) if layout == "rows" else images.reshape(3, 2, *SIZE, 3).swapaxes(0, 1)
    assert decode_frame_indices(grid[:, 0]) == [15, 5]
    expected = [[None, (120, 67.5), (110, 60)], [None, (40, 67.5), (50, 60)]]
    for panels, centers in zip(grid, expected, strict=True):
        assert [find_heat_center(panel) for panel in panels] == [pytest.approx(center, abs=1.5) for center in centers]
    labels = {text.get_text() for text in figures[0].findobj(Text)}
    assert labels >= {"Frame", "Ground truth", model, "a", "b", "frame 15, 0.0 s", "frame 5, +0.1 s"}
    assert b"/Type3" not in (tmp_path / name).read_bytes()


def test_overlay_of_precomputed_maps_skips_missing_maps(tmp_path, figures):
    write_overlay(write_precomputed_dataset(tmp_path), "blind", tmp_path / "o.png", size=SIZE)
    for frame, axes in zip((3, 8, 12, 17), figures[0].axes[1::2], strict=True):
        expected = np.array(get_gaze_position(frame)[::-1]) / 2
        assert find_heat_center(axes.images[0].get_array()) == pytest.approx(expected, abs=1.5)
    with pytest.raises(InputError, match="--scanpath requires gaze samples"):
        write_overlay(tmp_path / "stored", "blind", tmp_path / "o.png", scanpath_s=1)


@pytest.mark.parametrize("suffix", [".gif", ".png", ".pdf"])
def test_only_earlier_overlays_are_replaced(study, tmp_path, suffix):
    path = tmp_path / f"(fig) é{suffix}"
    first_bytes = write_overlay("dataset", "a", path, frames=[1], size=SIZE)[0].read_bytes()
    assert write_overlay("dataset", "a", path, frames=[12], size=SIZE)[0].read_bytes() != first_bytes
    with pytest.raises(InputError, match="did not write"):
        write_overlay("dataset", "a", shutil.copy(path, tmp_path / f"edited{suffix}"))


@pytest.mark.parametrize("fps", [7, 30000 / 1001, 60, 120])
def test_gif_preserves_duration_with_delays_that_browsers_honor(tmp_path, fps):
    write_gif(tmp_path / "o.gif", (np.full((4, 4, 3), 4 * index, np.uint8) for index in range(60)), fps)
    with Image.open(tmp_path / "o.gif") as gif:
        durations_ms = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert min(durations_ms) >= 20
    assert sum(durations_ms) == pytest.approx(60_000 / fps, abs=15)


@pytest.mark.parametrize("count", range(1, 12))
def test_grid_shows_every_panel_completely_and_has_even_sides(count):
    panels = [np.full((10, 18, 3), (index, 200, 7), np.uint8) for index in range(count)]
    (image,) = PanelGrid(["x" * 60] * count, (10, 18)).compose_frames(iter([panels]))
    assert [(image == panel[0, 0]).all(axis=2).sum() for panel in panels] == [180] * count
    assert image.shape[0] % 2 == image.shape[1] % 2 == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a --frames 20", "has frames 0 to 19; frame 20"),
        ("a --frames 30:40", "selects no frame"),
        ("a --frames 3-9", "must be like 30:90"),
        ("a --frames 1:9:0", "must be like 30:90"),
        ("a --frames 1 --frames 2", "2 values for 1 clip"),
        ("a --scanpath nan", "--scanpath must be"),
        ("a --prediction M=missing", "missing is not a directory"),
        ("a --prediction M=array --prediction M=images", "'M' twice"),
        ("a --prediction =array", "name must be"),
        ("a b --prediction array", "array has no prediction for b"),
        ("a --prediction video", "--start FRAME"),
        ("a --prediction video --start 3 --step 0", "--step must be at least 1"),
        ("a --prediction video --start other=3", r"a model of --prediction \(video\), got 'other'"),
        ("a --prediction logits", "not a density. Specify --log-density 'logits'"),
        ("a --frames 0:20 --size 4096x4096", "40 panels, above a figure's limit"),
    ],
)
def test_invalid_options_write_nothing(study, tmp_path, arguments, message):
    with pytest.raises(InputError, match=message):
        run_overlay(f"{arguments} --out '{tmp_path}/o.png'")
    assert not any(tmp_path.iterdir())


def test_non_finite_map_is_marked_as_missing(study, tmp_path):
    maps = np.stack([make_prediction(frame) for frame in range(2)]).astype(np.float32)
    maps[0, 0, 0] = np.nan
    np.save(tmp_path / "a.npy", maps)
    options = {"predictions": {"M": PredictionSource(tmp_path, start=0)}, "frames": slice(2), "size": SIZE}
    images = read_frames(*write_overlay("dataset", "a", tmp_path / "out/o.gif", **options))
    assert [find_heat_center(split_panels(image, 2)[1]) for image in images] == [None, pytest.approx((26, 60), abs=1.5)]
