"""`GazeClips`: windows, filters, augmentation, and seeding across workers and ranks. All gaze is synthetic."""

import copy
import shutil
import sys

import numpy as np
import pytest

import drivegaze
from drivegaze import InputError
from drivegaze.dataset import shards
from drivegaze.importers import import_dataset
from helpers import dataset_fixtures
from helpers.dataset_fixtures import CLIP_SIZE, find_peak
from helpers.oracles import compute_reference_map
from helpers.studies import decode_frame_indices, make_indexed_frames
from helpers.video_fixtures import encode_video

torch = pytest.importorskip("torch")
from torch.utils.data import DataLoader, DistributedSampler  # noqa: E402

from drivegaze.torch import GazeClips  # noqa: E402
from drivegaze.torch.transforms import swap_left_and_right  # noqa: E402

SIZE = (45, 80)
# Since Python 3.14, the default start method is forkserver, whose workers spend seconds importing torch in each epoch.
FORKED_WORKER = {"num_workers": 1, "multiprocessing_context": "fork"} if sys.platform == "linux" else {}
pytestmark = pytest.mark.filterwarnings("ignore:.*fork", "ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return dataset_fixtures.build_gaze_dataset(tmp_path_factory.mktemp("built"))


@pytest.fixture(scope="module")
def precomputed_dataset(tmp_path_factory):
    return dataset_fixtures.write_precomputed_dataset(tmp_path_factory.mktemp("stored"))


def list_windows(clips):
    return [(item["clip_id"], item["frames"].tolist()) for item in clips]


def get_exclusion_reasons(clips):
    return {clip.clip_id: clip.reason for clip in clips.left_out}


@pytest.mark.parametrize("scale", ["peak", "density"])
def test_maps_match_the_definition_without_quantization(dataset, scale):
    item = GazeClips(dataset, 4, SIZE, scale=scale, clip_ids="fast", sigma_px=9, subjects="s002")[1]
    samples = drivegaze.open(dataset)["fast"].points().query("subject == 'S002'")
    for frame_index, actual in zip(item["frames"].tolist(), item["gaze"][:, 0].numpy(), strict=True):
        frame_samples = samples[samples.frame == frame_index]
        expected = compute_reference_map(frame_samples.x, frame_samples.y, CLIP_SIZE, 9, size=SIZE)
        expected /= expected.max() if scale == "peak" else expected.sum()
        assert np.abs(actual - expected).max() < 1e-5 * expected.max()


def test_clips_are_resampled_to_fps(dataset):
    def get_first_windows(fps, **options):
        clips = GazeClips(dataset, 5, SIZE, fps=fps, **options)
        for item in clips:
            assert decode_frame_indices(item["video"].permute(0, 2, 3, 1).numpy() * 255) == item["frames"].tolist()
        return dict(reversed(list_windows(clips))), len(clips)

    assert get_first_windows(10) == ({"a": [0, 3, 6, 9, 12], "fast": [0, 6, 12, 18, 24], "slow": [0, 1, 2, 3, 4]}, 6)
    assert get_first_windows(30)[0] == {"a": [0, 1, 2, 3, 4], "fast": [0, 2, 4, 6, 8], "slow": [0, 0, 0, 1, 1]}
    assert get_first_windows(25, stride=2)[0]["a"] == [0, 2, 4, 7, 9]


def test_random_windows_cover_every_start(dataset):
    clips = GazeClips(dataset, 8, SIZE, windows="random", per_clip=60, clip_ids="slow", video=False, seed=0)
    assert len(clips) == 60 and {frames[0] for _, frames in list_windows(clips)} == set(range(7))
    assert len(GazeClips(dataset, 8, SIZE, windows="random")) == len(GazeClips(dataset, 8, SIZE)) == 5 + 10 + 1


def test_collision_windows_end_at_the_requested_offset(dataset):
    def get_last_frames(**options):
        clips = GazeClips(dataset, 8, SIZE, windows="collision", per_clip=20, video=False, seed=0, **options)
        return {(clip_id, frames[-1]) for clip_id, frames in list_windows(clips)}, get_exclusion_reasons(clips)

    reasons = {"slow": "no collision frame"}
    assert get_last_frames() == ({("a", 30), ("a", 31), ("fast", 7)}, reasons)
    reasons |= {"fast": "no window fits round the collision"}
    assert get_last_frames(after_collision=-1) == ({("a", 29)}, reasons)
    assert get_last_frames(after_collision=(-2, 1), stride=2)[0] == {("a", 26), ("a", 28), ("a", 30), ("a", 32)}
    clips = GazeClips(dataset, 8, SIZE, windows="collision", per_clip=9, after_collision=(0, 4), fps=25, clip_ids="a")
    assert all(30 in frames for _, frames in list_windows(clips))


@pytest.mark.parametrize("subjects", [None, ["S002"]])
def test_skip_empty_drops_windows_whose_last_map_is_zero(dataset, precomputed_dataset, subjects):
    datasets, options = [dataset, precomputed_dataset], {"hop": 1, "subjects": subjects, "video": False}
    expected = list_windows(item for item in GazeClips(datasets, 3, SIZE, **options) if item["gaze"][-1].any())
    actual = list_windows(GazeClips(datasets, 3, SIZE, skip_empty=True, **options))
    assert actual == expected
    assert {frames[-1] for clip_id, frames in actual if clip_id == "a"} == set(range(2, 42)) - set(range(12, 24))


def test_time_window_shortens_a_gaze_gap(tmp_path):
    dataset = dataset_fixtures.build_gaze_dataset(tmp_path, window_ms=200)
    clips = GazeClips(dataset, 1, SIZE, skip_empty=True, clip_ids="a", video=False)
    assert {frames[0] for _, frames in list_windows(clips)} == set(range(42)) - set(range(15, 21))
    assert all(item["gaze"].max() == 1 for item in clips)


def test_crop_and_flip_keep_video_gaze_and_masks_aligned(precomputed_dataset):
    options, flips, corners = {"clip_ids": "pictures", "hop": 1, "skip_empty": True}, set(), set()
    originals = GazeClips(precomputed_dataset, 1, (90, 160), **options)
    augmented = GazeClips(precomputed_dataset, 1, (90, 160), crop=(50, 61), flip=0.5, seed=3, **options)
    for original, item in zip(originals, augmented, strict=True):
        top, left = item["crop_corner"].tolist()
        for key in ("video", "gaze", "fixations"):
            expected = original[key][..., top : top + 50, left : left + 61]
            assert torch.equal(item[key], expected.flip(-1) if item["flipped"] else expected)
        # The frames have a green dot at the gaze position.
        row, column = find_peak(item["gaze"][0, 0])
        assert item["video"][0, 1, row, column] - item["video"][0, 0, row, column] > 0.7
        flips.add(item["flipped"])
        corners.add((top, left))
    assert len(flips) == 2 and len(corners) > 10


def test_cropped_maps_are_normalized_or_zeroed_below_the_minimum_peak(precomputed_dataset):
    options = {"clip_ids": "pictures", "crop": (60, 100), "centre_crop": True}
    (item,) = GazeClips(precomputed_dataset, 20, CLIP_SIZE, scale="density", **options)
    assert item["crop_corner"].tolist() == [60, 110]
    expected = [
        float(dataset_fixtures.make_gaussian_map(index)[60:120, 110:210].max() >= 20 and index != 7)
        for index in range(20)
    ]
    assert item["gaze"].sum((1, 2, 3)).tolist() == pytest.approx(expected, abs=1e-5) and 0 < sum(expected) < 15
    assert GazeClips(precomputed_dataset, 20, CLIP_SIZE, **options)[0]["gaze"].amax((1, 2, 3)).tolist() == expected


def test_flip_swaps_left_and_right_in_the_prompt(dataset):
    prompt = GazeClips(dataset, 2, SIZE, flip=1.0)[0]["prompt"]
    assert prompt == "a cyclist comes from the right, resulting in that it hits the left door"
    swapped = swap_left_and_right("Left-hand, RIGHT, leftmost; turns\xa0left")
    assert swapped == "Right-hand, LEFT, rightmost; turns\xa0right"
    non_directional = "bright, upright, right-of-way, right after it left the road, space should be left"
    assert swap_left_and_right(non_directional) == non_directional


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"split": "Train"}, {"a", "fast"}),
        ({"split": ["train", "test"], "accident_type": 11}, {"a", "slow"}),
        ({"weather": "sunny"}, {"a"}),
        ({"weather": "rainy", "accident_type": ["43", 11], "subjects": ["S002"]}, {"fast"}),
    ],
)
def test_filters_select_clips(dataset, options, expected):
    assert {clip_id for clip_id, _ in list_windows(GazeClips(dataset, 14, SIZE, video=False, **options))} == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "val"}, "no split 'val'. Available values: test, train"),
        ({"weather": ["rainy", "hail"]}, "no weather 'hail'. Available values: Sunny, rainy"),
        ({"light": "night"}, "no light 'night'. Available values: none"),
        ({"subjects": ["P0"]}, "no subject 'P0'"),
        ({"subjects": []}, "is empty"),
        ({"weather": "sunny", "split": "test"}, "none matches all filters"),
        ({"num_frames": 100}, "too short"),
        ({"num_frames": "16"}, "`num_frames` must be an integer, got str"),
        ({"stride": 0}, "`stride` must be >= 1, got 0"),
        ({"size": 224.5}, "`size` must be a sequence or an integer or None, got float 224.5"),
        ({"crop": (225, 10)}, r"crop.*\(225, 10\)"),
        ({"flip": True}, "flip=0.5"),
        ({"scale": "sum"}, "`scale` must"),
        ({"windows": "all"}, "`windows` must"),
        ({"per_clip": 2}, "`per_clip` requires"),
        ({"after_collision": 0}, "`after_collision` requires"),
        ({"fps": 0}, "`fps` must"),
        ({"sigma_px": -1}, "sigma must"),
    ],
)
def test_constructor_rejects_invalid_arguments(dataset, options, message):
    with pytest.raises(InputError, match=message):
        GazeClips(dataset, **options)


