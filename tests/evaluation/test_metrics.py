"""The video metrics, compared with torchmetrics, torchvision and their mathematical properties."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torchmetrics.functional.image import peak_signal_noise_ratio, structural_similarity_index_measure
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import poly_mmd
from torchvision.ops import box_iou

from helpers.evaluation_fixtures import make_gaze_map, make_panning_video
from vidsyn_eval.metrics.afd import (
    AfdRegions,
    compute_gaze_regions,
    compute_intersection_areas,
    count_hits,
    sample_unrelated_videos,
    select_detected_regions,
)
from vidsyn_eval.metrics.background import compute_background_metrics, rasterize_padded_boxes
from vidsyn_eval.metrics.embeddings import compute_clip_score, compute_temporal_consistency, compute_trajectory_features
from vidsyn_eval.metrics.frechet import compute_frechet_distance, select_floor_samples
from vidsyn_eval.metrics.kernel_distance import compute_kernel_distance
from vidsyn_eval.metrics.motion import compute_mean_flow
from vidsyn_eval.models.detection_labels import Detections, find_noun_category, merge_riders

RNG_STRATEGY = st.integers(0, 2**32 - 1).map(np.random.default_rng)


def sample_boxes(rng, count):
    return np.sort(rng.random((count, 2, 2)), axis=1).reshape(count, 4)


@pytest.mark.parametrize(
    ("counts", "hidden_size"), [((300, 200), 24), ((10, 7), 400), ((12, 90), 32), ((2, 2), 3)], ids=str
)
def test_frechet_distance_matches_torchmetrics(counts, hidden_size):
    rng = np.random.default_rng(0)
    a, b = (rng.normal(0.3 * n % 1, 1, (n, hidden_size)) @ rng.normal(size=(hidden_size, hidden_size)) for n in counts)
    identity = torch.nn.Identity()
    identity.num_features = hidden_size
    oracle = FrechetInceptionDistance(feature=identity)
    oracle.update(torch.from_numpy(a), real=True)
    oracle.update(torch.from_numpy(b), real=False)
    assert compute_frechet_distance(a, b) == pytest.approx(oracle.compute().item(), rel=1e-5)


@given(RNG_STRATEGY, st.integers(2, 30), st.integers(2, 30), st.integers(1, 12))
def test_frechet_distance_is_a_squared_distance(rng, first_count, second_count, hidden_size):
    a, b = rng.normal(size=(first_count, hidden_size)), rng.normal(size=(second_count, hidden_size))
    shift, rotation = rng.normal(size=hidden_size), np.linalg.qr(rng.normal(size=(hidden_size, hidden_size)))[0]
    distance = compute_frechet_distance(a, b)
    assert 0 <= compute_frechet_distance(a, rng.permutation(a)) < 1e-10
    assert compute_frechet_distance(a, a + shift) == pytest.approx(shift @ shift)
    assert compute_frechet_distance(b, a) == pytest.approx(distance)
    assert compute_frechet_distance(3 * a @ rotation, 3 * b @ rotation) == pytest.approx(9 * distance)


def test_kernel_distance_matches_torchmetrics():
    a, b = np.random.default_rng(0).normal([[[0.3]], [[0]]], size=(2, 600, 8))
    statistic = compute_kernel_distance((a, b), ([f"a{i}" for i in range(600)], [f"b{i}" for i in range(600)]))
    assert statistic.value == pytest.approx(poly_mmd(torch.from_numpy(a), torch.from_numpy(b)).item())


@given(RNG_STRATEGY)
def test_kernel_distance_replicates_equal_leave_one_out_recomputation(rng):
    features = rng.normal(size=(9, 3)), rng.normal(size=(7, 3))
    sources = np.array(list("aabbccdee")), np.array(list("cddefgg"))
    for clip_id, replicate in compute_kernel_distance(features, sources).left_out.items():
        remaining = [(rows[ids != clip_id], ids[ids != clip_id]) for rows, ids in zip(features, sources, strict=True)]
        assert replicate == pytest.approx(compute_kernel_distance(*zip(*remaining, strict=True)).value)


@given(*(st.lists(st.sampled_from(clip_ids), min_size=1, max_size=30) for clip_ids in ("efghijk", "abcdefgh")))
def test_floor_samples_have_equal_sizes_and_disjoint_clips(sources, real_sources):
    selected, first, second = select_floor_samples(sources, real_sources)
    assert len(set(selected)) == len(set(first)) == len(set(second)) <= len(sources)
    assert not {real_sources[index] for index in first} & {*np.take(real_sources, second), *np.take(sources, selected)}


@pytest.mark.parametrize(
    ("edited_clips", "videos_per_clip", "expected"), [(range(4), 1, 4), (range(10), 3, 5), (range(20, 29), 1, 5)]
)
def test_floor_samples_are_maximal_with_one_video_per_clip(edited_clips, videos_per_clip, expected):
    sources = [f"c{index}" for index in edited_clips] * videos_per_clip
    selected, first, _ = select_floor_samples(sources, [f"c{index}" for index in range(10)])
    assert len(set(np.take(sources, selected))) == len(first) == expected


def test_background_metrics_match_torchmetrics_outside_the_region():
    source = make_panning_video(0, 2, (40, 64))
    video = (source + np.random.default_rng(0).integers(-20, 20, source.shape)).clip(0, 255).astype(np.uint8)
    region = rasterize_padded_boxes(np.array([[44 / 64, 0, 60 / 64, 1]]), (40, 64))
    assert region.sum(0).tolist() == [0] * 40 + [40] * 24
    video[:, region] = 0
    backgrounds = [torch.tensor(frames[:, :, :40]).permute(0, 3, 1, 2).double() for frames in (video, source)]
    _, ssim_map = structural_similarity_index_measure(*backgrounds, data_range=255, return_full_image=True)
    expected = peak_signal_noise_ratio(*backgrounds, data_range=255).item(), ssim_map[..., 5:-5, 5:-5].mean().item()
    assert compute_background_metrics(video, source, np.stack([region] * 2)) == pytest.approx(expected, rel=1e-4)
    assert compute_background_metrics(source, source, np.stack([region] * 2)) == pytest.approx((58.92, 1), abs=0.005)
    assert compute_background_metrics(video, source, np.ones((2, 40, 64), bool)) is None


@given(RNG_STRATEGY, st.integers(2, 12))
def test_cosine_scores_match_torch_at_any_scale(rng, count):
    frames, text, scales = rng.normal(size=(count, 8)), rng.normal(size=8), rng.uniform(0.1, 9, (count, 1))
    cosine, tensor = torch.nn.functional.cosine_similarity, torch.from_numpy(frames)
    assert compute_clip_score(frames * scales, text) == pytest.approx(
        100 * cosine(tensor, torch.tensor(text)).mean().item()
    )
    assert compute_temporal_consistency(frames * scales) == pytest.approx(cosine(tensor[1:], tensor[:-1]).mean().item())
    assert compute_temporal_consistency(text * scales) == pytest.approx(1)


@given(RNG_STRATEGY)
def test_trajectory_features_detect_reversed_and_shuffled_frames(rng):
    frames = rng.uniform(0.1, 1, (9, 4)).cumsum(0)
    mean, net_change, path_length = compute_trajectory_features(frames).reshape(3, 4)
    np.testing.assert_allclose(compute_trajectory_features(frames[::-1]), [*mean, *-net_change, *path_length])
    shuffled = compute_trajectory_features(frames[[0, 5, 2, 7, 1, 4, 6, 3, 8]]).reshape(3, 4)
    np.testing.assert_allclose(shuffled[:2], [mean, net_change])
    assert (shuffled[2] > path_length).all()


@pytest.mark.parametrize(("side_px", "step_px"), [(224, 0), (224, 3), (112, 1), (448, 4)])
def test_mean_flow_equals_the_translation(side_px, step_px):
    expected = step_px * 224 / side_px
    assert compute_mean_flow(make_panning_video(0, 4, (side_px, side_px), step_px)) == pytest.approx(
        expected, rel=0.05, abs=1e-6
    )


@given(arrays(np.uint8, (8, 16), fill=st.just(0)), RNG_STRATEGY)
def test_hit_counts_match_pixel_masks(gaze_map, rng):
    regions = compute_gaze_regions(gaze_map)
    if not gaze_map.any():
        assert regions is None
        return
    rows, columns = np.nonzero(gaze_map)
    bounding_mask = np.zeros_like(gaze_map, bool)
    bounding_mask[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1] = True
    for _ in range(20):
        (left, right), (top, bottom) = (np.sort(rng.choice(side + 1, 2, replace=False)) for side in (16, 8))
        box = np.array([[left / 16, top / 8, right / 16, bottom / 8]])
        expected = [mask[top:bottom, left:right].any() for mask in (bounding_mask, gaze_map > gaze_map.max() / 2)]
        assert count_hits([AfdRegions(box, box)], [regions]).tolist() == [*expected, 1]


@given(RNG_STRATEGY)
def test_boxes_intersect_where_their_iou_is_positive(rng):
    a, b = sample_boxes(rng, 5), sample_boxes(rng, 3)
    np.testing.assert_array_equal(compute_intersection_areas(a, b) > 0, box_iou(torch.tensor(a), torch.tensor(b)) > 0)


def test_strict_rule_uses_the_top_box_and_frames_without_gaze_are_not_counted():
    boxes, gaze = np.array([[0.4, 0.4, 0.6, 0.6], [0.8, 0.8, 0.9, 0.9]]), compute_gaze_regions(make_gaze_map(0.5, 0.5))
    hit, miss = (select_detected_regions(boxes, boxes, np.array(scores)) for scores in ([0.9, 0.8], [0.8, 0.9]))
    empty = select_detected_regions(boxes[:0], boxes[:0], np.empty(0))
    assert count_hits([hit, miss, empty, hit], [gaze, gaze, gaze, None]).tolist() == [2, 1, 3]


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=12))
def test_afd_baseline_samples_only_videos_of_other_clips(sources):
    for source, indices in zip(sources, sample_unrelated_videos(sources, 3), strict=True):
        assert source not in [sources[index] for index in indices]
        assert len(set(indices)) == min(3, len(sources) - sources.count(source))


def test_cyclist_box_merges_the_bicycle_and_its_rider():
    boxes = np.array([[0.4, 0.3, 0.5, 0.7], [0.35, 0.5, 0.55, 0.8], [0.54, 0.3, 0.6, 0.8], [0.3, 0.2, 0.6, 0.6]])
    categories = np.array(["pedestrian", "cyclist", "pedestrian", "car"])
    detections = merge_riders(Detections(boxes, np.ones(4), categories))
    assert detections.select_categories(["cyclist"]).boxes.tolist() == [[0.35, 0.3, 0.55, 0.8]]
    assert detections.select_categories(["pedestrian", "car"]).boxes.tolist() == boxes[2:].tolist()


@pytest.mark.parametrize(
    ("noun", "category"),
    [("Lorry", "truck"), ("a red taxi", "car"), ("a dog", "dog"), ("ego-car", None), ("guardrail", None)],
)
def test_nouns_map_to_detector_categories(noun, category):
    assert find_noun_category(noun, {"car", "truck", "dog"}) == category
