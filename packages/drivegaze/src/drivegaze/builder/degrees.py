"""Converting the build options that are in visual degrees to pixels, the unit that rendering and exclusions use."""

from collections.abc import Collection
from dataclasses import replace

from drivegaze.dataset.records import ClipRecord
from drivegaze.dataset.schema import BuildParameters, DatasetMetadata
from drivegaze.gaze.maps import GaussianKernel
from drivegaze.gaze.visual_angle import ViewingGeometry, parse_geometry, require_geometry
from drivegaze.utils.errors import InputError, format_truncated_list

_MAX_ANGLE_DEG = 45
_SCALE_TOLERANCE = 0.01
"""The largest relative difference in pixels per degree between clips that can share one value in pixels."""


def merge_degree_options(
    parameters: BuildParameters,
    geometry: str | None,
    *,
    sigma_px: float | None,
    sigma_deg: float | None,
    max_precision_px: float | None,
    max_precision_deg: float | None,
) -> BuildParameters:
    """Validate the arguments of `build_maps` with these names, and apply those that are not None to `parameters`."""
    if geometry is not None:
        parse_geometry(geometry)  # raises for an invalid value
        parameters = replace(parameters, geometry=geometry)
    for option, value_px, value_deg in (
        ("--sigma", sigma_px, sigma_deg),
        ("--max-precision", max_precision_px, max_precision_deg),
    ):
        if value_deg is None:
            continue
        if value_px is not None:
            raise InputError(f"{option} ({value_px:g}) and {option}-deg ({value_deg:g}) set the same value. Pass one.")
        if not 0 < value_deg <= _MAX_ANGLE_DEG:
            raise InputError(f"{option}-deg must be above 0 and at most {_MAX_ANGLE_DEG}, got {value_deg:g}.")
        require_geometry(parameters.geometry, f"{option}-deg")
    if sigma_px is not None or sigma_deg is not None:
        parameters = replace(parameters, sigma_deg=sigma_deg)
    if max_precision_px is not None or max_precision_deg is not None:
        parameters = replace(parameters, max_precision_deg=max_precision_deg)
    return parameters


def convert_degrees_to_pixels(metadata: DatasetMetadata, clips: Collection[ClipRecord]) -> DatasetMetadata:
    """Return `metadata` with `sigma_px` and `max_precision_px` derived from their values in degrees, where set."""
    parameters, cleaning = metadata.parameters, metadata.cleaning
    if not clips or (geometry := parse_geometry(parameters.geometry)) is None:
        return metadata
    if parameters.sigma_deg is not None:
        parameters = replace(parameters, sigma_px=_convert_angle(parameters.sigma_deg, geometry, clips, "--sigma"))
        GaussianKernel(parameters.sigma_px)  # raises for a sigma that is too large
    if parameters.max_precision_deg is not None:
        limit_px = _convert_angle(parameters.max_precision_deg, geometry, clips, "--max-precision")
        cleaning = replace(cleaning, max_precision_px=limit_px)
    return replace(metadata, parameters=parameters, cleaning=cleaning)


def _convert_angle(angle_deg: float, geometry: ViewingGeometry, clips: Collection[ClipRecord], option: str) -> float:
    """Return `angle_deg` in pixels at the frame's center. Raise InputError if the result differs between `clips`."""
    sizes = sorted({(clip.height, clip.width) for clip in clips})
    lengths_px = [geometry.to_pixels(angle_deg, size) for size in sizes]
    if max(lengths_px) > min(lengths_px) * (1 + _SCALE_TOLERANCE):
        lengths = (f"{px:.3g} px at {width}x{height}" for (height, width), px in zip(sizes, lengths_px, strict=True))
        raise InputError(
            f"{option}-deg {angle_deg:g} is {format_truncated_list(lengths)}, but a dataset has one value in pixels. "
            f"Scale the clips to one size, build a dataset for each size, or pass {option} in pixels."
        )
    return float(f"{lengths_px[0]:.5g}")