def test_items_of_built_and_imported_datasets_collate(dataset, precomputed_dataset, capsys):
    datasets = [dataset, precomputed_dataset]
    with pytest.raises(InputError, match=r"stored has no splits.*drivegaze split"):
        GazeClips(datasets, 14, SIZE, split="train")
    clip_ids = ["a", "fast", "blind", "film", "pictures", "unseen"]
    clips = GazeClips(datasets, 14, SIZE, hop=99, clip_ids=clip_ids, uint8=True)
    (batch,) = DataLoader(clips, 4)
    assert batch["dataset"] == ["built", "built", "stored", "stored"]
    assert batch["clip_id"] == ["a", "fast", "film", "pictures"]
    assert batch["has_fixations"].tolist() == [True, True, False, True]
    assert batch["fixations"][3].sum() == 12 and not batch["fixations"][2].any()
    assert (batch["video"].shape, batch["video"].dtype) == ((4, 14, 3, *SIZE), torch.uint8)
    assert clips.left_out == [("stored", "blind", "no video"), ("stored", "unseen", "no gaze")]
    assert "no video: blind" in capsys.readouterr().err
    with pytest.raises(InputError, match="`sigma_px` cannot"):
        GazeClips(datasets, 4, sigma_px=5)


def test_video_or_gaze_can_be_disabled(precomputed_dataset):
    assert get_exclusion_reasons(GazeClips(precomputed_dataset, video=False)) == {"unseen": "no gaze"}
    clips = GazeClips(precomputed_dataset, size=SIZE, gaze=False)
    assert get_exclusion_reasons(clips) == {"blind": "no video"} and not {"gaze", "fixations"} & set(clips[0])


