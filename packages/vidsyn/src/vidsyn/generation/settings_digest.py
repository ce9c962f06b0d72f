"""The digest of the settings that affect a video but have no separate field in its manifest entry."""

from pathlib import Path

from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.files import compute_digest
from vidsyn.settings import Settings

_REGION_SETTINGS = (
    "region_draws",
    "region_editor",
    "region_feather",
    "region_gaze_margin",
    "region_margin",
    "region_threshold",
)


def compute_settings_digest(settings: Settings, is_local: bool) -> str:
    """Return version 2 of the digest. It omits the denoiser's location, since `checkpoint` identifies its weights."""
    model, sampling = settings.model, settings.sampling
    values: dict[str, object] = {
        "backbone": model.backbone,
        "encoders": [_get_model_id(name) for name in (model.vae, settings.clip.model, settings.clip.pretrained)],
        "scheduler": sorted(model.scheduler.items()),
        "video": (settings.video.frames, *settings.video.size, settings.video.fps),
        "precision": settings.train.precision,
        "fast_decoder": sampling.fast_decoder,
        "guide_from_source": sampling.guide_from_source,
    }
    values |= {"step_cache": sampling.step_cache} if sampling.step_cache else {}
    values |= {"context_frames": sampling.context_frames} if sampling.context_frames else {}
    region_names = (*_REGION_SETTINGS, "region_token_threshold", "crop_context") if is_local else ()
    return compute_digest(2, sorted((values | {name: getattr(sampling, name) for name in region_names}).items()))


def _get_model_id(name: str) -> str:
    """Return a digest of a local model's weights, independent of its path, or else the hub id or tag `name`."""
    if not name or not (path := Path(name.removeprefix("local-dir:"))).exists():
        return name
    return compute_digest(*map(get_cached_sha256, sorted(path.glob("*.safetensors")) if path.is_dir() else [path]))


def compute_v1_settings_digest(settings: Settings, is_local: bool) -> str | None:
    """Return version 1 of the digest, which earlier releases wrote, or None for settings that they did not have."""
    model, clip, video, sampling = settings.model, settings.clip, settings.video, settings.sampling
    if video.fps != 30 or sampling.guide_from_source or sampling.step_cache:
        return None
    parts = [
        f"ModelSettings(backbone={model.backbone!r}, pretrained={model.pretrained!r}, vae={model.vae!r}, "
        f"lora_rank={model.lora_rank}, denoiser={model.denoiser!r}, scheduler={model.scheduler!r})",
        f"ClipSettings(model={clip.model!r}, pretrained={clip.pretrained!r})",
        f"VideoSettings(frames={video.frames}, height={video.height}, width={video.width})",
        repr(settings.train.precision),
        *[repr("fast_decoder")] * sampling.fast_decoder,
        *(repr((name, getattr(sampling, name))) for name in _REGION_SETTINGS if is_local),
    ]
    return compute_digest(*(part.encode() for part in parts))
