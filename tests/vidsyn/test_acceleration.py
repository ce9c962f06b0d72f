"""What makes the training step capturable and the layers fast, as far as a CPU can check it."""

import copy
import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

import vidsyn
from drivegaze import InputError
from helpers.batches import perturb_parameters, prepare_trainer
from helpers.tiny_models import BACKBONES, MASKED_BACKBONES
from vidsyn import cuda_graphs
from vidsyn.backbones import load_backbone
from vidsyn.diffusion.guidance import ConditionedDenoiser
from vidsyn.encoders.text import TextEmbeddings
from vidsyn.layers import optimize_layers
from vidsyn.training.objectives import Objective
from vidsyn.training.step import TrainStep

UNCAPTURABLE_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "lift_fresh", "rand", "randn"}
"""These read a value on the host, create a tensor from host data, or advance a generator that a graph does not own."""


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.add(function.overloadpacket.__name__)
        return function(*args, **kwargs or {})


def create_step(tiny_backbone, study, run_directory, stage, overrides=()):
    """Return the step, its objective, and a function from a sample index to a batch."""
    settings = tiny_backbone.settings.apply_overrides(dict(overrides))
    trainer, samplers = prepare_trainer(
        study / "dataset", settings, run_directory, cache_directory=tiny_backbone.run() / "cache"
    )
    objective = Objective(stage, perturb_parameters(trainer.backbone), trainer.clip, trainer.text_hidden_size)
    step = TrainStep(objective, trainer.accelerator, torch.float32, trainer.clip, trainer.autoencoder)
    return step, objective, lambda index: default_collate([trainer.features.load_sample(samplers[stage][index])])


@pytest.mark.parametrize(("name", "stage"), [("unet3d", 0), ("unet3d", 1), ("unet3d", 2), ("wan-vace", 2)])
def test_update_reads_only_fixed_tensors_and_never_synchronizes(tiny, study, tmp_path, name, stage):
    step, objective, load_batch = create_step(tiny(name), study, tmp_path, stage, {"train.accumulation": 2})
    step([load_batch(0), load_batch(1)], "step 1")
    batches = [step.move_to_device(load_batch(index)) for index in (2, 3)]
    expected_loss = np.mean([objective(batch)["loss"].item() for batch in batches])
    addresses = [batch["moments"].data_ptr() for batch, _ in step._inputs]
    step._load_inputs(batches)
    with OperatorRecorder() as recorder:
        _, means = step.update()
    assert "_fused_adam_" in recorder.names
    assert not recorder.names & UNCAPTURABLE_OPERATORS
    assert addresses == [batch["moments"].data_ptr() for batch, _ in step._inputs]
    assert means[0].item() == pytest.approx(expected_loss, rel=1e-5)  # the buffers hold the new batches and noise


def test_non_finite_loss_leaves_weights_unchanged(tiny, study, tmp_path):
    step, objective, load_batch = create_step(tiny("unet3d"), study, tmp_path, 0)
    expected_weights, batch = copy.deepcopy(objective.state_dict()), load_batch(0)
    batch["moments"].fill_(torch.nan)
    with pytest.raises(InputError, match="loss is not finite"):
        step([batch], "step 1")
    torch.testing.assert_close(objective.state_dict(), expected_weights, rtol=0, atol=0)