@pytest.mark.parametrize(
    ("file_name", "clip_id"),
    [("images/0009.jpg", "pictures"), ("maps/0020.png", "pictures"), ("film.mp4", "film"), ("film_maps.mp4", "film")],
)
def test_clips_with_missing_files_are_excluded(precomputed_dataset, tmp_path, file_name, clip_id):
    shutil.copytree(precomputed_dataset.parent, tmp_path / "copy")
    (tmp_path / "copy/tree" / file_name).unlink()
    clips = GazeClips(tmp_path / "copy/stored", size=SIZE, strict=True)
    assert get_exclusion_reasons(clips)[clip_id] == "files have gone"
    assert [item["clip_id"] for item in clips] == sorted({"film", "pictures"} - {clip_id})


def test_unreadable_clip_is_substituted_unless_strict(precomputed_dataset, tmp_path, capsys):
    shutil.copytree(precomputed_dataset.parent, tmp_path / "copy")
    clips, strict_clips = (GazeClips(tmp_path / "copy/stored", size=SIZE, strict=strict) for strict in (False, True))
    (tmp_path / "copy/tree/images/0009.jpg").write_text("not an image")
    assert [clips[1]["clip_id"], clips[1]["clip_id"]] == ["film", "film"]
    assert capsys.readouterr().err.count("0009.jpg is not a readable image") == 1
    with pytest.raises(InputError, match=r"0009\.jpg"):
        strict_clips[1]
    shutil.rmtree(tmp_path / "copy/tree")
    with pytest.raises(InputError, match="does not exist"):
        clips[1]


