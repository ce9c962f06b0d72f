"""Invalid input gives a failing status and a message that names its option, or its path if it has no option.

Every replacement value counts as invalid, except those in `ACCEPTABLE_PATHS` and `ACCEPTABLE_NUMBERS`. A command may
accept or reject those, but never with a traceback.
"""

import os
import re
import shutil
from pathlib import Path

import pytest

from helpers.cli_harness import COMMANDS, Outcome, modify_file, parse_arguments, replace_argument

# The names are distinctive, so that no message contains one by coincidence.
INVALID_PATHS = ["x-missing", "x-empty.csv", "x-empty", "x-zeros.mp4", "x-noise.tsv", "x-dangling"]
COPIES = {
    "x-video.mp4": "clips/car.mp4",
    "x-image.png": "mask.png",
    "x-log.tsv": "log.tsv",
    "x-scores.json": "scores.json",
    "x-clips": "clips",
    "x-dataset": "dataset",
    "x-run": "run",
    "x-edits": "edits",
}
"""Inputs that are valid for some other argument, with the path that each is copied from."""
VIDEOS = {"x-video.mp4", "x-clips", "x-edits"}
ACCEPTABLE_PATHS = {
    "clips": VIDEOS,
    "still.mp4": {"x-video.mp4", "x-image.png"},
    "dataset": {"x-dataset"},
    "edits": VIDEOS,
    "log.tsv": {"x-log.tsv"},
    "mask.png": {"x-image.png", *VIDEOS},
    "plan": {"x-video.mp4", "x-image.png"},  # an image is a video of one frame
    "MM-AU": {"x-empty", "x-clips", "x-dataset", "x-run", "x-edits"},  # the gaze can be imported without any video
    "predictions": VIDEOS,
    "run": {"x-run"},
    "scores.json": {"x-scores.json"},
    "two-subjects": {"x-dataset"},
    "legacy/dataset": {"x-dataset"},
    "pairs": {"x-dataset"},
    "accidents": {"x-edits"},
    ("edit", "dataset"): VIDEOS,
    ("n2a", "clips"): {"x-dataset"},
    ("fvd", "clips"): {"x-dataset"},
    ("all", "clips"): {"x-dataset"},
}
"""By an input of `COMMANDS`, or by a command and its input, the replacement paths of a type that it accepts."""

HUGE = "1" + "0" * 20
NUMBERS = ["0", "-1", "nan", "inf", HUGE]
SIZES = ["0x0", "1x1", "99999x99999"]
POINTS = ["640,360", "-0.1,0.5", "nan,0.5", "0.5", "0.6,0.6,0.4,0.4"]
ACCEPTABLE_NUMBERS = {
    "--batch-size": {HUGE},
    "--display": {"0"},
    "--gap": {"0"},
    "--guidance": {"0", HUGE},
    "--held-out": {"0", HUGE},
    "--limit": {HUGE},
    "--minutes": {HUGE},
    "--radius": {"0", HUGE},
    "--seed": {"0", "-1", HUGE},
    "--start-frame": {"0"},
    "--strength": {"0"},
    "--window": {"0"},
    "--workers": {HUGE},
    ("pack", "--size"): {"1x1"},
    ("train", "--steps"): {"0"},
    ("tune", "--steps"): {"0"},
}
"""By an option, or by a command and its option, the replacement values that are valid."""

CORRUPTIONS = {
    "empty": lambda _: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "another format": lambda _: b"[1]\n",
}
REQUIRED_FILES = {"dataset.json", "clips.parquet", "run.json"}
"""Every command that takes the directory reads these, and must detect any corruption. Other files may be unused."""
TEXT_SUFFIXES = {".csv", ".tsv", ".toml"}
"""A truncated file of these types may be a valid shorter one."""


@pytest.fixture(scope="module", autouse=True)
def _write_replacement_paths(workspace):
    directory = workspace.directory
    if (directory / "x-empty").exists():  # xdist may return to this module in the same session
        return
    (directory / "x-empty").mkdir()
    (directory / "x-empty.csv").touch()
    (directory / "x-zeros.mp4").touch()
    os.truncate(directory / "x-zeros.mp4", 1 << 40)  # a sparse file, which uses no disk space
    (directory / "x-noise.tsv").write_bytes(bytes(index * 7919 % 251 for index in range(5000)))
    (directory / "x-dangling").symlink_to("nowhere")
    for copy, original in COPIES.items():
        (shutil.copytree if (directory / original).is_dir() else shutil.copy)(directory / original, directory / copy)


def get_acceptable_values(table, name, key):
    """Return the values of `table` for `key`, both in general and for the command `name`."""
    return table.get(key, set()) | table.get((name, key), set())


def check_outcomes(results):
    """Fail with every (description, outcome, name that the error must contain or None) that does not comply."""
    failures = [
        f"{description}\n    expected {f'an error that names {name}' if name else 'no traceback'}, got {outcome}"
        for description, outcome, name in results
        if not (outcome.is_rejection_of(name) if name else outcome.is_handled)
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)


