"""Rendering of the report's templates, and the number formats that they use."""

import base64
import hashlib
from importlib import metadata, resources
from typing import Any

import jinja2
import numpy as np

from drivegaze.dataset.reader import Dataset
from drivegaze.report import analysis, sample_statistics
from drivegaze.report.statistics import MeanEstimate
from drivegaze.utils.errors import format_count, format_truncated_list


def render_page(template_name: str, dataset: Dataset, **variables: Any) -> str:
    """Render a template with `variables`, and with the facts about `dataset` that every page shows."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("drivegaze.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=_format_number, percent=_format_percent, interval=_format_interval, duration=_format_duration
    )
    environment.globals.update(format_count=format_count, format_truncated_list=format_truncated_list)
    environment.tests["nan"] = lambda value: np.isnan(value)
    script = (resources.files("drivegaze.report") / "templates" / "tables.js").read_text(encoding="utf-8")
    return environment.get_template(template_name).render(
        dataset_name=dataset.path.name,
        description=dataset.metadata,
        version=metadata.version("drivegaze"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        sample_statistics=sample_statistics,
        analysis=analysis,
        frame_count=sum(clip.num_frames for clip in dataset),
        collision_count=sum(clip.collision_frame is not None for clip in dataset),
        has_boxes=any(clip.has_boxes for clip in dataset),
        **variables,
    )


def _format_number(value: float, decimals: int = 1, signed: bool = False) -> str:
    if np.isnan(value):
        return "\N{EN DASH}"
    rounded = round(float(value), decimals) + 0.0  # the addition turns -0.0 into 0.0
    return f"{rounded:{'+' * signed},.{decimals}f}".replace("-", "\N{MINUS SIGN}")


def _format_percent(fraction: float, decimals: int = 1) -> str:
    return _format_number(100 * fraction, decimals) + "%" * (not np.isnan(fraction))


def _format_interval(estimate: MeanEstimate, signed: bool = False) -> str:
    decimals = 1 if estimate.high - estimate.low > 0.3 else 2
    low, high = (_format_number(float(bound), decimals, signed) for bound in (estimate.low, estimate.high))
    return "too few clips" if np.isnan(estimate.low) else f"{low} to {high}"


def _format_duration(duration_s: float) -> str:
    if duration_s >= 5400:
        return f"{duration_s / 3600:,.1f} h"
    return f"{duration_s / 60:.1f} min" if duration_s >= 90 else f"{duration_s:.0f} s"