def create_random_clips(dataset, seed=7):
    return GazeClips(dataset, 4, (18, 32), windows="random", per_clip=4, flip=0.5, crop=(9, 16), seed=seed)


def run_epoch(loader):
    """Return the clip, first frame, flip, crop corner and pixels of each item in one epoch."""
    return [
        (
            item["clip_id"],
            int(item["frames"][0]),
            item["flipped"],
            *item["crop_corner"].tolist(),
            item["video"].numpy().tobytes(),
        )
        for item in loader
    ]


@pytest.mark.parametrize(
    ("start_method", "persistent"), [("spawn", True)] + [("fork", True), ("fork", False)] * (sys.platform == "linux")
)
def test_epochs_differ_and_are_independent_of_workers(dataset, start_method, persistent):
    reference, clips = create_random_clips(dataset), copy.deepcopy(create_random_clips(dataset))
    expected = [run_epoch(reference), run_epoch(reference)]
    loader = DataLoader(clips, None, num_workers=2, multiprocessing_context=start_method, persistent_workers=persistent)
    assert [run_epoch(loader), run_epoch(loader)] == expected
    assert len(set(expected[0] + expected[1])) == 24
    for epoch in (1, 0, 0):
        clips.set_epoch(epoch)
        assert run_epoch(loader) == expected[epoch]


def test_seed_defaults_to_the_torch_seed(dataset):
    def run_first_epoch(torch_seed, seed):
        torch.manual_seed(torch_seed)
        return run_epoch(create_random_clips(dataset, seed))

    assert run_first_epoch(1, None) == run_first_epoch(1, None) != run_first_epoch(2, None)
    assert run_first_epoch(1, 5) == run_first_epoch(2, 5) != run_first_epoch(2, 6)


@pytest.mark.parametrize("sets_epoch", [True, False])
def test_ranks_partition_an_epoch_and_never_repeat_a_sample(dataset, monkeypatch, sets_epoch):
    items_by_epoch = [[], [], []]
    for rank in range(2):
        monkeypatch.setenv("RANK", str(rank))
        clips = create_random_clips(dataset)
        sampler = DistributedSampler(clips, num_replicas=2, rank=rank)
        loader = DataLoader(clips, None, sampler=sampler, **FORKED_WORKER)
        for epoch, items in enumerate(items_by_epoch):
            sampler.set_epoch(epoch)
            if sets_epoch:
                clips.set_epoch(epoch)
            items += run_epoch(loader)
    assert len({item for items in items_by_epoch for item in items}) == 36
    if sets_epoch:
        clips.set_epoch(2)
        assert sorted(items_by_epoch[2]) == sorted(run_epoch(clips))


