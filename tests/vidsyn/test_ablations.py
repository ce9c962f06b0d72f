"""The ablations of the paper's tables 2 to 5, and runs that share their first stages."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import drivegaze
import vidsyn
from drivegaze import InputError
from drivegaze.importers import import_dataset
from helpers.batches import get_first_batch, prepare_trainer
from vidsyn.backbones import load_backbone
from vidsyn.causal.branch import get_selection_hook_points
from vidsyn.settings import load_preset
from vidsyn.training.data.sampler import create_samplers


def train_branch(study, trained, output_directory, stage, overrides):
    options = {"start_from": trained / f"stage-{stage}.safetensors", "cache": trained / "cache", "overrides": overrides}
    weights = load_file(vidsyn.train(study / "dataset", output_directory, **options))
    return weights, pd.read_json(output_directory / "log.jsonl", lines=True).dropna(axis=1, how="all")


def test_unchanged_branch_equals_its_source_run(study, trained, tmp_path):
    expected = load_file(trained / "stage-2.safetensors")
    for _ in range(2):
        weights, log = train_branch(study, trained, tmp_path / "run", 1, {})
        assert all(torch.equal(tensor, expected[name]) for name, tensor in weights.items()) and set(log.stage) == {2}
    assert len(json.loads((tmp_path / "run/run.json").read_text())["clips"]) == 5
    for output_directory, stage, overrides, message in [
        ("run", 0, {}, "did not begin from"),
        ("run", 1, {"causal.gaze": "none"}, r"causal\.gaze was 'recorded'"),
        ("new", 1, {"train.rpfd": False}, r"train\.rpfd was True"),
        ("new", 1, {"train.stages": [0, 1]}, "only the stages after"),
    ]:
        with pytest.raises(InputError, match=message):
            train_branch(study, trained, tmp_path / output_directory, stage, overrides)
    for path in (tmp_path / "run").glob("*.safetensors"):  # as if killed while copying
        path.unlink()
    with pytest.raises(InputError, match="--from again"):
        vidsyn.train(study / "dataset", tmp_path / "run")


def test_all_stages_are_plain_diffusion_without_rpfd_cts_and_ctg(study, trained, tmp_path):
    weights, log = train_branch(study, trained, tmp_path, 0, {"train.rpfd": False, "causal.enabled": False})
    assert log.groupby("stage").size().to_dict() == {1: 4, 2: 4}
    assert list(log) == ["stage", "step", "loss", "mse", "gradient_norm"] and log.loss.equals(log.mse)
    assert all(name.startswith("denoiser.") for name in weights)


def test_stage_can_be_skipped_and_cts_limited_to_last_layer(study, trained, tmp_path):
    weights, log = train_branch(study, trained, tmp_path, 0, {"train.stages": [0, 2], "causal.cts": "last"})
    assert set(log.stage) == {2} and "xe_causal" in log
    assert {name.split(".")[2] for name in weights if name.startswith("causal.blocks.")} == {"0"}


@pytest.mark.parametrize(
    ("cts", "expected"),
    [
        ("all", "transformer_in down_blocks mid_block up_blocks up_blocks"),
        ("no-down", "mid_block up_blocks up_blocks"),
        ("no-up", "transformer_in down_blocks mid_block up_blocks"),
        ("last", "up_blocks"),
    ],
)
def test_cts_setting_selects_layers_and_always_includes_last_layer(preset, cts, expected):
    backbone = load_backbone(load_preset(preset).apply_overrides({"causal.cts": cts}))
    names, hook_points = (
        {module: name for name, module in backbone.denoiser.named_modules()},
        get_selection_hook_points(backbone),
    )
    assert [names[point.module].split(".")[0] for point in hook_points] == expected.split() and hook_points[
        -1
    ] == backbone.get_hook_points()[-1]


def test_gaze_ablations_change_only_the_gaze_input(study, preset, trained, tmp_path):
    batches = {}
    for gaze in ("recorded", "none", "shuffled"):
        settings = load_preset(preset).apply_overrides({"causal.gaze": gaze})
        trainer, (sampler,) = prepare_trainer(study / "dataset", settings, tmp_path, [2], trained / "cache")
        batches[gaze] = get_first_batch(trainer, sampler)
    assert all(spec.gaze.example is not spec.window.example for spec in sampler)
    assert np.array_equal(
        batches["shuffled"]["gaze"][0], sampler[0].gaze.example.clip.maps(sampler[0].gaze.frames, (32, 32))
    )
    assert batches["recorded"]["gaze"].any() and not batches["none"]["gaze"].any()
    for name in ("seed", "moments", "frame_tokens", "answer"):
        assert all(torch.equal(batch[name], batches["recorded"][name]) for batch in batches.values())


def test_ablations_require_only_the_data_they_use(study, preset, tmp_path):
    shutil.copytree(study / "clips", tmp_path / "clips")
    (tmp_path / "clips/captions.csv").write_text("video,cause\ncar,ice\nbus,fog\n")
    import_dataset("videos", tmp_path / "clips", tmp_path / "dataset", workers=1)
    dataset, settings = drivegaze.open(tmp_path / "dataset"), load_preset(preset)
    for stage, missing_data in ((1, "prevention"), (2, "gaze")):
        with pytest.raises(InputError, match=f"for having no {missing_data}"):
            create_samplers(dataset, settings, [stage])
    samplers = create_samplers(dataset, settings.apply_overrides({"train.rpfd": False, "causal.gaze": "none"}), [1, 2])
    assert [len(sampler.examples) for sampler in samplers] == [2, 2]
