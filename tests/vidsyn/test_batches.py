"""Generated output does not depend on sharding, batching or interruptions."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import vidsyn
from drivegaze import InputError
from drivegaze.formats.manifest import read_manifest
from drivegaze.video import read_frames
from helpers.studies import read_file_contents
from vidsyn.generation.outputs import OutputWriter

OPTIONS = {"prompt": "a crash", "split": "all", "box": "0.2,0.2,0.8,0.8", "lossless": True, "device": "cpu"}


@pytest.fixture(scope="module")
def reference_output(study, trained, tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    vidsyn.edit(trained, study / "dataset", output_directory := tmp_path_factory.mktemp("alone"), **OPTIONS)
    yield output_directory
    torch.set_num_threads(threads)


def test_two_processes_resume_interrupted_output_with_identical_bytes(
    study, trained, reference_output, tmp_path, monkeypatch
):
    def interrupt_second_write(writer, entry, size, close_files=OutputWriter.close_files):
        if entry.seed:
            raise KeyboardInterrupt
        close_files(writer, entry, size)

    monkeypatch.setattr(OutputWriter, "close_files", interrupt_second_write)
    with pytest.raises(KeyboardInterrupt):
        vidsyn.edit(trained, study / "dataset", tmp_path, **OPTIONS)
    assert [entry.video for entry in read_manifest(tmp_path)] == ["bus.mp4"]
    # Simulate a killed second process: a finished video, a partial entry, a partial file, and an unlisted video.
    last_entry = read_manifest(reference_output)[-1]
    for name in (last_entry.lossless, last_entry.region.masks):
        shutil.copytree(reference_output / name, tmp_path / name)
    shutil.copy(reference_output / last_entry.video, tmp_path)
    (tmp_path / ".vidsyn-generate/1").mkdir()
    (tmp_path / ".vidsyn-generate/1/manifest.jsonl").write_text(last_entry.model_dump_json() + '\n{"video": "c')
    (tmp_path / "masks/.partial-0123456789ab.png").touch()
    (tmp_path / "car.mp4").touch()
    modification_times = {name: (tmp_path / name).stat().st_mtime_ns for name in ("bus.mp4", last_entry.video)}

    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "--no-python", sys.executable, "-c"]
    script = f"""if True:
        import sys, torch, vidsyn.cli, vidsyn.generation.manifest_writer as writer
        add = writer.ManifestWriter.append_entry
        writer.ManifestWriter.append_entry = lambda self, entry: (sys.stdout.write(entry.video + " "), add(self, entry))
        assert len(vidsyn.edit(*sys.argv[1:], **{OPTIONS})) == 6 and torch.distributed.is_initialized()
        # The command finds the output complete, and destroys the process group.
        flags = [f"--{{name}}" + ("" if value is True else f"={{value}}") for name, value in {OPTIONS}.items()]
        sys.stdout.flush()
        sys.stdout = sys.stderr
        vidsyn.cli.app(["edit", *sys.argv[1:3], "--out", sys.argv[3], *flags], standalone_mode=False)
        assert not torch.distributed.is_initialized()"""
    command, environment = (
        [*launch, script, trained, study / "dataset", tmp_path],
        os.environ | {"OMP_NUM_THREADS": "1"},
    )
    stdout = subprocess.run(command, env=environment, check=True, timeout=600, stdout=subprocess.PIPE, text=True).stdout
    assert sorted(stdout.split()) == ["car.mp4", "cyclist.mp4", "motorbike.mp4", "pedestrian.mp4"]
    assert read_file_contents(tmp_path) == read_file_contents(reference_output)
    assert modification_times == {name: (tmp_path / name).stat().st_mtime_ns for name in modification_times}


def test_batch_size_changes_only_rounding(study, trained, reference_output, tmp_path):
    entries = vidsyn.edit(trained, study / "dataset", tmp_path, batch_size=4, **OPTIONS)
    assert entries == read_manifest(reference_output)
    for entry in entries:
        assert (
            np.abs(
                np.int16(read_frames(tmp_path / entry.lossless)) - read_frames(reference_output / entry.lossless)
            ).max()
            <= 1
        )


def test_output_without_editor_fields_resumes(study, trained, tmp_path):
    arguments, options = (trained, study / "dataset", tmp_path), {"swap": ["car:truck", "bus:car"], "split": "all"}
    (first,) = vidsyn.edit(*arguments, limit=1, **options)
    legacy_entry = first.model_dump(exclude={"editor", "region", "group", "protocol", "lossless"})
    del legacy_entry["sampler"]["guided_share"]
    (tmp_path / "manifest.jsonl").write_text(
        json.dumps(legacy_entry | {"prompt": "the swap prompt of release 0.1.0"}) + "\n"
    )
    entries = vidsyn.edit(*arguments, **options)
    assert [(entry.editor, entry.group) for entry in entries] == [(None, None), ("noise", "V2T")]
    for change in ({"editor": "invert"}, {"preset": "fast"}, {"start_frame": 0}, {"seed": 1}):
        with pytest.raises(InputError, match=r"another prompt, model or setting: bus\.mp4"):
            vidsyn.edit(*arguments, **options, **change)
