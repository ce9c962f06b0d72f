"""Tests of `drivegaze inspect` on one file, several files and directories."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from drivegaze.utils.commands import run_app
from helpers import log_files
from helpers.studies import write_table


@pytest.fixture
def run_inspect(tmp_path, monkeypatch, capsys):
    """A function that runs the command in `tmp_path`, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["drivegaze", "inspect", *arguments])
        with pytest.raises(SystemExit) as exception_info:
            run_app("drivegaze.cli")
        return exception_info.value.code, *capsys.readouterr()

    return run_command


def test_single_file_is_printed_as_json_or_escaped_text(run_inspect):
    write_table(Path("log.csv"), log_files.make_custom_table().assign(who="A\x1b[2J"))
    mapping = [f"--column={role}={header}" for role, header in log_files.COLUMNS.items()]
    (summary,) = json.loads(run_inspect("log.csv", "--json", *mapping)[1])
    valid_count = int(np.isfinite(log_files.make_gaze_trace()[1]).sum())
    assert [summary[key] for key in ("samples", "valid_samples", "rate_hz", "stimuli")] == [
        200,
        valid_count,
        250,
        ["a"],
    ]
    assert [option.split(":")[0] for option in summary["needs"]] == ["--screen"]
    status, stdout, _ = run_inspect("log.csv", "--screen=1920x1080", *mapping)
    assert status == 0 and stdout.startswith("subject    A\\x1b[2J\n") and "needs" not in stdout
    status, stdout, stderr = run_inspect("log.csv", "--json")
    assert (status, stdout, stderr.count("\n"), "--column" in stderr) == (1, "", 1, True)


def test_unreadable_files_do_not_hide_readable_ones(run_inspect):
    write_table(Path("a.tsv"), log_files.make_pro_lab_table())
    Path("b.asc").write_text(log_files.make_eyelink_text().replace("\n1008\t", "\n1008\t#"))
    Path("c.asc").write_text(log_files.make_eyelink_text())
    Path("empty").mkdir()
    sources = ("a.tsv", "b.asc", "missing.tsv", "empty", "c.asc")
    status, stdout, stderr = run_inspect(*sources)
    assert status == 1
    assert [block.splitlines()[0] for block in stdout.split("\n\n")] == ["path       a.tsv", "path       c.asc"]
    assert "b.asc, line 8" in stderr and "missing.tsv is not a file" in stderr and "empty " in stderr
    status, stdout, _ = run_inspect(*sources, "--json")
    assert (status, [summary["path"] for summary in json.loads(stdout)]) == (1, ["a.tsv", "c.asc"])


def test_directory_is_searched_recursively_and_non_logs_are_skipped(run_inspect):
    write_table(Path("logs/day1/P01_road.csv"), log_files.make_sdk_table())
    Path("logs/notes.txt").write_text("Ada was tired.\n")
    status, stdout, stderr = run_inspect("logs", "--json")
    assert status == 0 and "Skipped a file" in stderr and "notes.txt" in stderr
    assert json.loads(stdout)[0]["needs"][0].startswith("--onsets or --starts-with-video:")
    (summary,) = json.loads(run_inspect("logs", "--json", "--starts-with-video={subject}_{stimulus}")[1])
    assert (Path(summary["path"]).name, summary["subject"], summary["stimuli"]) == ("P01_road.csv", "P01", ["road"])
    Path("logs/day1/P01_road.csv").unlink()
    status, _, stderr = run_inspect("logs")
    assert status == 1 and "no file is a supported log" in stderr
