"""The `drivegaze` program. Each command imports its implementation when it runs, so that `--help` starts quickly."""

from drivegaze import __version__
from drivegaze.cli import (
    aoi,
    build,
    edit_dataset,
    events,
    export,
    import_dataset,
    inspect_log,
    overlay,
    plan,
    record,
    report,
)
from drivegaze.utils.commands import create_app

app = create_app(
    "drivegaze",
    __version__,
    "Plan and record a gaze study, and convert eye-tracker logs into per-frame gaze maps and Parquet tables.",
)
for module in (plan, record, inspect_log, build, import_dataset, edit_dataset, events, aoi, report, overlay, export):
    for command in module.COMMANDS:
        app.command(command.__name__.strip("_").replace("_", "-"))(command)
