"""After a full disk, an interrupt or a concurrent run, a command leaves no partial file and can be run again."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

from helpers.cli_harness import (
    CANNOT_MOUNT,
    COMMANDS,
    INTERRUPTED,
    MODIFIED_DATASETS,
    interrupt_at_write,
    limit_file_size,
    mount_read_only,
)

WRITING_COMMANDS = [name for name, command in COMMANDS.items() if " out" in command and name != "record"]
"""The output of `record` is not reproducible, so `test_record.py` injects these faults into that command."""
APPEND_ONLY_FILES = ("log.jsonl", "manifest.jsonl")


def check_recovery(workspace, name, inject_fault):
    """Run a command with a fault, check the files that it leaves, and check that a second run completes them."""
    expected, arguments = workspace.get_expected_output(name), COMMANDS[name].split()
    outcome, actual = workspace.run_command(arguments, inject_fault), workspace.read_output()
    assert outcome.is_handled, outcome
    assert outcome.status != 0 or actual == expected, "the exit status is 0, but the output is incomplete"
    for file in actual.keys() & expected.keys() - {"run.json"}:  # run.json is updated after each stage
        if file.endswith(APPEND_ONLY_FILES):  # lines may be in any order, and readers ignore a truncated last line
            assert set(actual[file].split(b"\n")[:-1]) <= set(expected[file].split(b"\n")), file
        else:
            assert actual[file] == expected[file], file
    assert workspace.start_command(arguments)().status == 0 and workspace.read_output() == expected
    return outcome


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_cli_recovers_from_full_disk(workspace, sample_cases, name):
    sizes = sorted(map(len, workspace.get_expected_output(name).values()))
    for max_bytes in [sizes[-1] - 1, *sample_cases([0, sizes[0] - 1, sizes[len(sizes) // 2] - 1], 0)]:
        assert check_recovery(workspace, name, partial(limit_file_size, max_bytes)).status == 1


@pytest.mark.parametrize("output_mode", ["writable", "read-only", "full"])
def test_cli_reads_inputs_from_read_only_disk(workspace, sample_cases, output_mode):
    """Shared datasets are often read-only. A command fails only if it cannot write its output."""
    failures = {}
    for name in sample_cases(COMMANDS, 3):
        outcome = workspace.run_command(COMMANDS[name].split(), partial(mount_read_only, output_mode))
        if outcome.status == CANNOT_MOUNT:
            pytest.skip("mounting a file system requires Linux and root")
        modifies_input = name in MODIFIED_DATASETS
        should_fail = modifies_input or (name in (*WRITING_COMMANDS, "record") and output_mode != "writable")
        error_pattern = (
            "disk is full|No space|Free some space|free disk space|MB free"
            if output_mode == "full" and not modifies_input
            else "Read-only"
        )
        has_expected_message = not should_fail or re.search(error_pattern, outcome.output)
        if not outcome.is_handled or outcome.status != should_fail or not has_expected_message:
            failures[name] = outcome
    assert not failures


@pytest.mark.parametrize("name", WRITING_COMMANDS)
def test_cli_recovers_from_interrupt(workspace, sample_cases, name):
    # Each output file raises an "os.rename" audit event, and also an "open" event unless FFmpeg or Arrow opens it.
    has_open_events = name not in ("overlay", "aoi", "events")
    min_event_count = min(len(workspace.get_expected_output(name)), 30) + has_open_events
    for write_index in sample_cases(range(min_event_count), 1):
        assert check_recovery(workspace, name, partial(interrupt_at_write, write_index)).status == INTERRUPTED


def test_concurrent_runs_do_not_corrupt_output(workspace, sample_cases):
    for name in sample_cases(WRITING_COMMANDS, 2):
        expected = workspace.get_expected_output(name)
        shutil.rmtree(workspace.output_directory, ignore_errors=True)
        outcomes = [wait() for wait in [workspace.start_command(COMMANDS[name].split()) for _ in range(2)]]
        assert all(outcome.status == 0 or "is writing to" in outcome.output for outcome in outcomes), outcomes
        assert workspace.read_output() == expected, name


@pytest.mark.parametrize("phase", ["importing", "starting workers"])
def test_interrupt_during_startup_prints_nothing(tmp_path, phase):
    """The signal goes to the process group, as Ctrl-C does in a terminal."""
    command = [sys.executable, "-m", "drivegaze", "demo", tmp_path, "--clips", "40", "--workers", "2"]
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with psutil.Popen(command, stderr=subprocess.PIPE, start_new_session=True, preexec_fn=reset_sigint) as process:

        def has_reached_phase():
            if phase == "importing":
                return any("numpy" in mapping.path for mapping in process.memory_maps())
            workers = (child for child in process.children() if "LokyProcess" in " ".join(child.cmdline()))
            return any(sum(worker.cpu_times()[:2]) > 0.05 for worker in workers)

        while process.poll() is None and not has_reached_phase():
            time.sleep(0.002)
        os.killpg(process.pid, signal.SIGINT)
        assert (process.communicate()[1].decode(), process.returncode) == ("", INTERRUPTED)
