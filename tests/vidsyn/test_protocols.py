"""The request lists of the paper's experiments, and the real windows that are written with their videos."""

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import drivegaze
import vidsyn
from drivegaze import InputError
from drivegaze.formats.prompts import SWAP_GROUPS, find_entities, get_collision_clause
from drivegaze.importers import import_dataset
from drivegaze.video import read_frames, read_metadata
from helpers.studies import decode_frame_indices, write_indexed_video
from vidsyn.cli import app


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Three accidents and one normal clip at 60 fps, whose frames encode their indices."""
    directory = tmp_path_factory.mktemp("numbered")
    for name in ("a", "b", "early", "normal"):
        write_indexed_video(directory / f"clips/{name}.mp4", 70, 60 if name == "normal" else 30)
    (directory / "clips/captions.csv").write_text(
        "video,abnormal_frame,collision_frame,cause,collision\n"
        "a,40,50,=1+1,ego-car hits a car\nb,20,60,,ego-car hits a pedestrian\nearly,2,30,,car hits truck\n"
    )
    import_dataset("videos", directory / "clips", directory / "dataset", workers=1)
    return directory / "dataset"


def build_table(task, path, **options):
    return pd.read_csv(vidsyn.protocol_table(task, path, **options), dtype={"clip_id": str})


def test_edits_match_protocol_table_and_include_real_windows(dataset, trained, tmp_path):
    command = ["edit", str(trained), str(dataset), "--protocol", "--seed", "3", "--out", str(tmp_path / "list.csv")]
    CliRunner().invoke(app, [*command, "--list"], catch_exceptions=False)
    requests = pd.read_csv(tmp_path / "list.csv")
    assert requests.group.value_counts().to_dict() == dict.fromkeys(["P2V", "V2P", "V2M", "V2C", "V2T"], 500)
    assert set(requests.query("group == 'V2T'").clip_id) == {"a"} and not requests.prompt.str.startswith("=").any()
    assert set(requests.query("clip_id == 'a'").start_frame + 3) == set(range(40, 54))

    options = {"protocol": True, "seed": 3, "limit": 5, "steps": 1}
    entries = vidsyn.edit(trained, dataset, output_directory := tmp_path / "out", **options)
    assert [
        (entry.video, entry.prompt, entry.clip_id, entry.source_frames[0], entry.group, entry.seed) for entry in entries
    ] == [
        (row.video, row.prompt.strip(), row.clip_id, row.start_frame, row.group, row.seed)
        for row in requests[:5].itertuples()
    ]
    assert {(entry.protocol, entry.editor) for entry in entries} == {("edit-seed3", "noise")}
    (output_directory / "real/0002.mp4").unlink()
    assert vidsyn.edit(trained, dataset, output_directory, **options) == entries
    for entry in entries:
        real = read_frames(output_directory / "real" / entry.video)
        assert (
            decode_frame_indices(real) == entry.source_frames
            and real.shape == read_frames(output_directory / entry.video).shape
        )
        assert "comment" not in read_metadata(output_directory / "real" / entry.video)

    from_table = vidsyn.edit(trained, dataset, tmp_path / "b", prompts=tmp_path / "list.csv", seed=3, limit=2, steps=1)
    assert from_table == [entry.model_copy(update={"protocol": None}) for entry in entries[:2]]
    with pytest.raises(InputError, match="exists with different contents"):
        vidsyn.protocol_table("edit", tmp_path / "list.csv", source=dataset, seed=4, frames=4)


def test_real_window_size_matches_editor_output(dataset, trained, tmp_path):
    for editor in ("noise", "invert", "local"):
        (entry,) = vidsyn.edit(trained, dataset, tmp_path / editor, protocol=True, limit=1, steps=1, editor=editor)
    noise, invert, local = (tmp_path / editor / "real" / entry.video for editor in ("noise", "invert", "local"))
    assert noise.read_bytes() == invert.read_bytes() and decode_frame_indices(read_frames(local)) == entry.source_frames
    generated, source = read_frames(tmp_path / "local" / entry.video), read_frames(entry.source, entry.source_frames)
    assert read_frames(local).shape == generated.shape == source.shape != read_frames(noise).shape


def test_n2a_windows_precede_accident(dataset, trained, tmp_path, capsys):
    entries = vidsyn.n2a(trained, dataset, tmp_path / "out", prompt="a crash", steps=1)
    assert {entry.clip_id: entry.source_frames[-1] for entry in entries} == {"a": 39, "b": 19, "normal": 69}
    assert "early (only 2 frames precede its accident" in capsys.readouterr().err
    requests = build_table("n2a", tmp_path / "list.csv", source=dataset)
    windows = list(zip(requests.clip_id, requests.start_frame, strict=True))
    assert len(windows) == 2000 and sorted(windows[:3]) == [("a", 24), ("b", 4), ("normal", 39)]
    assert set(windows) - set(windows[:3]) == {("a", 8), ("normal", 7)} and requests.prompt.nunique() == 3
    long_requests = build_table("n2a", tmp_path / "longer.csv", source=dataset, frames=25)
    assert set(zip(long_requests.clip_id, long_requests.start_frame, strict=True)) == {
        ("a", 15),
        ("a", 0),
        ("normal", 21),
        ("normal", 0),
    }


def test_t2v_real_window_ends_at_prompted_collision(dataset, trained, tmp_path):
    entries = vidsyn.t2v(trained, tmp_path, prompts=dataset, protocol=True, limit=3, steps=1)
    last_frames = {
        entry.prompt: decode_frame_indices(read_frames(tmp_path / "real" / entry.video))[-1] for entry in entries
    }
    assert last_frames == {clip.prompt: clip.collision_frame for clip in drivegaze.open(dataset) if clip.prompt}
    assert {entry.source for entry in entries} == {None}


def test_protocol_tables_from_dada_annotations(samples, tmp_path):
    import_dataset("mmau", samples / "driving/restricted/mmau", mmau := tmp_path / "mmau")
    clips = drivegaze.open(mmau).clips.set_index("clip_id")
    edits = build_table("edit", tmp_path / "edits.csv", source=mmau).join(
        clips.drop(columns=["entity", "video"]), "clip_id"
    )
    assert edits.group.tolist() == list(SWAP_GROUPS) * 500 and set(edits.source) == {"DADA"}
    assert (edits.start_frame + 15 - edits.collision_frame.clip(15)).between(-12, 3).all()
    assert np.mean(edits.start_frame + 15 == edits.collision_frame) > 0.5 and edits.clip_id.nunique() > 1500
    assert not edits.duplicated(["clip_id", "start_frame", "prompt"]).any()
    for row in edits.itertuples():
        old_entities, new_entities = (
            find_entities(get_collision_clause(prompt)) for prompt in (row.source_prompt, row.prompt)
        )
        old, new = SWAP_GROUPS[row.group]
        assert old in old_entities and new not in old_entities and new in new_entities and row.entity == new
    first, same, other = (
        build_table("t2v", tmp_path / f"{index}.csv", prompts=mmau, seed=index // 2) for index in range(3)
    )
    assert len(first) == 500 and first.equals(same) and (first.prompt != other.prompt).mean() > 0.9