def test_failed_capture_falls_back_to_eager_calls_with_one_warning(monkeypatch, capsys):
    def fail_capture(*args, **kwargs):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs, "use_capture_stream", nullcontext)
    monkeypatch.setattr(cuda_graphs, "_get_capture_stream", lambda device: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", object)
    monkeypatch.setattr(torch.cuda, "graph", fail_capture)
    function = cuda_graphs.GraphedFunction(iter(range(9)).__next__, torch.device("cuda"), True, warmup_count=2)
    assert [function() for _ in range(5)] == [0, 1, 2, 3, 4]
    assert capsys.readouterr().err.count("capture failed") == 1


def create_inputs(backbone):
    """Return latents, timesteps, text embeddings and the control input for a batch of two."""
    rng, autoencoder, encoder = (
        torch.Generator().manual_seed(0),
        backbone.load_autoencoder(),
        backbone.load_text_encoder(),
    )
    latents = torch.randn(2, *autoencoder.get_latent_shape(backbone.settings.video), generator=rng)
    tokens = torch.randn(2, encoder.length, encoder.hidden_size, generator=rng)
    condition = backbone.build_unconstrained_condition(autoencoder, 2)
    text = TextEmbeddings(tokens, torch.ones(tokens.shape[:2], dtype=torch.bool))
    return latents, torch.tensor([500, 500]), text, condition and condition.control


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("name", ["unet3d", "tune-a-video"])
def test_optimized_layers_give_upstream_outputs_and_gradients(tiny, name, fuse):
    upstream = perturb_parameters(load_backbone(tiny(name).settings)).requires_grad_(True)
    optimized, inputs = copy.deepcopy(upstream), create_inputs(upstream)
    optimize_layers(optimized, fuse)
    assert not {torch.nn.GroupNorm, torch.nn.LayerNorm} & set(map(type, optimized.modules()))
    assert optimized.state_dict().keys() == upstream.state_dict().keys()
    with torch.compiler.set_stance("force_eager"):
        outputs = [backbone.predict(*inputs) for backbone in (optimized, upstream)]
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-4)
    gradients = [
        torch.cat(
            [
                gradient.flatten()
                for gradient in torch.autograd.grad(
                    output.square().sum(), list(backbone.parameters()), materialize_grads=True
                )
            ]
        )
        for output, backbone in zip(outputs, (optimized, upstream), strict=True)
    ]
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[1].norm()


@pytest.mark.parametrize("name", BACKBONES | MASKED_BACKBONES)
@torch.no_grad()
def test_denoiser_runs_in_bfloat16_without_autocast(tiny, name):
    backbone = load_backbone(tiny(name).settings, with_lora=False)
    latents, timesteps, text, control = create_inputs(backbone)
    expected = backbone.predict(latents, timesteps, text, control)
    backbone.cast_for_inference(torch.bfloat16)
    prediction = ConditionedDenoiser(backbone, text, control)(latents, timesteps[0])
    assert 0 < (prediction - expected).norm() < 0.05 * expected.norm()


@torch.no_grad()
def test_denoisers_of_one_shape_keep_their_own_prompts(tiny):
    backbone = load_backbone(tiny("unet3d").settings)
    latents, timesteps, text, _ = create_inputs(backbone)
    texts = [text, text._replace(tokens=-text.tokens)]
    denoisers = [ConditionedDenoiser(backbone, embeds) for embeds in texts]
    predictions = [denoisers[index](latents, timesteps[0]) for index in (0, 1, 0)]
    expected = [backbone.predict(latents, timesteps, texts[index], None) for index in (0, 1, 0)]
    torch.testing.assert_close(predictions, expected)
    assert not torch.allclose(expected[0], expected[1])


@torch.no_grad()
def test_moving_the_backbone_frees_its_buffers_without_garbage_collection(tiny):
    backbone = load_backbone(tiny("unet3d").settings)
    latents, timesteps, text, _ = create_inputs(backbone)
    ConditionedDenoiser(backbone, text)(latents, timesteps[0])
    (session,) = map(weakref.ref, backbone.inference_sessions.values())
    gc.disable()
    try:
        backbone.to("cpu")
        assert session() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["wan", "cogvideox"])
def test_step_cache_skips_blocks_and_keeps_no_state_between_videos(tiny, name):
    model = vidsyn.load(tiny(name).run(), preset="fast")
    calls = []
    model.backbone.get_temporal_attention()[-1].register_forward_hook(lambda *_: calls.append(None))
    expected, uncached_call_count = model.t2v("a car").frames, len(calls)
    cached = [model.t2v("a car", overrides={"sampling.step_cache": 1}).frames for _ in range(2)]
    assert len(calls) < 2 * uncached_call_count
    assert np.array_equal(*cached)
    assert np.array_equal(model.t2v("a car", overrides={"sampling.step_cache": 1e-9}).frames, expected)
    assert np.array_equal(model.t2v("a car").frames, expected)


def test_step_cache_is_rejected_for_other_backbones(tiny):
    with pytest.raises(InputError, match=r"sampling.step_cache \(0.1\) needs model.backbone wan or cogvideox"):
        vidsyn.load(tiny("unet3d").run(), overrides={"sampling.step_cache": 0.1})
