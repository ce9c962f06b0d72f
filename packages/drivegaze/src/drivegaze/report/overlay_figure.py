"""Overlays as a labeled grid of still images for a paper, in a PNG or PDF file."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.textpath import text_to_path

from drivegaze.dataset.clip import Clip
from drivegaze.dataset.reader import Dataset
from drivegaze.report import drawing
from drivegaze.report.gaze_traces import get_frame_times_s
from drivegaze.report.overlay_files import format_marker
from drivegaze.report.panels import BOX_COLORS, PanelRenderer, PanelSpec
from drivegaze.utils.errors import InputError
from drivegaze.utils.files import write_atomically

MAX_FIGURE_PIXELS = 100_000_000
_TEXT_WIDTH_PT, _MIN_PANEL_WIDTH_PT, _MAX_PANEL_WIDTH_PT = 495, 60, 160
"""A figure spans the text of a two-column paper, unless its panels would be narrower or wider than these limits."""
_FONT_PT, _LINE_PT, _GAP_PT = 8, 10, 2
_MIN_DPI = 300
_MARK_SCALE = 1.8
"""The scale factor of boxes and gaze markers, since panels are printed much smaller than a video is displayed."""
# Publishers reject Type 3 fonts, which are matplotlib's default. Users' text must not be parsed as a formula.
_STYLE = {"pdf.fonttype": 42, "text.parse_math": False, "font.size": _FONT_PT}


@dataclass(frozen=True)
class _LabeledPanels:
    """The `panels` of one frame, with the lines of its label."""

    label: list[str]
    panels: list[np.ndarray]


def write_figure(dataset: Dataset, specs: Sequence[PanelSpec], path: Path, frames_are_rows: bool) -> None:
    """Write one figure with the image, the true gaze and each model's prediction for each frame of `specs`."""
    panel_labels = [["Frame"], *([label] for label in specs[0].labels)]
    panel_count = len(panel_labels) * sum(len(spec.frames) for spec in specs)
    width_px = max(*(spec.size[1] for spec in specs), _MIN_DPI * _MIN_PANEL_WIDTH_PT // 72)
    if panel_count * width_px**2 * max(spec.size[0] / spec.size[1] for spec in specs) > MAX_FIGURE_PIXELS:
        raise InputError(
            f"{path} would have {panel_count:,} panels, above a figure's limit of {MAX_FIGURE_PIXELS:,} pixels. "
            "Specify fewer --frames, such as 0:60:20, or a smaller --size."
        )
    frames: list[_LabeledPanels] = []
    subject_colors, causal_flags = {}, set()
    for spec in specs:
        renderer = PanelRenderer(clip := dataset[spec.clip_id], spec)
        for frame, image, heatmaps in renderer.iter_panels():
            frame_panel = image.copy()
            for is_causal in (False, True):
                renderer.draw_boxes(frame_panel, frame, is_causal, _MARK_SCALE)
            if spec.scanpath_s:
                renderer.draw_gaze(frame_panel, frame, _MARK_SCALE)
                subject_colors.update(renderer.subject_colors)
            label = [clip.clip_id] * (len(specs) > 1) + [_format_frame_label(clip, frame)]
            frames.append(_LabeledPanels(label, [frame_panel, *heatmaps]))
        causal_flags.update(renderer.is_box_causal.tolist())
    frame_labels, grid = [frame.label for frame in frames], [frame.panels for frame in frames]
    with matplotlib.style.context(["default", _STYLE]), write_atomically(path) as temporary_path:
        if frames_are_rows:
            figure = _plot_grid(grid, frame_labels, panel_labels)
        else:
            figure = _plot_grid(list(zip(*grid, strict=True)), panel_labels, frame_labels)
        _add_legend(figure, subject_colors, causal_flags)
        marker = format_marker(path)
        metadata = {"Creator": marker, "CreationDate": None} if path.suffix.lower() == ".pdf" else {"Software": marker}
        figure.savefig(temporary_path, metadata=metadata, bbox_inches="tight", pad_inches=0.01)


def _format_frame_label(clip: Clip, frame: int) -> str:
    """Return the frame's index, with its time from the collision if the clip has one."""
    if clip.collision_frame is None or clip.collision_frame >= clip.num_frames:
        return f"frame {frame}"
    times_s = get_frame_times_s(clip)
    offset_s = round(float(times_s[frame] - times_s[clip.collision_frame]), 1) + 0.0  # the addition turns -0.0 into 0.0
    return f"frame {frame}, {offset_s:+.1f} s".replace("-", "\N{MINUS SIGN}").replace("+0.0", "0.0")


def _plot_grid(
    rows: Sequence[Sequence[np.ndarray]], row_labels: list[list[str]], column_labels: list[list[str]]
) -> Figure:
    """Plot the images of `rows` in equal cells, with the lines of each label beside its row or above its column."""
    images, column_count = [image for row in rows for image in row], len(column_labels)
    left_pt, top_pt = (_LINE_PT * len(labels[0]) + _GAP_PT for labels in (row_labels, column_labels))
    width_pt = min(max((_TEXT_WIDTH_PT - left_pt) / column_count - _GAP_PT, _MIN_PANEL_WIDTH_PT), _MAX_PANEL_WIDTH_PT)
    height_pt = width_pt * max(image.shape[0] / image.shape[1] for image in images)
    lefts_pt = left_pt + np.arange(column_count) * (width_pt + _GAP_PT)
    bottoms_pt = np.arange(len(rows))[::-1] * (height_pt + _GAP_PT)
    size_pt = np.array([lefts_pt[-1] + width_pt, bottoms_pt[0] + height_pt + top_pt])
    width_px = max(image.shape[1] for image in images)
    figure = Figure(tuple(size_pt / 72), max(_MIN_DPI, math.ceil(72 * width_px / width_pt)))
    for bottom_pt, row in zip(bottoms_pt, rows, strict=True):
        for cell_left_pt, image in zip(lefts_pt, row, strict=True):
            axes = figure.add_axes(tuple([cell_left_pt, bottom_pt, width_pt, height_pt] / np.tile(size_pt, 2)))
            axes.imshow(image, interpolation="none")
            axes.set_axis_off()
    for labels, length_pt, rotation in (column_labels, width_pt, 0), (row_labels, height_pt, 90):
        for index, lines in enumerate(labels):
            for line_index, line in enumerate(reversed(lines)):
                offset_pt = 2 * _GAP_PT + line_index * _LINE_PT
                if rotation:
                    position_pt = left_pt - offset_pt, bottoms_pt[index] + height_pt / 2
                else:
                    position_pt = lefts_pt[index] + width_pt / 2, size_pt[1] - top_pt + offset_pt
                text, font = _fit_label(line, length_pt)
                x, y = position_pt / size_pt
                figure.text(x, y, text, font=font, ha="center", rotation=rotation, rotation_mode="anchor")
    return figure


def _fit_label(label: str, max_length_pt: float) -> tuple[str, FontProperties]:
    """Return the text for `label`, and a font of the default size or smaller in which it fits `max_length_pt`."""
    text, font_path = drawing.select_font(label)
    font = FontProperties(fname=font_path, size=_FONT_PT)
    length_pt, _, _ = text_to_path.get_text_width_height_descent(text, font, ismath=False)
    font.set_size(_FONT_PT * min(1, 0.96 * max_length_pt / max(length_pt, 1)))
    return text, font


def _add_legend(figure: Figure, subject_colors: dict[str, drawing.Color], causal_flags: set[bool]) -> None:
    """Add a legend for the colors of boxes and subjects below the grid."""
    handles: list[Patch | Line2D] = []
    labels = ["Causal object" if is_causal else "Other object" for is_causal in sorted(causal_flags, reverse=True)]
    if causal_flags == {False}:
        labels = ["Object"]
    for is_causal in sorted(causal_flags, reverse=True):
        outline = [withStroke(linewidth=2.2, foreground="black")]
        handles.append(Patch(fill=False, edgecolor=_format_color(BOX_COLORS[is_causal]), path_effects=outline))
    for subject, color in sorted(subject_colors.items()):
        labels.append(subject)
        handles.append(Line2D([], [], ls="", marker="o", ms=5, mew=0.5, mec="black", color=_format_color(color)))
    if not handles:
        return
    fonts = [drawing.select_font(label, drawing.MAX_LABEL_LENGTH) for label in labels]
    texts = [text for text, _ in fonts]
    entry_width_pt = _FONT_PT * (2.6 + 0.6 * np.mean([len(text) for text in texts]))
    legend = figure.legend(
        handles,
        texts,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        ncols=max(1, int(0.9 * 72 * figure.get_figwidth() / entry_width_pt)),
        frameon=False,
        borderaxespad=0.1,
        handlelength=1,
        handletextpad=0.4,
        columnspacing=1.2,
    )
    for text, (_, font_path) in zip(legend.get_texts(), fonts, strict=True):
        text.set_fontproperties(FontProperties(fname=font_path, size=_FONT_PT))


def _format_color(color: drawing.Color) -> str:
    return f"#{bytes(color).hex()}"
