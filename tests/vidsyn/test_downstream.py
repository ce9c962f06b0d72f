"""The output of `vidsyn n2a` is valid input for the pair importer and for the difference maps."""

import pytest

import drivegaze
import vidsyn
from drivegaze.importers import import_dataset
from vidsyn_eval import score_differences


@pytest.mark.parametrize(("box", "size"), [(None, (32, 48)), ("0.5,0.5,1,1", (48, 64))])
def test_n2a_output_imports_as_pairs_and_yields_difference_maps(trained, study, tmp_path, box, size):
    vidsyn.n2a(trained, study / "dataset", generated := tmp_path / "made", split="all", limit=2, box=box, device="cpu")
    import_dataset("n2a", generated, tmp_path / "pairs", annotations=study / "dataset", workers=1, unverified=True)
    summaries = [(clip.split, clip.collision_frame, clip.frames().shape) for clip in drivegaze.open(tmp_path / "pairs")]
    assert summaries == [
        (split, collision_frame, (4, *size, 3)) for split in ("test", "train") for collision_frame in (3, None)
    ]
    (tmp_path / "boxes.csv").write_text("x0,y0,x1,y1\n0.5,0.5,1,1\n")
    mass = score_differences(generated, boxes=tmp_path / "boxes.csv")["entity_mass"].value
    assert mass > 80 if box else mass < 40
