"""Rendering the synthetic training windows, with their boxes and prompts."""

import itertools
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from drivegaze.formats.prompts import format_forward_prompt
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.synthetic.render import SceneRenderer
from drivegaze.synthetic.scenario import BEHAVIORS, Scenario, generate_texts
from drivegaze.synthetic.scene import compose_scene
from drivegaze.utils.files import write_atomically
from drivegaze.utils.workers import WorkerPool
from vidsyn.entity_boxes import pad_boxes, rasterize_track
from vidsyn.generation.crops import Crop, choose_crop

FRAME_SIZE, STORED_FRAMES, WINDOW_FRAMES = (128, 224), 20, 16
SHARD_SCENES, MAX_ROAD_USERS, PROMPT_FORMS = 100, 16, 4
CATEGORIES = list(CATEGORY_SPECS)
_EARLY_WINDOW_PROBABILITY = 0.2


def list_prompts() -> list[str]:
    """Return the empty prompt, followed by `PROMPT_FORMS` prompts for each pair of category and behavior."""
    prompts = [""]
    for category, behavior in itertools.product(CATEGORIES, BEHAVIORS):
        annotation = generate_texts(Scenario("train", category, behavior), np.random.default_rng(0))
        cause, collision = str(annotation["cause"]), str(annotation["collision"])
        prompts += [format_forward_prompt(cause, collision), collision, cause, f"a {category} on the road ahead"]
    return prompts


def render_scene(seed: int, index: int) -> dict[str, np.ndarray]:
    """Render the frames around the collision or, for some scenes, an earlier window with a distant entity.

    Half of the early windows are cropped as `vidsyn edit` crops a small entity. Road user 0 is the causal entity.
    """
    scene, rng = compose_scene(seed, index), np.random.default_rng([seed, index])
    first_frame = scene.timing.collision_frame - WINDOW_FRAMES
    is_early = rng.random() < _EARLY_WINDOW_PROBABILITY
    is_cropped = is_early and rng.random() < 0.5
    first_frame = rng.integers(scene.timing.abnormal_frame, first_frame) if is_early else first_frame
    size, frame_indices = (360, 640) if is_cropped else (180, 320), range(first_frame, first_frame + STORED_FRAMES)
    renderer = SceneRenderer(scene, size)
    frames = np.stack([renderer.render_frame(frame_index) for frame_index in frame_indices])
    user_ids = sorted(scene.road_users, key=lambda user_id: user_id != scene.causal_id)[:MAX_ROAD_USERS]
    boxes = np.nan_to_num(renderer.boxes[frame_indices][:, user_ids])
    crop = Crop(0, 0, *size)
    if is_cropped:
        crop = choose_crop(rasterize_track(pad_boxes(boxes[:, 0, :4], 0.05, size), size), FRAME_SIZE, context=2)
    corners_px = boxes[..., :4] * (size[::-1] * 2) - [crop.left, crop.top] * 2
    boxes[..., :4] = np.clip(corners_px / ([crop.width, crop.height] * 2), 0, 1)
    padding = MAX_ROAD_USERS - len(user_ids)
    return {
        "frames": crop.extract_frames(frames, FRAME_SIZE),
        "boxes": np.pad(boxes, ((0, 0), (0, padding), (0, 0))),
        "categories": np.pad(
            [CATEGORIES.index(scene.road_users[user_id].category) for user_id in user_ids], (0, padding)
        ),
        "labels": np.array(
            CATEGORIES.index(scene.scenario.category) * len(BEHAVIORS) + BEHAVIORS.index(scene.scenario.behavior)
        ),
    }


def render_shard(task: tuple[Path, int, int]) -> None:
    work_directory, seed, shard_index = task
    if not (path := _get_shard_path(work_directory, shard_index)).exists():
        scenes = [render_scene(seed, shard_index * SHARD_SCENES + offset) for offset in range(SHARD_SCENES)]
        with write_atomically(path) as partial_path:
            np.savez(partial_path, **{name: np.stack([scene[name] for scene in scenes]) for name in scenes[0]})


def render_shards(work_directory: Path, seed: int, shard_count: int) -> None:
    with WorkerPool(None) as pool:
        list(pool.map(render_shard, [(work_directory, seed, index) for index in range(shard_count)], "Rendering"))


def read_shards(work_directory: Path, shard_count: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield the first shards, waiting for each, so that a training stage can start while they are being rendered."""
    for shard_index in range(shard_count):
        path = _get_shard_path(work_directory, shard_index)
        while not path.exists():
            time.sleep(0.5)
        yield dict(np.load(path))


def _get_shard_path(work_directory: Path, shard_index: int) -> Path:
    return work_directory / "scenes" / f"{shard_index:04d}.npz"
