"""Time of `vidsyn-eval all`, compared with computing each metric separately, frame by frame, with the same models.

    uv run benchmarks/evaluation.py CLIPS_DIRECTORY

CLIPS_DIRECTORY contains at least four dashcam clips. The edits (a flipped patch) and the gaze (a disk) are synthetic.
The models are DINOv2, CLIP ViT-B/32 and DETR, at their default input sizes. Both implementations are timed after their
imports and load each model once, and their scores must be equal. The baseline uses the libraries' unmodified models
and transforms, and computes no confidence intervals.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import open_clip
import torch
import transformers
from torchvision.transforms import v2

from drivegaze.formats.clip_ids import find_clips
from drivegaze.video import read_frames, write_video
from vidsyn_eval import Settings, evaluate
from vidsyn_eval.metrics.afd import compute_gaze_regions, count_hits, select_detected_regions
from vidsyn_eval.metrics.background import compute_background_metrics, rasterize_padded_boxes
from vidsyn_eval.metrics.embeddings import (
    compute_clip_score,
    compute_prompt_preference,
    compute_temporal_consistency,
    compute_trajectory_features,
)
from vidsyn_eval.metrics.frechet import compute_frechet_distance
from vidsyn_eval.metrics.motion import compute_mean_flow
from vidsyn_eval.models.detection_labels import Detections, get_label_category, merge_riders
from vidsyn_eval.models.model_loading import translate_load_errors

DETR_ID, DINOV2_ID = "facebook/detr-resnet-50", "facebook/dinov2-small"
SOURCE_PROMPT = "ego-car hits a car"
PAPER_METRICS = ("fvd", "clip", "tempc", "afd")
ALL_METRICS = (*PAPER_METRICS, "background", "direction")


@dataclass(frozen=True)
class InputShape:
    """The numbers of videos and frames in one case, and the side of its square frames."""

    edit_count: int
    source_count: int
    frame_count: int
    side_px: int


@dataclass(frozen=True)
class EditedVideo:
    """The paths of an edit, its source video and its gaze maps, and the entity that its prompt requests."""

    video: Path
    source: Path
    maps: Path
    entity: str

    @property
    def prompt(self) -> str:
        return f"ego-car hits a {self.entity}"


CASES = {"small": InputShape(3, 3, 4, 224), "larger": InputShape(6, 4, 16, 96), "odd": InputShape(2, 2, 3, 150)}


def write_inputs(shape: InputShape, clips: list[Path], root: Path) -> list[EditedVideo]:
    """Write the source videos, the edits, their gaze maps and `prompts.csv` to `root`."""
    side, edits = shape.side_px, []
    for index, clip in enumerate(clips[: shape.source_count]):
        write_video(root / f"real/{index}.mp4", read_frames(clip, range(shape.frame_count), (side, side)), 30)
    for index in range(shape.edit_count):
        entity_index, source_index = divmod(index, shape.source_count)
        source, entity = root / f"real/{source_index}.mp4", ("pedestrian", "truck")[entity_index]
        edit = EditedVideo(root / f"edits/{index}.mp4", source, root / f"gaze/{index}/maps", entity)
        frames = read_frames(source)
        patch = frames[:, side // 2 : side * 3 // 4, index * side // 12 : (index + 3) * side // 12]
        patch[:] = patch[:, ::-1].copy()
        write_video(edit.video, frames, 30)
        edit.maps.mkdir(parents=True)
        gaze = cv2.circle(np.zeros((side, side), np.uint8), (side * (2 + index) // 9, side // 2), side // 6, 255, -1)
        for frame in range(shape.frame_count):
            cv2.imwrite(str(edit.maps / f"{frame:06d}.png"), gaze)
        edits.append(edit)
    rows = [f"{edit.video.name},{edit.prompt},{edit.source},{SOURCE_PROMPT}\n" for edit in edits]
    (root / "prompts.csv").write_text("".join(["video,prompt,source,source_prompt\n", *rows]))
    return edits


def iter_images(path: Path) -> Iterator[torch.Tensor]:
    """Yield the frames of the video `path`, as uint8 (3, height, width)."""
    return iter(torch.from_numpy(read_frames(path)).permute(0, 3, 1, 2))


class BaselineEvaluator:
    """A typical evaluation script: each `score_<metric>` method reads its videos and processes one frame at a time."""

    def __init__(self, edits: list[EditedVideo], side_px: int) -> None:
        self.edits, self.detector_side_px = edits, min(800, 4 * side_px)
        with translate_load_errors("the baseline's models", "the script"):
            self.clip_model = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
            self.tokenizer = open_clip.get_tokenizer("ViT-B-32-quickgelu")
            self.dinov2 = transformers.AutoModel.from_pretrained(DINOV2_ID)
            self.detr = transformers.AutoModelForObjectDetection.from_pretrained(DETR_ID)
            self.detr_processor = transformers.AutoImageProcessor.from_pretrained(DETR_ID)
        # Tensors are resized, as in transformers' processors. Pillow's bicubic filter is slower and rounds differently.
        steps = [v2.Resize((224, 224), v2.InterpolationMode.BICUBIC), v2.ToDtype(torch.float32, scale=True)]
        clip_normalization = v2.Normalize(open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD)
        self.clip_transform = v2.Compose([*steps, clip_normalization])
        self.dinov2_transform = v2.Compose([*steps, v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))])

    def encode_video(self, path: Path) -> np.ndarray:
        batches = (self.clip_transform(image)[None] for image in iter_images(path))
        return np.concatenate([self.clip_model.encode_image(batch) for batch in batches])

    def encode_prompt(self, prompt: str) -> np.ndarray:
        return self.clip_model.encode_text(self.tokenizer([prompt]))[0].numpy()

    def extract_dinov2_features(self, path: Path) -> np.ndarray:
        tokens = [self.dinov2(self.dinov2_transform(image)[None]).pooler_output for image in iter_images(path)]
        return compute_trajectory_features(np.concatenate(tokens))

    def detect_category(self, path: Path, category: str) -> Iterator[Detections]:
        size, id2label = dict.fromkeys(("height", "width"), self.detector_side_px), self.detr.config.id2label
        for image in iter_images(path):
            outputs = self.detr(**self.detr_processor(image, size=size, return_tensors="pt"))
            (result,) = self.detr_processor.post_process_object_detection(outputs, 0.7)
            categories = np.array([get_label_category(id2label[label]) for label in result["labels"].tolist()], str)
            yield merge_riders(
                Detections(result["boxes"].numpy(), result["scores"].numpy(), categories)
            ).select_categories([category])

    def score_fvd(self) -> dict[str, float]:
        groups = [edit.video for edit in self.edits], sorted({edit.source for edit in self.edits})
        features = (np.stack(list(map(self.extract_dinov2_features, paths))) for paths in groups)
        return {"fd_dinov2": compute_frechet_distance(*features)}

    def score_clip(self) -> dict[str, float]:
        scores = [
            compute_clip_score(self.encode_video(edit.video), self.encode_prompt(edit.prompt)) for edit in self.edits
        ]
        return {"clip": np.mean(scores)}

    def score_tempc(self) -> dict[str, float]:
        return {
            "tempc": np.mean([compute_temporal_consistency(self.encode_video(edit.video)) for edit in self.edits]),
            "motion": np.mean([compute_mean_flow(read_frames(edit.video)) for edit in self.edits]),
        }

    def score_afd(self) -> dict[str, float]:
        counts = np.zeros((2, 3))  # for the edits and the sources: hits, strict hits and the total
        for edit in self.edits:
            gaze_regions = [compute_gaze_regions(image[..., 0].copy()) for image in read_frames(edit.maps)]
            for row, path in zip(counts, (edit.video, edit.source), strict=True):
                results = self.detect_category(path, edit.entity)
                row += count_hits(
                    [select_detected_regions(result.boxes, *result[:2]) for result in results], gaze_regions
                )
        percentages = (100 * counts[:, :2] / counts[:, 2:]).ravel()
        return dict(zip(("afd", "afd_strict", "afd_source", "afd_strict_source"), percentages, strict=True))

    def score_background(self) -> dict[str, float]:
        rows = []
        for edit in self.edits:
            video = read_frames(edit.video)
            boxes = np.concatenate([result.boxes for result in self.detect_category(edit.source, "car")])
            region = np.broadcast_to(rasterize_padded_boxes(boxes, video.shape[1:3]), video.shape[:3])
            if len(boxes) and (row := compute_background_metrics(video, read_frames(edit.source), region)):
                rows.append(row)
        return dict(zip(("background_psnr", "background_ssim"), np.mean(rows, axis=0), strict=True)) if rows else {}

    def score_direction(self) -> dict[str, float]:
        margins = []
        for edit in self.edits:
            prompt_embeds = self.encode_prompt(edit.prompt), self.encode_prompt(SOURCE_PROMPT)
            video_embeds = map(self.encode_video, (edit.video, edit.source))
            margins.append([compute_prompt_preference(embeds, *prompt_embeds).mean() for embeds in video_embeds])
        return dict(zip(("direction", "direction_source"), np.mean(margins, axis=0), strict=True))


def measure_case(shape: InputShape, clips: list[Path], root: Path, clock: Callable[[], float]) -> str:
    """Time the baseline and `evaluate` by `clock`, check that their scores agree, and return a Markdown table row."""

    def time_call[T](function: Callable[..., T], *args: object, **kwargs: object) -> tuple[T, float]:
        start_s = clock()
        with contextlib.redirect_stderr(io.StringIO()):
            return function(*args, **kwargs), clock() - start_s

    edits = write_inputs(shape, clips, root)
    inputs = {"real": root / "real", "gaze": root / "gaze", "prompts": root / "prompts.csv"}
    settings = Settings(device="cpu", features="dinov2", detector="detr", cache=root / "cache")
    expected, step_times_s = {}, {}
    baseline, step_times_s["loading"] = time_call(BaselineEvaluator, edits, shape.side_px)
    for metric in ALL_METRICS:
        with torch.inference_mode():
            values, step_times_s[metric] = time_call(getattr(baseline, f"score_{metric}"))
        expected |= values
    del baseline
    scores, cold_s = time_call(evaluate, root / "edits", ALL_METRICS, settings=settings, **inputs)
    cached_scores, warm_s = time_call(evaluate, root / "edits", ALL_METRICS, settings=settings, **inputs)
    _, paper_s = time_call(evaluate, root / "edits", PAPER_METRICS, settings=replace(settings, cache=False), **inputs)
    assert cached_scores == scores, "The cache changed a score."
    for name, value in expected.items():
        # The direction is a small difference of two CLIP scores, so it has their absolute rounding error.
        is_close = np.isclose(scores[name].value, value, rtol=1e-4, atol=1e-4 * name.startswith("direction"))
        assert is_close, f"{name} is {scores[name].value}, but the baseline computes {value}."
    baseline_s, paper_baseline_s = sum(step_times_s.values()), sum(map(step_times_s.get, ("loading", *PAPER_METRICS)))
    steps = ", ".join(f"{name} {time_s:.0f}" for name, time_s in step_times_s.items())
    size = f"{shape.frame_count} frames, {shape.side_px}x{shape.side_px}"
    return (
        f"| {shape.edit_count} edits of {shape.source_count} clips, {size} | {baseline_s:.0f} s ({steps}) "
        f"| {cold_s:.1f} s | {baseline_s / cold_s:.1f}x | {paper_baseline_s / paper_s:.1f}x | {warm_s:.1f} s |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path, help="Take the source videos from this directory.")
    parser.add_argument("--case", choices=CASES, action="append", help="Run only this case. It can be repeated.")
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time, which depends little on other load.")
    arguments = parser.parse_args()
    clips = list(find_clips(arguments.clips).values())
    if len(clips) < 4:
        parser.error(f"{arguments.clips} must contain at least 4 clips, got {len(clips)}.")
    BaselineEvaluator([], 0)  # keeps downloads and lazy imports out of the measurements
    print(f"Threads: {torch.get_num_threads()}\n")
    print(
        "| input | baseline | `all` | speedup | speedup, the paper's metrics | warm cache |\n|---|---|---|---|---|---|"
    )
    for name in arguments.case or CASES:
        with tempfile.TemporaryDirectory() as root:
            clock = time.process_time if arguments.cpu_time else time.perf_counter
            print(measure_case(CASES[name], clips, Path(root), clock), flush=True)


if __name__ == "__main__":
    main()
