"""Adapters that give each family of upstream diffusers models a common interface."""

from pkgutil import resolve_name

from vidsyn.backbones.base import Backbone, MaskCondition
from vidsyn.rng import seed_default_generator
from vidsyn.settings import Settings

__all__ = ["Backbone", "MaskCondition", "load_backbone"]

_ADAPTERS = {
    "unet3d": "unet3d:UNet3D",
    "masked-unet3d": "masked_unet3d:MaskedUNet3D",
    "unet-motion": "motion:UNetMotion",
    "tune-a-video": "motion:TuneAVideo",
    "latte": "latte:Latte",
    "cogvideox": "cogvideox:CogVideoX",
    "wan": "wan:Wan",
    "wan-vace": "wan_vace:WanVace",
}


def load_backbone(settings: Settings, with_lora: bool = True) -> Backbone:
    """Load the backbone in its state before training. Layers without pretrained weights are seeded by `train.seed`."""
    adapter: type[Backbone] = resolve_name(f"{__name__}.{_ADAPTERS[settings.model.backbone]}")
    with seed_default_generator(settings.train.seed):
        backbone = adapter(settings)
        if with_lora:
            backbone.add_lora(settings.model.lora_rank)
    # Training also uses evaluation mode: without dropout, a step depends only on its seed.
    return backbone.eval().requires_grad_(False)
