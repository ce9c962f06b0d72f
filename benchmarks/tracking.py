"""Accuracy and speed of `vidsyn track` from one point, on JAAD's labeled pedestrians.

    python benchmarks/tracking.py DIRECTORY [--every N] [--previews DIRECTORY]

DIRECTORY holds `jaad_*.mp4` with JAAD's annotations as `jaad_*.xml`. The cases follow a fixed rule:

- Every labeled individual is a candidate; groups (`people`) are not.
- Its window is its first 30 consecutive labeled frames that start with it unoccluded and at least 50 pixels tall (the
  Caltech benchmark's "reasonable" height), and in which it is never labeled as fully occluded.
- The point is the center of its labeled box in the first frame, whether or not that pixel is on the person.

A case's score is its mean IoU over all 30 frames. A frame without a box scores 0, as does every frame of a case that
raises `TrackingError`. Times include decoding and locating the target, but not loading SAM 2 and the detector.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import torch
from torchvision.ops import box_iou

from drivegaze.video import read_frames, read_video_info
from vidsyn.tracking import TargetTracker, TrackingError, parse_target
from vidsyn.tracking.preview import write_preview

WINDOW_LENGTH = 30
MIN_HEIGHT_PX = 50


class TrackingCase(NamedTuple):
    video: Path
    pedestrian_id: str
    frames: range
    boxes: np.ndarray
    """The labeled boxes (frames, 4), as fractions of the frame."""


class CaseResult(NamedTuple):
    iou: float
    error: str | None
    wall_s: float
    cpu_s: float


def iter_cases(directory: Path) -> Iterator[TrackingCase]:
    """Yield the cases of the rule above, in the order of the annotation files."""
    for annotation_path in sorted(directory.glob("jaad_*.xml")):
        video = annotation_path.with_suffix(".mp4")
        info = read_video_info(video)
        for element in ElementTree.parse(annotation_path).iter("track"):
            if element.get("label") == "people":
                continue
            boxes = {
                int(box.attrib["frame"]): box
                for box in element.iter("box")
                if box.get("outside") == "0" and get_attribute(box, "occlusion") != "full"
            }
            for start_frame, box in sorted(boxes.items()):
                frames = range(start_frame, start_frame + WINDOW_LENGTH)
                _, top, _, bottom = get_corners(box)
                is_clear = get_attribute(box, "occlusion") == "none" and bottom - top >= MIN_HEIGHT_PX
                if is_clear and all(index in boxes for index in frames):
                    corners = np.array([get_corners(boxes[index]) for index in frames])
                    yield TrackingCase(
                        video, get_attribute(box, "id"), frames, corners / ([info.width, info.height] * 2)
                    )
                    break


def get_attribute(box: ElementTree.Element, name: str) -> str:
    return box.findtext(f"attribute[@name='{name}']", "")


def get_corners(box: ElementTree.Element) -> list[float]:
    return [float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr")]


def run_case(tracker: TargetTracker, case: TrackingCase, preview_directory: Path | None = None) -> CaseResult:
    """Track one case from its point, and score it."""
    target = parse_target(case.boxes[0].reshape(2, 2).mean(axis=0))
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    frames = dict(zip(case.frames, read_frames(case.video, case.frames), strict=True))
    try:
        track = tracker.track_window(frames.__getitem__, case.frames, target)
    except TrackingError as error:
        return CaseResult(0.0, str(error), time.perf_counter() - wall_start, time.process_time() - cpu_start)
    wall_s, cpu_s = time.perf_counter() - wall_start, time.process_time() - cpu_start
    if preview_directory:
        write_preview(preview_directory / f"{case.pedestrian_id}.mp4", case.video, 30, track)
    ious = box_iou(torch.tensor(track.boxes), torch.tensor(case.boxes)).diagonal().nan_to_num()
    return CaseResult(float(ious.mean()), None, wall_s, cpu_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="Read the JAAD clips and annotations from this directory.")
    parser.add_argument("--every", type=int, default=1, help="Run only every Nth case.")
    parser.add_argument("--previews", type=Path, help="Write a preview video of each track to this directory.")
    parser.add_argument("--device", default="cpu", help="Run the models on this device.")
    arguments = parser.parse_args()
    cases = list(iter_cases(arguments.directory))[:: arguments.every]
    tracker = TargetTracker(device=arguments.device)
    run_case(tracker, cases[0]._replace(frames=cases[0].frames[:1], boxes=cases[0].boxes[:1]))  # loads the models
    results = []
    for case in cases:
        results.append(result := run_case(tracker, case, arguments.previews))
        print(
            f"{case.pedestrian_id:<10} from frame {case.frames[0]:>3}  IoU {result.iou:.2f}  {result.cpu_s:5.1f} CPU s",
            result.error or "",
            flush=True,
        )
    ious, errors, wall_times, cpu_times = zip(*results, strict=True)
    frame_count = WINDOW_LENGTH * len(cases)
    print(f"{len(cases)} pedestrians, {sum(map(bool, errors))} errors, {torch.get_num_threads()} threads")
    print(f"all cases, an error scoring 0: mean IoU {np.mean(ious):.3f}, median {np.median(ious):.3f}")
    print(f"cases without an error: mean IoU {np.mean([result.iou for result in results if not result.error]):.3f}")
    print(f"per frame: {sum(wall_times) / frame_count:.2f} s, {sum(cpu_times) / frame_count:.2f} CPU s")
    print(f"slowest case: {max(wall_times) / WINDOW_LENGTH:.2f} s per frame")


if __name__ == "__main__":
    main()