@pytest.mark.skipif(sys.platform != "linux", reason="requires fork")
def test_ranks_that_share_a_dataset_object_have_separate_epochs(dataset, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    reference, clips = create_random_clips(dataset), create_random_clips(dataset)
    expected = [run_epoch(reference), run_epoch(reference)]

    def run_rank(rank):
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), rank=rank, world_size=2)
        clips.set_epoch(rank)
        torch.distributed.barrier()
        assert run_epoch(clips) == expected[rank]
        torch.distributed.barrier()

    torch.multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")


@pytest.mark.parametrize("after_collision", [range(4), [0, 1, 3], (), 1.5])
def test_after_collision_must_be_an_integer_or_a_pair(dataset, after_collision):
    with pytest.raises(InputError, match="`after_collision` must be an integer or a"):
        GazeClips(dataset, 4, SIZE, windows="collision", after_collision=after_collision)


def test_gaze_samples_are_cached_across_windows(dataset, monkeypatch):
    row_groups, read_gaze = [], shards.read_gaze
    monkeypatch.setattr(shards, "read_gaze", lambda *args: row_groups.append(args[1]) or read_gaze(*args))
    clips = GazeClips(dataset, 2, SIZE, video=False)
    for cache_bytes, min_reads, max_reads in ((1 << 20, 3, 3), (1, 20, len(clips))):
        monkeypatch.setattr(shards, "_MAX_CACHE_BYTES", cache_bytes)
        shards._point_cache.clear()
        row_groups.clear()
        for index in np.random.default_rng(0).permutation(len(clips)):
            clips[index]
        assert min_reads <= len(row_groups) <= max_reads


def test_dreyeve_windows_contain_no_frame_of_another_split(tmp_path):
    (tmp_path / "06.txt").write_text(
        "frame_gar X_gar Y_gar event_type loc\n9 9 9 Fixation Scene\n3600 9 9 Fixation Scene"
    )
    import_dataset("dreyeve", tmp_path, tmp_path / "out", val_clips=True, workers=1)
    for split, expected_starts in ("val", [3600]), ("train", [*range(0, 3300, 300), *range(4200, 7500, 300)]):
        windows = GazeClips(tmp_path / "out", 300, (4, 4), split=split, video=False)
        assert [int(item["frames"][0]) for item in windows] == expected_starts


@pytest.mark.parametrize(
    ("options", "expected_frames"),
    [
        ({"hop": 10}, [[0, 2, 4, 6], [20, 22, 24, 26], [35, 36, 37, 38]]),
        ({"windows": "collision", "after_collision": 1}, [[28, 30, 31, 32]]),
        ({"windows": "collision", "after_collision": -1}, [[24, 26, 28, 30]]),
    ],
)
def test_fps_follows_the_timestamps_of_a_variable_rate_clip(tmp_path, options, expected_frames):
    times_ms = np.rint([*np.arange(30) * 1000 / 30, *(1000 + np.arange(15) * 1000 / 15)]).astype(int).tolist()
    encode_video(tmp_path / "clips/a.mkv", make_indexed_frames(45), times_ms=times_ms)
    (tmp_path / "clips/annotations.csv").write_text("clip_id,collision_frame\na,31\n")
    import_dataset("videos", tmp_path / "clips", tmp_path / "out", workers=1)
    windows = GazeClips(tmp_path / "out", 4, (8, 8), fps=15, gaze=False, **options)
    assert [item["frames"].tolist() for item in windows] == expected_frames
