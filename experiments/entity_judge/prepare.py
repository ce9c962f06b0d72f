"""Write the clips on which the entity judge is calibrated.

    python experiments/entity_judge/prepare.py WORK_DIRECTORY [JAAD_DIRECTORY]

Each `WORK_DIRECTORY/<split>/<condition>` holds `videos/`, a prompts table and a boxes table with the regions.
"""

import csv
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np

from drivegaze.formats.boxes import rasterize_boxes
from drivegaze.formats.generated_videos import write_mp4
from drivegaze.formats.prompts import format_forward_prompt, swap_entity
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scenario import generate_texts
from drivegaze.synthetic.scene import compose_scene
from drivegaze.video import read_frames, resize_image

SEED, FRAME_COUNT, SIZE, MINIATURE_SIZE = 1001, 16, (360, 640), (128, 224)
SCENES = {"development": range(1000, 1030), "test": range(2000, 2050)}
JAAD_CLIPS = {"development": ("jaad_0027", "jaad_0028"), "test": ("jaad_0061", "jaad_0067")}
SMEAR_COUNTS = {"development": 10, "test": 20}
MARGIN = 0.15
MIN_PEDESTRIAN_PX = 60
HEIGHTS_M = {"pedestrian": 1.75, "cyclist": 1.8, "motorbike": 1.7, "car": 1.5, "truck": 3.0}


@dataclass(frozen=True)
class CalibrationClip:
    """A clip, its regions (frames, 4) as fractions of the frame, and the category that the judge is asked for."""

    name: str
    frames: np.ndarray
    boxes: np.ndarray
    category: str
    prompt: str


def add_margin(boxes: np.ndarray) -> np.ndarray:
    return (boxes + np.tile(boxes[:, 2:] - boxes[:, :2], 2) * [-MARGIN, -MARGIN, MARGIN, MARGIN]).clip(0, 1)


def render_scene(index: int) -> CalibrationClip:
    """Return the frames that end at the collision, with the causal entity's true boxes."""
    scene = compose_scene(SEED, index)
    renderer, last_frame = SceneRenderer(scene, SIZE), scene.timing.collision_frame
    indices = range(last_frame - FRAME_COUNT + 1, last_frame + 1)
    frames, annotation = (
        np.stack(list(map(renderer.render_frame, indices))),
        generate_texts(scene.scenario, scene.create_rng("options")),
    )
    prompt = format_forward_prompt(str(annotation["cause"]), str(annotation["collision"]))
    return CalibrationClip(
        f"scene_{index}", frames, renderer.boxes[indices, scene.causal_id, :4], scene.scenario.category, prompt
    )


def remove_entity(sample: CalibrationClip, index: int) -> CalibrationClip:
    """Render scene `index` without its causal entity, so that the region holds only road, scenery and bystanders."""
    scene = compose_scene(SEED, index)
    distractors = {object_id: user for object_id, user in scene.road_users.items() if object_id != scene.causal_id}
    renderer = SceneRenderer(replace(scene, road_users=distractors), SIZE)
    first_frame = scene.timing.collision_frame - FRAME_COUNT + 1
    return replace(
        sample, frames=np.stack([renderer.render_frame(first_frame + offset) for offset in range(FRAME_COUNT)])
    )


def expand_region(sample: CalibrationClip) -> CalibrationClip:
    """Give the entity a region with space for a truck, at the miniature's resolution, as a good swap has."""
    x0, y0, x1, y1 = sample.boxes.T
    height = (y1 - y0) * HEIGHTS_M["truck"] / HEIGHTS_M[sample.category]
    half_width, center = height * SIZE[0] / SIZE[1] / 2, (x0 + x1) / 2
    corners = np.minimum(x0, center - half_width), np.minimum(y0, y1 - height), np.maximum(x1, center + half_width)
    frames = np.stack([resize_image(frame, MINIATURE_SIZE) for frame in sample.frames])
    return replace(sample, frames=frames, boxes=np.stack([*corners, y1 + 0.03], axis=1).clip(0, 1))


def fill_region(sample: CalibrationClip, content: np.ndarray) -> CalibrationClip:
    region = rasterize_boxes(sample.boxes[:, None].tolist(), sample.frames.shape[1:3])
    return replace(sample, frames=np.where(region[..., None], content, sample.frames))


