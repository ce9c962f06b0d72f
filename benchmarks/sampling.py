"""The `fast` preset compared with the upstream diffusers pipeline at 50 steps, on the same weights, prompts and noise.

    uv run benchmarks/sampling.py RUN [--videos 16] [--prompts FILE] [--set train.precision=bf16]
    uv run benchmarks/sampling.py --random-weights paper --videos 4      # the published size, for a GPU
    uv run benchmarks/sampling.py RUN --editors DATASET [--videos 8]     # each editor's PSNR against the source

A video is timed from its prompt to its uint8 frames, the VAE's decoding included, after one warm-up video. The
upstream pipeline is the run's export, with all its weights in the run's precision. The two methods alternate.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import torch
from diffusers import DiffusionPipeline
from scipy import stats

import drivegaze
import vidsyn
import vidsyn_eval
from drivegaze.dataset.windows import select_window_ending_at
from drivegaze.tables import read_lines
from drivegaze.video import resize_image
from random_models import write_random_models
from vidsyn import checkpoints
from vidsyn.backbones import load_backbone
from vidsyn.rng import PerSampleGenerator
from vidsyn.runs import CheckpointMetadata, Run, RunRecord
from vidsyn.settings import load_preset, parse_assignment
from vidsyn.weights import compute_weights_digest
from vidsyn_eval.models.model_loading import suppress_library_logs

CATEGORIES = ("car", "pedestrian", "truck", "cyclist", "motorbike")
EVENTS = (
    ("crosses the road from the left", "crossing"),
    ("cuts in from the right", "merging"),
    ("drifts over from the opposite lane", "oncoming"),
    ("moves out from the roadside", "emerging"),
)
PROMPTS = [
    f"a {category} {cause}, resulting in that the ego-car hits the {manner} {category}"
    for category, (cause, manner) in islice(zip(cycle(CATEGORIES), cycle(EVENTS)), len(CATEGORIES) * len(EVENTS))
]


def create_random_run(preset: str, overrides: dict, directory: Path) -> Path:
    """Write an untrained run of a UNet preset with random weights. Only the pretrained configurations are read."""
    settings = load_preset(preset).apply_overrides(overrides)
    settings = settings.apply_overrides(write_random_models(settings.model.pretrained, settings.clip.model, directory))
    run, backbone = Run(directory / "run"), load_backbone(settings)
    run.write(RunRecord(settings=settings))
    metadata = CheckpointMetadata(0, 0, compute_weights_digest(backbone.get_frozen_parameters()))
    checkpoints.save(
        run.get_weights_path(0), metadata, checkpoints.add_key_prefix("denoiser", backbone.get_trainable_parameters())
    )
    return run.directory


def load_upstream_generator(run: Path, model: vidsyn.VideoModel, directory: Path) -> Callable[[str, int], np.ndarray]:
    """Export `run`, and return a function that generates a video from a prompt and a seed with diffusers."""
    with suppress_library_logs():
        pipeline = DiffusionPipeline.from_pretrained(
            vidsyn.export(run, directory), dtype=model.dtype, trust_remote_code=True
        )
    pipeline.to(model.device).set_progress_bar_config(disable=True)
    pipeline_arguments = model.backbone.get_pipeline_arguments() | {"num_inference_steps": 50, "output_type": "np"}

    def generate_video(prompt: str, seed: int) -> np.ndarray:
        noise = PerSampleGenerator([seed], torch.device("cpu")).sample_normal(
            model.autoencoder.get_latent_shape(model.settings.video)
        )
        noise = noise.transpose(1, 2) if model.settings.model.backbone == "cogvideox" else noise
        frames = pipeline(prompt, latents=noise.to(model.device, model.dtype), **pipeline_arguments).frames[0]
        return np.rint(255 * frames).astype(np.uint8)

    return generate_video


def compute_psnr(first: np.ndarray, second: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / max(np.mean((np.float32(first) - second) ** 2), 1e-3)))


def format_interval(values: list[float]) -> str:
    half_width = stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return f"{np.mean(values):.1f} ({np.mean(values) - half_width:.1f} to {np.mean(values) + half_width:.1f})"


def compare_speed(generators: dict[str, Callable[[str, int], np.ndarray]], prompts: list[str], directory: Path) -> None:
    """Print the time per video. The generators return host arrays, so no GPU synchronization is needed."""
    seconds, psnr_values = {name: [] for name in generators}, []
    for seed, prompt in enumerate(prompts):
        videos = {}
        for name, generate_video in generators.items():
            start_times = np.array([time.perf_counter(), time.process_time()])
            videos[name] = generate_video(prompt, seed)
            seconds[name].append([time.perf_counter(), time.process_time()] - start_times)
            vidsyn.Result(prompt, videos[name]).save(directory / name / f"{seed}.mp4")
        psnr_values.append(compute_psnr(*videos.values()))
    upstream, fast = (np.mean(durations[1:], axis=0) for durations in seconds.values())
    print("seconds per video upstream    fast   ratio")
    for index, clock in enumerate(("wall time", "CPU time")):
        print(f"  {clock:16}{upstream[index]:8.2f}{fast[index]:8.2f}{upstream[index] / fast[index]:7.2f}x")
    print(f"PSNR of a fast video against the upstream video of the same seed: {format_interval(psnr_values)} dB")


def compare_scores(prompts: list[str], directory: Path, device: str) -> None:
    """Print whether the fast preset's scores are within the confidence intervals of the upstream scores."""
    table = directory / "prompts.csv"
    quoted = (prompt.replace('"', '""') for prompt in prompts)
    table.write_text(
        "video,prompt\n" + "".join(f'{seed}.mp4,"{prompt}"\n' for seed, prompt in enumerate(quoted)), "utf-8"
    )
    options = {"prompts": table, "settings": vidsyn_eval.Settings(device=device, cache=False)}
    upstream, fast = (
        vidsyn_eval.evaluate(directory / name, ["clip", "tempc"], **options) for name in ("upstream", "fast")
    )
    print("score           upstream (95% interval)        fast")
    for name, score in upstream.items():
        verdict = "inside" if score.low <= fast[name].value <= score.high else "OUTSIDE"
        print(
            f"  {name:10}{score.value:9.4f} ({score.low:8.4f} to {score.high:8.4f}){fast[name].value:9.4f}  {verdict}"
        )


