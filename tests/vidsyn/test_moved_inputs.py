"""Resuming generation and training after their inputs have been moved or replaced."""

import json
import os
import shutil

import pytest

import vidsyn
from drivegaze import InputError
from drivegaze.formats.generated_videos import write_real_window
from vidsyn.generation.settings_digest import compute_v1_settings_digest
from vidsyn.runs import Run
from vidsyn.settings import load_preset
from vidsyn_eval.inputs.sources import find_sources
from vidsyn_eval.inputs.videos import find_videos


def convert_to_v1_manifest(directory, run):
    """Rewrite the manifest as release 0.2.0 wrote it."""
    entry = json.loads((directory / "manifest.jsonl").read_text())
    del entry["source_digest"], entry["lora"], entry["sampler"]["negative_prompt"], entry["sampler"]["flow_shift"]
    entry["settings"] = compute_v1_settings_digest(Run(run).read().settings, is_local=False)
    (directory / "manifest.jsonl").write_text(json.dumps(entry) + "\n")


@pytest.mark.parametrize(
    ("name", "is_local", "released_digest"),
    [("small", False, "225324936d3149d9"), ("grounded", True, "8bc120adbf18dca0")],
)
def test_v1_settings_digest_equals_released_digest(name, is_local, released_digest):
    settings = load_preset(name).apply_overrides({"sampling.fast_decoder": is_local})
    assert compute_v1_settings_digest(settings, is_local) == released_digest


@pytest.mark.parametrize("is_v1", [False, True])
@pytest.mark.parametrize("change", ["moved", "replaced"])
def test_moved_source_resumes_and_replaced_source_is_rejected(study, trained, tmp_path, is_v1, change):
    (tmp_path / "old").mkdir()
    source, output_directory = shutil.copy2(study / "clips/car.mp4", tmp_path / "old/a.mp4"), tmp_path / "out"
    vidsyn.edit(trained, source, output_directory, prompt="a crash", steps=1)
    written_ns = (output_directory / "a.mp4").stat().st_mtime_ns
    if is_v1:
        convert_to_v1_manifest(output_directory, trained)
    if change == "moved":
        source = (tmp_path / "old").rename(tmp_path / "new") / "a.mp4"
        (entry,) = vidsyn.edit(trained, source, output_directory, prompt="a crash", steps=1)
        assert entry.source == str(source) and entry.source_digest
    else:
        os.utime(shutil.copy(study / "clips/bus.mp4", source), ns=(written_ns + 10**9,) * 2)
        with pytest.raises(InputError, match=r"a\.mp4 \(its source has changed"):
            vidsyn.edit(trained, source, output_directory, prompt="a crash", steps=1)
    assert (output_directory / "a.mp4").stat().st_mtime_ns == written_ns


def test_run_resumes_after_models_move_and_keeps_relative_paths(study, preset, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    record = json.loads((run / "run.json").read_text())
    shutil.copytree(record["settings"]["model"]["pretrained"], run / "base")
    record["settings"]["model"]["pretrained"] = "./base"
    record["settings"]["clip"]["model"] = f"local-dir:{tmp_path / 'deleted'}"
    (run / "run.json").write_text(json.dumps(record))
    moved_clip = f"local-dir:{shutil.copytree(preset.parent / 'clip', tmp_path / 'clip')}"
    vidsyn.train(study / "dataset", run, stage=2, steps=5, overrides={"clip.model": moved_clip})
    settings = json.loads((run / "run.json").read_text())["settings"]
    assert (settings["model"]["pretrained"], settings["clip"]["model"]) == ("./base", moved_clip)


def test_replaced_source_is_not_scored_or_paired(study, trained, tmp_path, capsys):
    source = shutil.copy(study / "clips/car.mp4", tmp_path / "a.mp4")
    (entry,) = vidsyn.n2a(trained, source, tmp_path / "out", prompt="a crash", steps=1)
    videos = find_videos(tmp_path / "out", None, None, None)
    assert list(find_sources(videos, None)) == ["a"]
    shutil.copy(study / "clips/bus.mp4", source)
    assert not find_sources(videos, None) and "missing or was replaced" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"a\.mp4 has changed"):
        write_real_window(tmp_path / "out", entry, tmp_path / "real.mp4")


def test_v1_directory_rejects_different_source_and_accepts_copy(study, trained, tmp_path):
    for directory, name in (("original", "car"), ("other", "bus")):
        (tmp_path / directory).mkdir()
        shutil.copy2(study / f"clips/{name}.mp4", tmp_path / directory / "a.mp4")
    output_directory, options = tmp_path / "out", {"prompt": "a crash", "steps": 1}
    vidsyn.edit(trained, tmp_path / "original", output_directory, **options)
    convert_to_v1_manifest(output_directory, trained)
    with pytest.raises(InputError, match="its source has changed"):
        vidsyn.edit(trained, tmp_path / "other", output_directory, **options)
    shutil.copytree(tmp_path / "original", tmp_path / "copy", copy_function=shutil.copyfile)
    assert vidsyn.edit(trained, tmp_path / "copy", output_directory, **options)[0].source == str(
        tmp_path / "copy/a.mp4"
    )