def apply_region_blur(sample: CalibrationClip) -> CalibrationClip:
    """Blur the region with a standard deviation of a twelfth of its longer side."""
    sides_px = (sample.boxes[:, 2:] - sample.boxes[:, :2]) * sample.frames.shape[2:0:-1]
    pairs = zip(sample.frames, (sides_px.max(axis=1) / 12).tolist(), strict=True)
    return fill_region(sample, np.stack([cv2.GaussianBlur(frame, (0, 0), sigma_px) for frame, sigma_px in pairs]))


def fill_with_noise(sample: CalibrationClip) -> CalibrationClip:
    coarse = np.random.default_rng(list(sample.name.encode())).integers(0, 256, (FRAME_COUNT, 45, 80, 3), np.uint8)
    return fill_region(sample, np.stack([resize_image(frame, sample.frames.shape[1:3]) for frame in coarse]))


def swap_category(sample: CalibrationClip, index: int) -> CalibrationClip:
    other_categories = [category for category in CATEGORY_SPECS if category != sample.category]
    category = other_categories[index % len(other_categories)]
    return replace(sample, category=category, prompt=swap_entity(sample.prompt, sample.category, category) or category)


def read_pedestrians(directory: Path, name: str) -> Iterator[CalibrationClip]:
    """Yield up to three windows of each labeled pedestrian that is unoccluded and at least 60 px high."""
    for track_index, track in enumerate(ElementTree.parse(directory / f"{name}.xml").iter("track")):
        boxes_px = {
            int(box.attrib["frame"]): [float(box.attrib[key]) for key in ("xtl", "ytl", "xbr", "ybr")]
            for box in track.iter("box")
            if track.get("label") != "people" and box.findtext("attribute[@name='occlusion']") == "none"
        }
        visible = {frame for frame, box in boxes_px.items() if box[3] - box[1] >= MIN_PEDESTRIAN_PX}
        windows = [range(start, start + FRAME_COUNT) for start in sorted(visible)[:: 2 * FRAME_COUNT]]
        for window in [window for window in windows if visible.issuperset(window)][:3]:
            frames = read_frames(directory / f"{name}.mp4", window)
            boxes = np.array([boxes_px[frame] for frame in window]) / np.tile(frames.shape[2:0:-1], 2)
            frames = np.stack([resize_image(frame, (720, 1280)) for frame in frames])
            yield CalibrationClip(
                f"{name}_{track_index}_{window[0]}", frames, add_margin(boxes), "pedestrian", "a pedestrian"
            )


def write_condition(
    directory: Path, samples: Iterable[CalibrationClip], source_prompts: dict[str, str] | None = None
) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / "prompts.csv").open("w") as prompts_file, (directory / "boxes.csv").open("w") as boxes_file:
        prompts, boxes = csv.writer(prompts_file), csv.writer(boxes_file)
        prompts.writerow(["video", "prompt", "entity", "clip_id", "start_frame", "source_prompt"])
        boxes.writerow(["clip_id", "frame", "x0", "y0", "x1", "y1"])
        for sample in samples:
            write_mp4(directory / "videos" / f"{sample.name}.mp4", sample.frames, 30)
            source_prompt = (source_prompts or {}).get(sample.name, "")
            prompts.writerow([sample.name, sample.prompt, sample.category, sample.name, 0, source_prompt])
            boxes.writerows([sample.name, frame, *box] for frame, box in enumerate(sample.boxes.tolist()))


def main(work_directory: Path, jaad_directory: Path | None = None) -> None:
    for split, indices in SCENES.items():
        directory, scenes = work_directory / split, list(map(render_scene, indices))
        unedited = [replace(scene, boxes=add_margin(scene.boxes)) for scene in scenes]
        subset = unedited[: SMEAR_COUNTS[split]]
        swaps = [swap_category(sample, index) for index, sample in enumerate(subset)]
        write_condition(directory / "smear_sources", swaps, {scene.name: scene.prompt for scene in scenes})
        write_condition(directory / "true", unedited)
        write_condition(directory / "large_region", map(expand_region, scenes))
        write_condition(directory / "blurred", map(apply_region_blur, subset))
        write_condition(directory / "removed", map(remove_entity, subset, indices[: len(subset)], strict=True))
        write_condition(directory / "noise", map(fill_with_noise, subset[: len(subset) // 2]))
        if jaad_directory is not None:
            real = [sample for name in JAAD_CLIPS[split] for sample in read_pedestrians(jaad_directory, name)]
            write_condition(directory / "jaad", real)
            write_condition(directory / "jaad_blurred", map(apply_region_blur, real[::3]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
