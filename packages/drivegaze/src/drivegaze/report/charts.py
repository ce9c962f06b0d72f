"""The report's charts, as SVG data URLs. They contain no subject names or clip ids, which remain text in the HTML."""

import base64
import io
from collections.abc import Callable
from functools import wraps
from typing import Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from drivegaze.dataset.clip import Clip
from drivegaze.report.analysis import CenterBias
from drivegaze.report.sample_statistics import ONSET_BIN_EDGES_S
from drivegaze.report.statistics import MeanEstimate

BLUE, GRAY, RED, TEXT_COLOR = "#2563a8", "#8a919c", "#b4321f", "#3d444f"
_STYLE = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8bec7",
    "axes.labelcolor": TEXT_COLOR,
    "xtick.color": TEXT_COLOR,
    "ytick.color": TEXT_COLOR,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "svg.hashsalt": "drivegaze",  # makes the element ids deterministic, so that reports are reproducible
}
_BIN_COUNT = 30

Arguments = ParamSpec("Arguments")


def encode_data_url(image_format: str, content: bytes) -> str:
    """Return a data URL for the `content` of an image file with the MIME subtype `image_format`."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def _render_as_svg(plot: Callable[Concatenate[Axes, Arguments], None]) -> Callable[Arguments, str]:
    """Decorate `plot` to draw on new axes, ignoring the user's matplotlib style, and to return a data URL."""

    @wraps(plot)
    def render_chart(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        with matplotlib.style.context(["default", _STYLE]):
            figure, svg = Figure((3.9, 2.75)), io.BytesIO()
            figure.set_layout_engine("constrained", rect=(0, 0, 1, 0.93))  # all charts reserve space for a legend
            plot(figure.add_subplot(), *args, **kwargs)
            figure.savefig(svg, format="svg", transparent=True, metadata={"Date": None, "Creator": None})
        return encode_data_url("svg+xml", svg.getvalue())

    return render_chart


def _add_legend(axes: Axes) -> None:
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=2, borderaxespad=0).set_in_layout(False)


@_render_as_svg
def plot_histogram(axes: Axes, label: str, values: np.ndarray, baseline: np.ndarray | None = None) -> None:
    """Plot a histogram of `values`, which has one entry per clip, and optionally of their chance level `baseline`."""
    series = [array[~np.isnan(array)] for array in (values, baseline) if array is not None]
    all_values = np.concatenate(series)
    low = all_values.min(initial=0)
    edges = np.linspace(low, max(all_values.max(initial=0), low + 1), _BIN_COUNT + 1).tolist()
    for array, color, name in zip(series, (BLUE, GRAY), ("observed", "chance level"), strict=False):
        axes.hist(array, edges, color=color, alpha=0.85, rwidth=0.9, label=name)
    if len(all_values) > 500:  # on a linear scale, the bars of the few outliers would be invisible
        axes.set_yscale("log")
        axes.set_ylim(bottom=0.6)
        axes.yaxis.set_major_formatter("{x:,.0f}")
    else:
        axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.set(xlabel=label, ylabel="clips")
    if baseline is not None:
        _add_legend(axes)


@_render_as_svg
def plot_curve(
    axes: Axes, edges_s: np.ndarray, curve: MeanEstimate, ylabel: str, xlabel: str, baseline: MeanEstimate | None = None
) -> None:
    """Plot `curve` over time bins. Bins with under a quarter of the clips are omitted as not representative."""
    bin_centers_s = np.where(4 * curve.count >= curve.count.max(), (edges_s[:-1] + edges_s[1:]) / 2, np.nan)
    for estimate, color, name in ((curve, BLUE, "observed"), (baseline, GRAY, "chance level")):
        if estimate is not None:
            axes.fill_between(bin_centers_s, estimate.low, estimate.high, color=color, alpha=0.2, linewidth=0)
            axes.plot(bin_centers_s, estimate.mean, ".-", color=color, markersize=4, label=name)
    if edges_s[0] < 0:
        axes.axvline(0, color=RED, linewidth=1, linestyle="--")
    if baseline is None:
        axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    else:
        _add_legend(axes)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.grid(axis="y", color="#e8eaee")
    axes.set_axisbelow(True)


@_render_as_svg
def plot_density(axes: Axes, counts: np.ndarray, height_to_width_ratio: float) -> None:
    """Plot the `counts` of a grid over the frame, and outline the central quarter of its area."""
    axes.imshow(counts, "magma", PowerNorm(0.5, 0), aspect=height_to_width_ratio, extent=(0, 1, 1, 0))
    axes.add_patch(Rectangle((0.25, 0.25), 0.5, 0.5, fill=False, edgecolor="white", linewidth=0.7, linestyle="--"))
    axes.plot(0.5, 0.5, "+", color="#00d5ff", markersize=8)
    axes.set(xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel="fraction of the width", ylabel="fraction of the height")


def plot_center_bias(center_bias: CenterBias | None, density: np.ndarray, clips: list[Clip]) -> dict[str, str]:
    """Return the data URLs of the charts on `center_bias` by template key, or {} if `center_bias` is None."""
    if center_bias is None:
        return {}
    labels = "distance from center (px)", "time from clip start (s)"
    return {
        "density": plot_density(density, float(np.median([clip.height / clip.width for clip in clips]))),
        "center_distance": plot_curve(ONSET_BIN_EDGES_S, center_bias.center_distance_px, *labels),
    }
