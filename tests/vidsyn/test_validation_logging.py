"""Validation results and losses, read back with TensorBoard's event reader."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import drivegaze
import vidsyn
from vidsyn.causal.branch import AnswerLogits
from vidsyn.encoders.autoencoders import FrameAutoencoder
from vidsyn.settings import load_preset
from vidsyn.training.data.sampler import SampleSpec, create_samplers
from vidsyn.training.objectives import Objective
from vidsyn.training.visualization import render_token_selection


def read_events(run, stage):
    return EventAccumulator(str(run / f"tensorboard/stage-{stage}")).Reload()


def copy_with_annotations(study, directory, table):
    shutil.copytree(study, directory / "study")
    (directory / "new.csv").write_text(table)
    drivegaze.build_maps([], directory / "study/dataset", annotations=directory / "new.csv", maps=False)
    return directory / "study/dataset"


def test_tensorboard_has_losses_sample_clips_and_token_images(tiny_backbone):
    run = tiny_backbone.run()
    for stage, log in pd.read_json(run / "log.jsonl", lines=True).groupby("stage"):
        events = read_events(run, stage)
        for name, values in log.set_index(["stage", "step"]).dropna(axis=1).items():
            assert [event.value for event in events.Scalars(f"losses/{name}")] == pytest.approx(values.tolist())
        images = {
            tag: Image.open(io.BytesIO(events.Images(tag)[0].encoded_image_string)) for tag in events.Tags()["images"]
        }
        clips = [(image.n_frames, image.size) for tag, image in images.items() if tag.startswith("synthetic samples/")]
        assert clips == [(tiny_backbone.settings.video.frames, (48, 32))] * 2
        assert sum(tag.startswith("causal tokens/") for tag in images) == (2 if stage == 2 else 0)


def test_validation_preserves_weights_and_survives_failed_sample(study, trained, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(FrameAutoencoder, "_decode", lambda _, latents: latents * float("nan"))
    options = {"start_from": trained / "stage-1.safetensors", "overrides": {"train.watch_every": 3}}
    actual = load_file(vidsyn.train(study / "dataset", tmp_path, cache=trained / "cache", **options))
    assert all(torch.equal(tensor, actual[name]) for name, tensor in load_file(trained / "stage-2.safetensors").items())
    assert [event.step for event in read_events(tmp_path, 2).Scalars("answer accuracy, training clips/blind")] == [3, 4]
    assert "Skipped a sample clip at step 3: The model produced non-finite pixels" in capsys.readouterr().err


def test_accuracy_uses_validation_clips_without_prompt(study, preset, tmp_path, monkeypatch):
    rows = ["clip_id,split,options,answer", "bus,val,ice|a car turns|fog,0", "truck,val,a car turns|rain,0"]
    dataset, grounded, prompt_lengths = (
        copy_with_annotations(study, tmp_path, "\n".join(rows)),
        Objective.compute_grounded_losses,
        {},
    )

    def compute_with_fixed_logits(objective, batch, **options):
        losses, selection, answers = grounded(objective, batch, **options)
        if torch.is_grad_enabled():
            return losses, selection, answers
        prompt_lengths[batch["clip_id"][0]] = batch["prompt"].mask.sum().item()
        one_hot = torch.nn.functional.one_hot(batch["answer"], answers.causal.shape[1])
        return losses, selection, AnswerLogits(one_hot, -one_hot, -one_hot)

    monkeypatch.setattr(Objective, "compute_grounded_losses", compute_with_fixed_logits)
    vidsyn.train(dataset, tmp_path / "run", preset=preset, stage=2, steps=1)
    assert prompt_lengths == {"bus": 2, "truck": 2}  # only the start and end tokens
    events, names = read_events(tmp_path / "run", 2), ("causal tokens", "background tokens", "blind")
    # For the blind baseline, the bus's answer ranks below a training answer, and the truck's ties with two of them.
    assert [events.Scalars(f"answer accuracy, held-out clips/{name}")[0].value for name in names] == pytest.approx(
        [1, 0, 1 / 6]
    )


def test_blind_baseline_chooses_most_frequent_correct_answer(study, preset, tmp_path):
    dataset = copy_with_annotations(study, tmp_path, "clip_id,cause\ncar,Ice.\ntruck,ice\ncyclist,fog\n")
    (sampler,) = create_samplers(drivegaze.open(dataset), load_preset(preset), [2])
    cases = [(["fog", "ice"], 1), (["fog", "ice"], 0), (["fog", "a motorbike turns", "sun"], 0), (["sun", "dew"], 1)]
    specs = [SampleSpec(None, "", True, 0, options=options, answer=answer) for options, answer in cases]
    assert list(map(sampler.compute_blind_accuracy, specs)) == [1, 0, 0.5, 0.5]


def test_token_image_highlights_selected_tokens(study, preset):
    spec = create_samplers(drivegaze.open(study / "dataset"), load_preset(preset), [2])[0][0]
    selected = np.zeros((4, 4, 4), bool)
    selected[[0, 1, 2, 3], 1, [0, 1, 2, 3]] = True
    image, clip = render_token_selection(spec, selected), spec.window.example.clip
    frames, maps = clip.frames(spec.window.frames, (192, 256)), clip.maps(spec.window.frames, (192, 256))
    for index, column in enumerate(np.split(image, 4, axis=1)):
        top_row, bottom_row = (row[1:-1, 1:-1] for row in np.split(column, 2))
        is_highlighted = (top_row == frames[index]).all(axis=2)[24::48, 32::64]
        assert np.array_equal(is_highlighted, selected[index])
        tinted = (bottom_row != frames[index]).any(axis=2)
        assert tinted[maps[index] > 128].all() and tinted[maps[index] == 0].mean() < 0.01
