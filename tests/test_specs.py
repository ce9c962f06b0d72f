"""The file formats in data_specs/, and the settings, commands and links in the manual, match the code."""

import re
import shlex
from dataclasses import fields
from importlib import import_module
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import tomllib
import typer
from packaging.requirements import Requirement

import drivegaze
from drivegaze.builder.pseudonyms import SubjectKey
from drivegaze.dataset import playlists, schema
from drivegaze.formats.manifest import GeneratedVideo
from drivegaze.logs import tobii_pro_lab_columns
from drivegaze.study.planning.schedule import SCHEDULE_COLUMNS
from vidsyn.runs import RunRecord
from vidsyn.settings import load_preset, parse_assignment

ROOT = Path(__file__).parents[1]


def read_page(path, heading=None):
    """Return the text of a Markdown file, or of its section `heading`."""
    text = (ROOT / path).read_text(encoding="utf-8")
    return text.split(f"## {heading}\n")[1].split("\n## ")[0] if heading else text


def extract_table_keys(text):
    """Return the backquoted names in the first cell of each table row."""
    return [name for cell in re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE) for name in re.findall("`(.*?)`", cell)]


def read_example(spec_name):
    """Return the first code block of a page in data_specs/."""
    return re.search(r"```\w+\n(.*?)```", read_page(f"data_specs/{spec_name}.md"), re.DOTALL)[1]


@pytest.fixture(scope="module")
def example_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("examples")
    for name in ("prolab-export", "playlists", "annotations"):
        (directory / name).write_text(read_example(name), encoding="utf-8")
    tables = {name: directory / name for name in ("playlists", "annotations")}
    drivegaze.build_maps(directory / "prolab-export", directory / "dataset", maps=False, **tables)
    return drivegaze.open(directory / "dataset")


def test_example_tables_build_expected_dataset(example_dataset):
    first, second = example_dataset
    assert (first.num_frames, first.collision_frame, first.points().time_us.tolist()) == (90, 71, [2000, 10_000])
    assert (second.num_frames, second.fps, second.width, second.split) == (20, 10, 1440, "test")


@pytest.mark.parametrize("name", ["clips.parquet", "frames.parquet", "gaze/", "recordings.parquet"])
def test_dataset_tables_have_documented_columns(example_dataset, name):
    table_schema = pq.read_table(example_dataset.path / name).schema
    expected = re.findall(r"^\| `(\w+)` \| (\w+) \|", read_page("data_specs/dataset.md", name), re.MULTILINE)
    columns = [column for column in table_schema if column.name not in schema.ANNOTATIONS.names]
    assert [(column.name, str(column.type).split("<")[0]) for column in columns] == expected


@pytest.mark.parametrize(
    ("path", "heading", "expected"),
    [
        ("data_specs/playlists.md", None, [*playlists.REQUIRED_PLAYLIST_COLUMNS, *playlists.OPTIONAL_PLAYLIST_COLUMNS]),
        ("data_specs/annotations.md", None, ["clip_id", *schema.ANNOTATIONS.names]),
        (
            "data_specs/dataset.md",
            "dataset.json",
            ["format", *(field.name for field in fields(schema.DatasetMetadata))],
        ),
        ("data_specs/manifest.md", None, list(GeneratedVideo.model_fields)),
        ("data_specs/run.md", "run.json", list(RunRecord.model_fields)),
        ("data_specs/schedule.md", None, list(SCHEDULE_COLUMNS)),
    ],
)
def test_documented_keys_match_code(path, heading, expected):
    assert extract_table_keys(read_page(path, heading)) == expected


def test_every_setting_is_documented():
    sections = "".join(read_page(f"docs/{name}.md", "Settings") for name in ("training", "generating"))
    assert set(extract_table_keys(sections)) == {
        *load_preset("paper").to_flat_dict(),
        "model.denoiser",
        "model.scheduler",
    }


def test_manifest_subject_key_and_header_examples_are_parsed(tmp_path):
    assert GeneratedVideo.model_validate_json(read_example("manifest")).source_frames == [16, 17, 18, 19]
    (tmp_path / "key.json").write_text(read_example("dataset"))
    assert SubjectKey(tmp_path / "key.json", []).assign_codes("P01", "Recording2") == ("S001", "S001-R2")
    assert all(map(tobii_pro_lab_columns.parse_header, extract_table_keys(read_page("data_specs/prolab-export.md"))))


def test_workspace_dependencies_are_pinned_to_local_versions():
    """Public indexes reject local versions, so no unrelated package of the same name can be installed."""
    paths = [ROOT / "pyproject.toml", *ROOT.glob("packages/*/pyproject.toml")]
    workspace, *packages = (tomllib.loads(path.read_text(encoding="utf-8"))["project"] for path in paths)
    versions = {package["name"]: package["version"] for package in packages}
    requirements = [Requirement(line) for project in (workspace, *packages) for line in project["dependencies"]]
    pins = [(str(item.specifier), versions[item.name]) for item in requirements if item.name in versions]
    assert len(pins) == 6 and all(pin == f"=={version}" and "+" in version for pin, version in pins)
    assert f"`{versions['drivegaze']}`" in read_page("docs/installing.md")


def test_manual_commands_have_valid_options_and_settings():
    pages = "".join(read_page(path) for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")))
    blocks = "".join(re.findall(r"```sh\n(.*?)```", pages, re.DOTALL)).replace("\\\n", "")
    lines = re.findall(r"(?:^|uv run |--no_python )((?:drivegaze|vidsyn|vidsyn-eval) .*)", blocks, re.MULTILINE)
    assert len(lines) > 40
    for line in lines:
        program, name, *arguments = shlex.split(line, comments=True)
        command = typer.main.get_command(import_module(f"{program.replace('-', '_')}.cli").app).commands[name]
        values = command.make_context(name, arguments).params
        for parameter in command.params:
            if "--set" in parameter.opts:
                load_preset("paper").apply_overrides(dict(map(parse_assignment, values[parameter.name] or ())))


def test_relative_links_have_existing_targets():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("data_specs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", path.read_text(encoding="utf-8")):
            assert (path.parent / target).exists(), f"{path.name} links to {target}"
