"""Time of the seven saliency metrics compared with pysaliency, on 1280x720 frames of a synthetic study of ten subjects.

    uv run --with pysaliency==0.2.22 benchmarks/saliency.py [--frames 40] [--seed 1] [--work DIRECTORY]

Both implementations run on one thread with their maps in memory, and are measured in CPU time. Both receive a
precomputed center bias and negatives. pysaliency is called through its low-level functions and without jitter, which
is its fastest mode. The scores are compared before a time is reported.
"""

import argparse
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import zoom
from threadpoolctl import threadpool_limits

import drivegaze
from drivegaze.synthetic import write_study
from vidsyn_eval.metrics.interpolation import resize_bilinear
from vidsyn_eval.metrics.saliency import EPSILON, METRICS, FrameGaze, PredictedMap, is_finite
from vidsyn_eval.saliency.baselines import build_baselines, compute_flat_indices, read_fixation_samples

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.reference_saliency import PYSALIENCY_MISSING_MESSAGE, import_pysaliency

FRAME_SIZE, SUBJECT_COUNT, CLIP_COUNT, REPEATS, TOLERANCE = (720, 1280), 10, 6, 3, 1e-6
pysaliency = import_pysaliency() or sys.exit(PYSALIENCY_MISSING_MESSAGE)

PREDICTION_FORMATS = {
    "8-bit": lambda image: np.rint(image * 255).astype(np.uint8),
    "16-bit": lambda image: np.rint(image * 65535).astype(np.uint16),
    "float32": lambda image: image.astype(np.float32),
    "float64": lambda image: image,
    "float64 softmax": lambda image: np.exp(20 * image) / np.exp(20 * image).sum(),
    "float64 noise": lambda image: np.random.default_rng(0).random(image.shape),
    "8-bit, from 224x224": lambda image: np.rint(cv2.resize(image, (224, 224)) * 255).astype(np.uint8),
    "float32, from 224x224": lambda image: cv2.resize(image, (224, 224)).astype(np.float32),
}


class FrameTarget(NamedTuple):
    """What one frame's prediction is scored against. Fixations and negatives are indices into the flattened map."""

    gaze_map: np.ndarray
    fixation_indices: np.ndarray
    negative_indices: np.ndarray
    center_bias: PredictedMap
    log_center_bias: np.ndarray
    """The same center bias as a log density, which is the form that pysaliency needs."""


def prepare_center_bias(image: np.ndarray) -> tuple[PredictedMap, np.ndarray]:
    """Return the last two fields of a `FrameTarget` for the center bias `image`."""
    return PredictedMap(image), np.log(image / image.sum())


def score_with_vidsyn_eval(image: np.ndarray, target: FrameTarget) -> list[float]:
    """Return the metrics of the predicted `image`, in the order of `METRICS`."""
    assert is_finite(image)
    prediction = PredictedMap(resize_bilinear(image, target.gaze_map.shape), target.negative_indices)
    scores = prediction.compute_metrics(FrameGaze(target.gaze_map, target.fixation_indices), target.center_bias)
    return [scores[metric] for metric in METRICS]


def score_with_pysaliency(image: np.ndarray, target: FrameTarget) -> list[float]:
    """Return the same metrics as `score_with_vidsyn_eval`."""
    metrics, models = pysaliency.metrics, pysaliency.saliency_map_models
    image, gaze_map = image.astype(float), target.gaze_map.astype(float)
    y, x = np.divmod(target.fixation_indices, gaze_map.shape[1])
    if image.shape != gaze_map.shape:
        image = zoom(image, np.divide(gaze_map.shape, image.shape), order=1, mode="nearest")
    density = metrics.convert_saliency_map_to_density(image)[y, x]
    return [
        metrics.MIT_KLDiv(image, gaze_map),
        metrics.CC(image, gaze_map),
        metrics.SIM(image, gaze_map),
        metrics.NSS(image, x, y).mean(),
        models.general_roc(image[y, x], models._get_unfixated_values(image, y, x), judd=1)[0],
        models.general_rocs_per_positive(image[y, x], image.take(target.negative_indices)).mean(),
        (np.log(np.where(density > 0, density, EPSILON)) - target.log_center_bias[y, x]).mean() / np.log(2),
    ]


def simulate_prediction(clip: drivegaze.Clip, frame: int, center_bias: np.ndarray) -> np.ndarray:
    """Imitate a model's prediction: the gaze of eight frames earlier, strongly blurred, plus the center bias."""
    blurred = cv2.GaussianBlur(clip.maps([max(frame - 8, 0)], (90, 160))[0] / 255, (0, 0), 4)
    image = cv2.resize(blurred, FRAME_SIZE[::-1]) + 0.2 * center_bias / center_bias.max()
    return image / image.max()


