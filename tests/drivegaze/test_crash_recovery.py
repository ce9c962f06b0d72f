"""A build that is killed or fills the disk at any step leaves a complete dataset, and the next build recovers."""

import errno
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from drivegaze import InputError, build_maps
from drivegaze.builder import remove_recordings
from helpers.studies import make_random_gaze, read_file_contents, read_snapshot, write_log

_callbacks = []


def _handle_audit_event(event, arguments):
    is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if _callbacks and (is_write or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir")):
        callback = _callbacks.pop()  # so that the callback's file operations do not trigger it recursively
        try:
            callback(event)
        finally:
            _callbacks.append(callback)


sys.addaudithook(_handle_audit_event)


@contextmanager
def call_before_writes(callback):
    """Call `callback` with the audit event's name before each change to the file system."""
    _callbacks.append(callback)
    try:
        yield
    finally:
        _callbacks.clear()


def build_dataset(directory):
    build_maps("logs", f"{directory}/out", workers=1, exclude="S002")


def remove_subject(directory):
    remove_recordings(f"{directory}/out", "S001", workers=1)


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: None)  # flushing is slow, and only matters after a power failure
    for index, names in enumerate(["ab", "ab", "bc"]):
        stimuli = [(name, 0.06, make_random_gaze(index)) for name in names]
        write_log(Path(f"logs/{index}.tsv"), stimuli, subject=f"Name{index}", media=(64, 36))


def prepare_job(job):
    """Create the directory `before`. Return the job's function, the two valid snapshots, and the expected files."""
    Path("before").mkdir()
    if job != "first":
        build_maps("logs" if job == "remove" else "logs/0.tsv", "before/out")
    run_job = remove_subject if job == "remove" else build_dataset
    shutil.copytree("before", "after")
    run_job("after")
    return run_job, [read_optional_snapshot("before"), read_optional_snapshot("after")], read_file_contents("after/out")


def read_optional_snapshot(directory):
    return read_snapshot(f"{directory}/out") if Path(directory, "out/dataset.json").exists() else None


def is_new_state(directory, seen_states):
    """Add the tree below `directory` to `seen_states`, and return whether it is new. Equal trees recover equally."""
    paths = Path(directory).rglob("*")
    state = frozenset((path.relative_to(directory), path.read_bytes() if path.is_file() else None) for path in paths)
    is_new = state not in seen_states
    seen_states.add(state)
    return is_new


def retry_job(run_job, directory):
    try:
        run_job(directory)
    except InputError as error:  # a removal that was committed has nothing left to remove
        assert run_job is remove_subject and "no subject" in str(error)


@pytest.mark.parametrize("job", ["first", "add", "remove"])
def test_state_before_any_write_is_consistent_and_resumable(job):
    run_job, valid_snapshots, expected = prepare_job(job)
    shutil.copytree("before", "live")
    states, seen_states = [], set()

    def copy_new_state(_):
        if is_new_state("live", seen_states):
            states.append(shutil.copytree("live", f"state{len(states)}"))

    with call_before_writes(copy_new_state):
        run_job("live")
    outcomes = set()
    for directory in states:
        outcomes.add(valid_snapshots.index(read_optional_snapshot(directory)))
        retry_job(run_job, directory)
        assert read_file_contents(f"{directory}/out") == expected
    assert outcomes == {0, 1}


def test_build_recovers_from_a_full_disk_at_any_write():
    run_job, valid_snapshots, expected = prepare_job("add")
    seen_states = set()
    for write_limit in range(1000):
        directory, remaining_writes = shutil.copytree("before", f"limit{write_limit}"), iter(range(write_limit))

        def raise_when_full(event, remaining_writes=remaining_writes):
            if event not in ("os.remove", "os.rmdir") and next(remaining_writes, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        try:
            with call_before_writes(raise_when_full):
                run_job(directory)
            break
        except OSError:
            if not is_new_state(directory, seen_states):
                continue
        assert read_optional_snapshot(directory) in valid_snapshots
        run_job(directory)
        assert read_file_contents(f"{directory}/out") == expected
    assert 20 < write_limit < 999


def test_build_recovers_from_being_killed_while_rendering():
    write_log(Path("logs/long.tsv"), [(name, 12, make_random_gaze(9)) for name in "xyz"], subject="Z", media=(320, 180))
    _, valid_snapshots, expected = prepare_job("add")
    arguments = ["build-maps", "logs", "--out", "before/out", "--exclude", "S002"]
    with subprocess.Popen([sys.executable, "-m", "drivegaze", *arguments]) as process:
        while process.poll() is None and not any(Path("before/out").glob(".*/maps/*/000100.png")):
            time.sleep(0.002)
        process.kill()
    assert read_optional_snapshot("before") in valid_snapshots
    build_dataset("before")
    assert read_file_contents("before/out") == expected
