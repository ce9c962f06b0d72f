"""Trainers and batches for tests that run single training steps."""

import torch

import drivegaze
from vidsyn.runs import Run
from vidsyn.training import pipeline
from vidsyn.training.data.sampler import create_samplers
from vidsyn.training.devices import create_accelerator

CPU = torch.device("cpu")


def prepare_trainer(dataset, settings, run_directory, stages=(0, 1, 2), cache_directory=None):
    """Return a trainer and the sampler of each of `stages`. The feature cache defaults to `run_directory`/cache."""
    samplers = create_samplers(drivegaze.open(dataset), settings, stages)
    return pipeline.prepare_trainer(
        create_accelerator(), Run(run_directory), settings, samplers, cache_directory or run_directory / "cache"
    )


def get_first_batch(trainer, sampler):
    """Collate the first two samples of `sampler`."""
    return torch.utils.data.default_collate([trainer.features.load_sample(sampler[index]) for index in range(2)])


@torch.no_grad()
def perturb_parameters(backbone):
    """Add seeded noise to the trainable parameters, because zero-initialized layers would mask the other layers."""
    torch.manual_seed(0)
    for parameter in backbone.get_trainable_parameters().values():
        parameter.add_(0.05 * torch.randn_like(parameter))
    return backbone
