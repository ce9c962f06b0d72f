"""`export`: writing a trained run as a directory that diffusers and `vidsyn` load."""

import inspect
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
from jinja2 import Environment, PackageLoader

from drivegaze.utils.arguments import check_argument_types
from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import (
    PathLike,
    compute_digest,
    create_staging_directory,
    lock_output_directory,
    write_text,
)
from vidsyn.backbones import Backbone
from vidsyn.causal.weights import find_selector_weights, read_causal_weights
from vidsyn.checkpoints import translate_write_errors, write_tensors
from vidsyn.model_source import EXPORT_METADATA, load_merged_backbone, log_miniature_notice, read_export_metadata
from vidsyn.pretrained import CAUSAL_WEIGHTS, MODEL_INDEX
from vidsyn.runs import open_run
from vidsyn.settings import Settings
from vidsyn_eval.models.model_loading import suppress_library_logs


@check_argument_types
def export(run: PathLike, out: PathLike, *, overrides: Mapping[str, Any] | None = None) -> Path:
    """Write a trained model as a diffusers pipeline, with its LoRA merged.

    Args:
        run: A training run, whose last finished stage is exported, or one of its weights files.
        out: The output directory, which must be new or empty, or contain the same export.
        overrides: Settings to replace, by dotted name, for example a `model.pretrained` that has moved.

    Returns:
        The path `out`.
    """
    (record, run_weights), out = open_run(Path(run)), Path(out)
    settings = record.settings.apply_overrides(overrides or {})
    origin = {"checkpoint": get_cached_sha256(run_weights)}
    origin |= {"overrides": compute_digest(sorted(overrides.items()))} if overrides else {}
    log_miniature_notice(settings)
    with lock_output_directory(out, "vidsyn export") as work_directory:
        if (out / MODEL_INDEX).exists():
            existing = read_export_metadata(path) if (path := out / EXPORT_METADATA).is_file() else {}
            if any(existing.get(key) != origin.get(key) for key in ("checkpoint", "overrides")):
                raise InputError(f"{out} contains the export of other weights or settings. Pass a new --out.")
            if "settings" in existing:  # An export whose metadata has no settings is written again.
                return out
        backbone = load_merged_backbone(settings, run_weights)
        metadata = origin | {"settings": _get_portable_settings(settings), "training_digests": sorted(record.clips)}
        with create_staging_directory(work_directory / "staged") as staging:
            with suppress_library_logs(), translate_write_errors(out):
                _save_components(backbone, staging)
            if selector_weights := find_selector_weights(settings, run_weights):
                write_tensors(staging / CAUSAL_WEIGHTS, read_causal_weights(selector_weights))
            write_text(staging / "README.md", _render_model_card(backbone, has_custom_code=any(staging.glob("*/*.py"))))
            write_text(staging / EXPORT_METADATA, json.dumps(metadata, indent=2) + "\n")
            # The directory does not load without its index, so the index is moved last.
            for path in sorted(staging.iterdir(), key=lambda path: path.name == MODEL_INDEX):
                shutil.rmtree(out / path.name, ignore_errors=True)  # may remain from an interrupted export
                path.replace(out / path.name)
    return out


def _get_portable_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that generation needs, without any path of this machine."""
    sections = {name: getattr(settings, name).model_dump() for name in ("video", "causal", "sampling")}
    return sections | {"model": {"backbone": settings.model.backbone}, "train": {"precision": settings.train.precision}}


def _save_components(backbone: Backbone, directory: Path) -> None:
    """Save the components one by one, since diffusers has deprecated the pipeline class of the 3D UNet."""
    components = {
        backbone.denoiser_name: backbone.denoiser,
        "vae": backbone.load_autoencoder().get_upstream_vae(),
        "scheduler": backbone.get_sampling_scheduler(backbone.settings.sampling),
        **backbone.load_text_encoder().get_diffusers_components(),
    }
    index: dict[str, Any] = {"_class_name": backbone.pipeline_name, "_diffusers_version": diffusers.__version__}
    index |= {name: [None, None] for name in backbone.absent_components}
    for name, component in components.items():
        component.save_pretrained(directory / name)
        library = type(component).__module__.partition(".")[0]
        if library == "vidsyn":  # diffusers loads a custom class from a source file in the component's directory.
            source_file = Path(inspect.getfile(type(component)))
            shutil.copyfile(source_file, directory / name / source_file.name)
            library = source_file.stem
        index[name] = [library, type(component).__name__]
    for config_path in directory.glob("*/*config.json"):
        config = json.loads(config_path.read_bytes())
        # These keys contain the local path that the component was loaded from.
        portable = {key: value for key, value in config.items() if key not in ("_name_or_path", "name_or_path")}
        write_text(config_path, json.dumps(portable, indent=2) + "\n")
    write_text(directory / MODEL_INDEX, json.dumps(index, indent=2) + "\n")


def _render_model_card(backbone: Backbone, has_custom_code: bool) -> str:
    template = Environment(loader=PackageLoader("vidsyn"), keep_trailing_newline=True).get_template("model_card.md")
    call = {name: repr(value) for name, value in backbone.get_pipeline_arguments().items()}
    return template.render(settings=backbone.settings, has_custom_code=has_custom_code, call=call)
