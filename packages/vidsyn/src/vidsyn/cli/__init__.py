"""The `vidsyn` command. Each subcommand imports its implementation only when it runs, so that `--help` is fast."""

from drivegaze.utils.commands import create_app
from vidsyn import __version__
from vidsyn.cli import generate, track, train

app = create_app("vidsyn", __version__, "Train Causal-VidSyn, and edit and generate accident clips.")
for command in (generate.edit, generate.n2a, generate.t2v, track.track, train.train, train.export):
    app.command()(command)
