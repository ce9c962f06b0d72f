"""The `vidsyn-eval` command. Its modules import the scoring code lazily, so that `--help` starts quickly."""

from typing import Any

from drivegaze.utils.commands import create_app
from vidsyn_eval import __version__
from vidsyn_eval.cli import analysis, saliency, video_metrics

app = create_app(
    "vidsyn-eval",
    __version__,
    "Score generated accident clips and predicted gaze maps. Every score has a sample size, a 95% confidence interval "
    "and a protocol.",
)
_COMMANDS: dict[str, Any] = video_metrics.COMMANDS | saliency.COMMANDS | analysis.COMMANDS
for name, command in _COMMANDS.items():
    app.command(name)(command)