def measure_metrics(dataset: drivegaze.Dataset, frame_count: int) -> None:
    """Print the time per frame of both implementations, for each of `PREDICTION_FORMATS`."""
    references, images, targets = build_baselines(dataset.handle, "all", 1), [], []
    for clip in dataset:
        fixation_frames, positions, _ = read_fixation_samples(clip)
        center_bias = cv2.resize(references.get_center_bias(clip.clip_id), FRAME_SIZE[::-1])
        clip_fields = references.get_negatives(clip.clip_id, FRAME_SIZE), *prepare_center_bias(center_bias)
        rng, count = np.random.default_rng(0), math.ceil(frame_count / CLIP_COUNT)
        for frame in rng.choice(np.unique(fixation_frames), count, replace=False):
            fixation_indices = compute_flat_indices(positions[fixation_frames == frame], FRAME_SIZE)
            targets.append(FrameTarget(clip.maps([frame])[0], fixation_indices, *clip_fields))
            images.append(simulate_prediction(clip, frame, center_bias))
    statistics = [((gaze > 0).mean(), len(fixations), len(negatives)) for gaze, fixations, negatives, *_ in targets]
    template = "{} frames: gaze on {:.0%} of pixels, {:.0f} fixations, {:,.0f} negatives"
    print(template.format(len(targets), *np.mean(statistics, axis=0)))
    print(
        "\n| prediction | vidsyn-eval, per frame | pysaliency | speedup | largest difference |\n|---|---|---|---|---|"
    )
    for name, convert in PREDICTION_FORMATS.items():
        predictions, times_ms, scores = list(map(convert, images)), np.zeros((REPEATS, 2)), [[], []]
        for repeat, index in np.ndindex(times_ms.shape):
            score, start_s = (score_with_vidsyn_eval, score_with_pysaliency)[index], time.process_time()
            scores[index] = list(map(score, predictions, targets, strict=True))
            times_ms[repeat, index] = (time.process_time() - start_s) * 1000 / len(targets)
        if not (difference := np.abs(np.subtract(*scores)).max()) <= TOLERANCE:
            sys.exit(f"{name}: the scores differ from pysaliency's by {difference}, more than {TOLERANCE}.")
        time_ms, baseline_ms = np.median(times_ms, axis=0)
        cells = f"{time_ms:.1f} ms | {baseline_ms:.0f} ms | {baseline_ms / time_ms:.1f}x | {difference:.0e}"
        print(f"| {name} | {cells} |", flush=True)


def measure_command(dataset: drivegaze.Dataset, directory: Path) -> None:
    """Time `vidsyn-eval saliency` on 8-bit PNG files, including startup, reading, map rendering and the baselines."""
    for clip in dataset:
        (directory / clip.clip_id).mkdir(parents=True, exist_ok=True)
        for frame in range(clip.num_frames):
            image = PREDICTION_FORMATS["8-bit"](simulate_prediction(clip, frame, np.ones(FRAME_SIZE)))
            cv2.imwrite(str(directory / clip.clip_id / f"{frame:06d}.png"), image)
    frame_count, executable = sum(clip.num_frames for clip in dataset), Path(sys.executable).with_name("vidsyn-eval")
    command = [executable, "saliency", directory, "--gaze", dataset.path, "--split=all"]
    print(f"\n| the command, on {frame_count} frames | elapsed | CPU time per frame |\n|---|---|---|")
    for held_out in (0, 1, SUBJECT_COUNT):
        start_s, start_cpu_s = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([*command, f"--held-out={held_out}"], check=True, capture_output=True)
        cpu_ms = (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start_cpu_s) * 1000
        print(f"| `--held-out {held_out}` | {time.perf_counter() - start_s:.1f} s | {cpu_ms / frame_count:.0f} ms |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frames", type=int, default=40, help="Score about this many frames (default: 40).")
    parser.add_argument("--seed", type=int, default=1, help="Generate the study with this seed (default: 1).")
    parser.add_argument("--work", type=Path, help="Keep the study in this directory, and reuse it in later runs.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        study = Path(arguments.work or temporary_directory, f"study-{arguments.seed}")
        if not (study / "dataset").exists():
            write_study(study, clips=CLIP_COUNT, subjects=SUBJECT_COUNT, seed=arguments.seed, size=FRAME_SIZE)
            tables = {name: study / f"{name}.csv" for name in ("playlists", "annotations")}
            drivegaze.build_maps(study / "logs", study / "dataset", clips=study / "clips", maps=False, **tables)
        dataset = drivegaze.open(study / "dataset")
        cv2.setNumThreads(1)
        with threadpool_limits(1), np.errstate(divide="ignore"):
            measure_metrics(dataset, arguments.frames)
        measure_command(dataset, Path(temporary_directory, "predictions"))


if __name__ == "__main__":
    main()