def compare_editors(model: vidsyn.VideoModel, dataset: Path, count: int) -> None:
    """Print each editor's PSNR when it regenerates each clip's collision window under the clip's prompt."""
    video, scores = model.settings.video, {}
    for seed, clip in enumerate(drivegaze.open(dataset).select("test")[:count]):
        window = select_window_ending_at(
            clip.collision_frame or clip.num_frames, video.frames, clip.num_frames, clip.fps
        )
        source = np.stack([resize_image(frame, video.size) for frame in clip.frames(window)])
        outputs = {
            editor: model.edit(source, source_prompt=clip.prompt, editor=editor, seed=seed, preset="paper").frames
            for editor in ("noise", "invert")
        }
        outputs["VAE only"] = model.autoencoder.decode(model.autoencoder.compute_moments(source)[:, 0].transpose(0, 1))
        for name, frames in outputs.items():
            scores.setdefault(name, []).append(compute_psnr(source, frames))
    print("PSNR against the source in dB, with its 95% interval")
    for name, values in scores.items():
        print(f"  {name:16}{format_interval(values)}")
    is_higher = np.greater(scores["invert"], scores["noise"])
    print(f"Clips on which invert has the higher PSNR: {is_higher.sum()} of {len(is_higher)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    model_group = parser.add_mutually_exclusive_group(required=True)
    model_group.add_argument("run", nargs="?", type=Path, help="Use this training run.")
    model_group.add_argument(
        "--random-weights", metavar="PRESET", help="Time paper or tune-a-video with random weights."
    )
    parser.add_argument("--videos", type=int, default=16, help="Generate this many videos.")
    parser.add_argument("--prompts", type=Path, help="Read one prompt per line. The default is synthetic prompts.")
    parser.add_argument("--editors", type=Path, metavar="DATASET", help="Compare the editors on this dataset.")
    parser.add_argument("--device", default="auto", help="Run on this device.")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="Override a setting.")
    options = parser.parse_args()
    if options.videos < 2:
        parser.error(f"--videos must be at least 2, got {options.videos}.")
    overrides = dict(map(parse_assignment, options.set))
    lines = [line.strip() for line in read_lines(options.prompts) if line.strip()] if options.prompts else PROMPTS
    prompts = list(islice(cycle(lines), options.videos))
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        run = options.run or create_random_run(options.random_weights, overrides, directory)
        model = vidsyn.load(run, device=options.device, preset="fast", overrides=overrides if options.run else {})
        print(f"{options.videos} videos of {model.settings.video}, {model.dtype} on {model.device}, ", end="")
        print(f"{torch.get_num_threads()} threads", flush=True)
        if options.editors:
            return compare_editors(model, options.editors, options.videos)
        upstream = load_upstream_generator(run, model, directory / "export")
        compare_speed(
            {"upstream": upstream, "fast": lambda text, seed: model.t2v(text, seed=seed).frames}, prompts, directory
        )
        if options.run:
            compare_scores(prompts, directory, options.device)


if __name__ == "__main__":
    main()
