"""Rendering of the HTML templates."""

from importlib import metadata
from pathlib import Path

import jinja2

from drivegaze.utils.errors import format_count
from drivegaze.utils.files import write_text
from vidsyn_eval.report import formatting


def write_page(path: Path, template_name: str, **variables: object) -> None:
    """Render a template with `variables` and the formatting functions to `path`. All text is escaped."""
    loaders = [jinja2.PackageLoader(package) for package in ("vidsyn_eval.report", "drivegaze.report")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template(template_name).render(
        get_style=formatting.get_style,
        format_value=formatting.format_value,
        format_interval=formatting.format_interval,
        format_count=format_count,
        version=metadata.version("vidsyn-eval"),
        **variables,
    )
    write_text(path, html.encode(errors="backslashreplace").decode())  # a file name may not be valid UTF-8