def run_replacements(workspace, name, cases):
    """Run the command `name` with each replaced argument, and yield the tuples that `check_outcomes` takes."""
    for argument, value, acceptable_values in cases:
        words = replace_argument(name, argument, value)
        expected_name = None if value in acceptable_values else argument.option or value
        yield " ".join(words), workspace.run_command(words), expected_name


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (Outcome(1, "Error: --size must be even."), True),
        (Outcome(2, "Invalid value for '--size'"), True),
        (Outcome(2, "Usage: drivegaze plan\n╭─ Error ─╮\n│ Invalid value for '--size' │\n╰─╯"), True),
        (Outcome(2, " Usage: drivegaze plan --size WxH\n╭─ Error ─╮\n│ Missing option '--out' │\n╰─╯"), False),
        (Outcome(0, "--size was ignored"), False),
        (Outcome(1, "Error: size must be even."), False),
        (Outcome(1, "Error: --size-limit is too small."), False),
        (Outcome(1, "Traceback: --size"), False),
        (Outcome("timed out", "--size"), False),
    ],
)
def test_rejection_needs_a_failing_status_and_the_name(outcome, expected):
    assert outcome.is_rejection_of("--size") == expected


@pytest.mark.parametrize("name", COMMANDS)
def test_cli_rejects_wrong_path(workspace, sample_cases, name):
    cases = (
        (argument, path, get_acceptable_values(ACCEPTABLE_PATHS, name, argument.value))
        for argument in workspace.list_inputs(name)
        for path in (*INVALID_PATHS, *COPIES)
    )
    check_outcomes(run_replacements(workspace, name, sample_cases(cases, 2)))


@pytest.mark.parametrize("name", COMMANDS)
def test_cli_rejects_number_out_of_range(workspace, sample_cases, name):
    cases = (
        (argument, value, get_acceptable_values(ACCEPTABLE_NUMBERS, name, argument.option))
        for argument in parse_arguments(name)
        for pattern, values in [(r"[\d.]+", NUMBERS), (r"\d+x\d+", SIZES), (r"[\d.]+(,[\d.]+)+", POINTS)]
        if re.fullmatch(pattern, argument.value)
        for value in values
    )
    check_outcomes(run_replacements(workspace, name, sample_cases(cases, 1)))


def list_representative_files(path):
    """Return one file of each type in each directory at or below `path`, and every JSON and Parquet file."""
    files = sorted(file for file in (path, *path.rglob("*")) if file.is_file() and file.stat().st_size)
    by_type = {(file.parent, file.suffix, file.suffix in (".json", ".parquet") and file.stem): file for file in files}
    return by_type.values()


def is_certainly_invalid(file, argument, corruption):
    if file != Path(argument.value):
        return file.name in REQUIRED_FILES
    if file.suffix == ".toml" and corruption == "empty":  # a preset that changes no setting
        return False
    return corruption != "truncated" or file.suffix not in TEXT_SUFFIXES


@pytest.mark.parametrize("name", COMMANDS)
def test_cli_reports_corrupt_file(workspace, sample_cases, name):
    cases = (
        (file.relative_to(workspace.directory), argument, corruption)
        for argument in workspace.list_inputs(name)
        for file in list_representative_files(workspace.directory / argument.value)
        for corruption in CORRUPTIONS
    )
    results = []
    for file, argument, corruption in sample_cases(cases, 1):
        with modify_file(workspace.directory / file, CORRUPTIONS[corruption]):
            outcome = workspace.run_command(COMMANDS[name].split())
        expected_name = file.name if is_certainly_invalid(file, argument, corruption) else None
        results.append((f"{COMMANDS[name]} with {file} {corruption}", outcome, expected_name))
    check_outcomes(results)


@pytest.mark.parametrize(
    ("command", "pattern"),
    [
        ("vidsyn train dataset --out out --preset x-zeros.mp4", r"x-zeros\.mp4 .* size limit of 1 MB"),
        ("drivegaze build-maps log.tsv --out out --key x-zeros.mp4", r"x-zeros\.mp4 .* size limit"),
        ("vidsyn-eval fvd clips --real clips --feature-weights x-zeros.mp4", r"x-zeros\.mp4 .* size limit"),
        ("vidsyn-eval afd edits --gaze dataset --detector-size 9000", r"\b8,?192\b"),
    ],
)
def test_cli_rejects_input_above_size_limit(workspace, command, pattern):
    outcome = workspace.run_command(command.split())
    assert outcome.status == 1 and re.search(pattern, outcome.output), outcome


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("vidsyn train dataset --out out --preset grounded --set video.frames=4", "--set model.pretrained=PATH"),
        ("vidsyn train dataset --out out --preset small --set video.frames=4", "--set (model.vae|clip.pretrained)="),
        ("vidsyn track still.mp4 --target car --out out/boxes.csv", "--tracker"),
        ("vidsyn-eval fvd clips --real clips", "--feature-weights"),
        ("vidsyn-eval tempc edits", "--clip-model ARCHITECTURE:FILE.safetensors"),
        ("vidsyn-eval afd edits --gaze dataset", "--detector"),
    ],
)
def test_missing_model_error_names_the_option_for_a_local_copy(workspace, command, option):
    outcome = workspace.run_command(command.split())
    assert outcome.status == 1 and outcome.is_handled and re.search(option, outcome.output), outcome


def test_error_does_not_attribute_a_positional_path_to_the_preceding_flag(workspace):
    outcome = workspace.run_command(["vidsyn", "n2a", "--preview", "missing", "--insert", "car", "--out", "out"])
    assert "Error: missing does not exist" in outcome.output, outcome
