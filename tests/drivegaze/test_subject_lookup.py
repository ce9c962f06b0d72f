"""Selecting subjects by participant name in `export` and `overlay`. All gaze is synthetic."""

import shutil

import pytest
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError
from drivegaze.builder.subject_lookup import resolve_subjects
from drivegaze.cli import app
from drivegaze.export import export_maps
from drivegaze.report import write_overlay
from helpers.studies import make_fixed_gaze, read_file_contents, write_log


def build_dataset(directory, names, **options):
    """Build one clip with a different gaze position for each of `names`, which receive codes in sorted order."""
    for index, name in enumerate(names):
        stimuli = [("a", 0.2, make_fixed_gaze(400 + 500 * index, 500))]
        write_log(directory / f"logs/{index}.tsv", stimuli, subject=name, media=(160, 90))
    drivegaze.build_maps(directory / "logs", directory / "dataset", maps=False, workers=1, **options)
    return directory / "dataset"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_dataset(tmp_path_factory.mktemp("subjects"), ["Amelia", "Bernhard", "Zo\u00eb"]).parent


@pytest.fixture
def dataset(template, tmp_path):
    return shutil.copytree(template, tmp_path / "study") / "dataset"


def test_names_in_any_case_and_codes_can_be_mixed(dataset):
    opened = drivegaze.open(dataset)
    assert resolve_subjects(opened, ["ZOE\u0308", "S001", "amelia"], None) == ["S001", "S003"]
    assert resolve_subjects(opened, "Bernhard", None) == ["S002"]
    assert resolve_subjects(opened, None, None) is None


@pytest.mark.parametrize("command", [["export"], ["overlay", "a"]])
def test_cli_writes_same_files_for_name_and_code(dataset, tmp_path, command):
    key = dataset.with_name("dataset.subjects.json").rename(tmp_path / "private.json")
    selections = {"name": ["Bernhard", "--key", str(key)], "code": ["S002"], "other": ["S001"]}
    for label, selection in selections.items():
        arguments = [command[0], str(dataset), *command[1:], "--out", str(tmp_path / label), "--subject", *selection]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0 and "Bernhard" not in result.output
    files = read_file_contents(tmp_path / "name")
    assert files == read_file_contents(tmp_path / "code") != read_file_contents(tmp_path / "other")
    assert not any(b"Bernhard" in path.encode() + data for path, data in files.items())


def test_unknown_or_removed_name_is_rejected_without_listing_names(dataset, tmp_path):
    drivegaze.remove_recordings(dataset, "S001", workers=1)
    for name in ("Amelia", "Nobody"):
        with pytest.raises(InputError, match=f"no subject {name}. Available subjects: S002, S003") as error:
            export_maps(dataset, tmp_path / "out", subjects=[name])
        assert "Bernhard" not in str(error.value) and not (tmp_path / "out").exists()
    assert resolve_subjects(drivegaze.open(dataset), ["Bernhard"], None) == ["S002"]


def test_names_require_the_key_of_this_dataset_but_codes_do_not(dataset, tmp_path):
    key, opened = dataset.with_name("dataset.subjects.json"), drivegaze.open(dataset)
    key.unlink()
    with pytest.raises(InputError, match=r"dataset\.subjects\.json is not a file.*--key"):
        write_overlay(dataset, "a", tmp_path / "a.mp4", subjects=["Amelia"])
    assert resolve_subjects(opened, ["S001"], None) == ["S001"]
    other_key = build_dataset(tmp_path / "other", ["Bernhard"]).with_name(key.name)
    with pytest.raises(InputError, match="another dataset's key"):
        resolve_subjects(opened, ["Bernhard"], other_key)
    key.write_text("not JSON")
    with pytest.raises(InputError, match="not a subject key"):
        resolve_subjects(opened, ["Amelia"], None)
    assert resolve_subjects(opened, ["S001"], None) == ["S001"]


def test_code_takes_precedence_over_equal_name_with_a_warning(tmp_path, capsys):
    opened = drivegaze.open(build_dataset(tmp_path, ["S002", "S007"]))
    assert resolve_subjects(opened, ["S007"], None) == ["S002"] and "subject code" not in capsys.readouterr().err
    assert resolve_subjects(opened, ["S002"], None) == ["S002"]
    assert "S002 is used as a subject code" in capsys.readouterr().err


def test_dataset_that_stores_names_needs_no_key(tmp_path):
    opened = drivegaze.open(build_dataset(tmp_path, ["Amelia"], keep_names=True))
    assert resolve_subjects(opened, ["Amelia"], None) == ["Amelia"]
    with pytest.raises(InputError, match=r"no subject S001\. Available subjects: Amelia\.$"):
        resolve_subjects(opened, ["S001"], None)
