"""Named splits, and `drivegaze split`."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import drivegaze
from drivegaze import InputError
from drivegaze.cli import app
from drivegaze.dataset.splitting import _allocate_quotas
from drivegaze.export import export_maps
from drivegaze.importers import import_dataset
from drivegaze.packs import Pack, write_pack
from drivegaze.validation import validate
from helpers.import_fixtures import write_numbered_images
from helpers.studies import make_fixed_gaze, read_file_contents, write_log
from helpers.video_fixtures import make_panning_frames

ACCIDENT_TYPES = ["rear-end"] * 20 + ["pedestrian"] * 10 + [f"rare {index}" for index in range(10)]


def build_clips(directory, indices):
    log = write_log(
        directory / "log.tsv", [(f"c{index:02}", 0.1, make_fixed_gaze(5, 5)) for index in indices], rate_hz=60
    )
    rows = [f"c{index:02},{ACCIDENT_TYPES[index % 40]}" for index in indices]
    (annotations := directory / "annotations.csv").write_text("\n".join(["clip_id,accident_type", *rows]))
    drivegaze.build_maps(log, directory / "dataset", annotations=annotations, maps=False, keep_names=True, workers=1)
    return directory / "dataset"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    return build_clips(tmp_path_factory.mktemp("unsplit"), range(40))


@pytest.fixture
def dataset(template, tmp_path):
    return shutil.copytree(template, tmp_path / "dataset")


def read_splits(path):
    return {clip.clip_id: clip.split for clip in drivegaze.open(path)}


@pytest.mark.parametrize("split", ["train", "test", "tset"])
def test_named_split_is_an_error_without_splits(template, tmp_path, split):
    opened = drivegaze.open(template)
    with pytest.raises(InputError, match=r"has no splits.*drivegaze split"):
        opened.select(split)
    with pytest.raises(InputError, match="drivegaze split"):
        export_maps(template, tmp_path / "maps", split=split)
    assert not opened.has_splits and len(opened.select("all")) == len(opened.select(None)) == 40


def test_split_is_stratified_seeded_and_changes_nothing_else(dataset, template, tmp_path):
    result = CliRunner().invoke(app, ["split", str(dataset)])
    assert "now has 8 test, 28 train, 4 val" in result.output
    opened, splits = drivegaze.open(dataset), read_splits(dataset)
    assert opened.has_splits and len(opened.select("TEST")) == 8
    counts = Counter((clip.record.accident_type.split()[0], clip.split) for clip in opened)
    for accident_type, expected in {"rear-end": [14, 2, 4], "pedestrian": [7, 1, 2], "rare": [7, 1, 2]}.items():
        assert [counts[accident_type, split] for split in ("train", "val", "test")] == expected
    changed = {name for name, data in read_file_contents(dataset).items() if read_file_contents(template)[name] != data}
    assert changed == {"clips.parquet", "dataset.json"} and validate(dataset, workers=1).valid
    with pytest.raises(InputError, match=r"'tset'.*test, train, val.*drivegaze split"):
        opened.select("tset")
    with pytest.raises(InputError, match="--overwrite"):
        drivegaze.split_dataset(dataset)
    assert drivegaze.split_dataset(dataset, seed=1, overwrite=True).assigned != splits
    assert drivegaze.split_dataset(dataset, overwrite=True).assigned == splits


def test_added_clips_are_split_without_reassigning_existing_ones(dataset, tmp_path):
    earlier = drivegaze.split_dataset(dataset).assigned
    build_clips(tmp_path, range(40, 50))
    summary = drivegaze.split_dataset(dataset, seed=5)
    assert read_splits(dataset) == earlier | summary.assigned and len(summary.assigned) == 10
    assert summary.clip_counts == {"train": 35, "val": 5, "test": 10}


def test_clips_that_share_footage_share_a_split(tmp_path):
    for index in range(12):  # three identical copies of each of four clips
        write_numbered_images(tmp_path / f"clips/{index:02}", make_panning_frames(2, index % 4), 1, 4, ".png")
    import_dataset("videos", tmp_path / "clips", dataset := tmp_path / "dataset", workers=1)
    clips = pq.read_table(dataset / "clips.parquet")
    source_clips = pa.array(["source", "source", *[None] * 10])
    pq.write_table(clips.append_column("source_clip", source_clips), dataset / "clips.parquet")
    splits = list(drivegaze.split_dataset(dataset).assigned.values())
    assert splits == splits[:4] * 3 and splits[0] == splits[1] and set(splits) == {"train", "val", "test"}
    assert drivegaze.open(dataset).clips.source_clip.count() == 2


def test_pack_gains_the_split_without_writing_its_shards_again(dataset, tmp_path):
    write_pack(dataset, tmp_path / "pack", (8, 8), workers=1)
    with pytest.raises(InputError, match=r"drivegaze split.*pack"):
        Pack(tmp_path / "pack").select("train")
    drivegaze.split_dataset(dataset)
    summary = write_pack(dataset, tmp_path / "pack", workers=1)
    assert summary.reused_shard_count == summary.shard_count and len(Pack(tmp_path / "pack").select("test")) == 8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": 20}, "--test"),
        ({"val": float("nan")}, "--val"),
        ({"val": 0.5, "test": 0.5}, "must sum"),
        ({"val": 0, "test": 0}, "must sum"),
        ({"seed": -1}, "--seed"),
    ],
)
def test_invalid_options_are_rejected(template, options, message):
    with pytest.raises(InputError, match=message):
        drivegaze.split_dataset(template, **options)


def test_too_few_clips_is_an_error(tmp_path):
    dataset = build_clips(tmp_path, range(2))
    with pytest.raises(InputError, match="would be empty"):
        drivegaze.split_dataset(dataset)
    assert drivegaze.split_dataset(dataset, val=0).clip_counts == {"train": 1, "test": 1}


@given(st.lists(st.integers(1, 40), min_size=3, max_size=30), st.floats(0.01, 0.4), st.floats(0.01, 0.4))
def test_quotas_match_the_fractions_per_stratum_and_overall(stratum_sizes, val, test):
    fractions = np.array([1 - val - test, val, test])
    quotas = _allocate_quotas(stratum_sizes, np.zeros(3, int), fractions)
    assert quotas.sum(axis=1).tolist() == stratum_sizes and quotas.min() >= 0 and quotas.sum(axis=0).all()
    if (sum(stratum_sizes) * fractions >= 2).all():  # otherwise a clip is moved so that no split is empty
        assert np.abs(quotas - np.outer(stratum_sizes, fractions)).max() < 1
        assert np.abs(quotas.sum(axis=0) - sum(stratum_sizes) * fractions).max() < 2
