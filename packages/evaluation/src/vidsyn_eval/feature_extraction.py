"""Feature extraction in one pass: each window is decoded once, and each uncached feature is computed once."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.cluster.hierarchy import DisjointSet

from drivegaze.utils.error_collection import map_collecting_errors
from drivegaze.utils.errors import InputError
from drivegaze.utils.logging import show_progress
from drivegaze.utils.prefetch import prefetch_items
from vidsyn_eval.cache import Arrays, FeatureCache
from vidsyn_eval.errors import ModelError
from vidsyn_eval.inputs.windows import VideoWindow
from vidsyn_eval.models.distributed import DistributedContext

MAX_BATCH_BYTES = 1 << 28


class ExtractorInput(NamedTuple):
    """The data of one `FeatureRequest`. `videos` holds uint8 (frames, height, width, 3) for each of its windows."""

    videos: list[np.ndarray]
    argument: Any
    dependency_results: list[Arrays]


@dataclass(frozen=True)
class FeatureExtractor:
    """A function that maps a batch of inputs to one result each.

    `cache_key` must change with every setting that changes the results: weights, preprocessing and the device type.
    """

    cache_key: str
    extract: Callable[[Sequence[ExtractorInput]], Iterable[Arrays]]


@dataclass(frozen=True)
class FeatureRequest:
    """A request for one result of `extractor`. Requests with equal content share a `key`, regardless of file names."""

    extractor: FeatureExtractor
    windows: tuple[VideoWindow, ...] = ()
    argument: Any = None
    """A value for the extractor, such as a prompt. Its `repr` is part of the key."""
    dependencies: tuple[FeatureRequest, ...] = ()
    """Requests on the same windows whose results the extractor receives."""

    @cached_property
    def key(self) -> str:
        content = [window.key for window in self.windows], self.argument, [request.key for request in self.dependencies]
        return hashlib.sha256(repr((self.extractor.cache_key, content)).encode()).hexdigest()


class FeatureStore:
    """Loads the result of every request from `cache`, or computes it, and returns it as `store[request]`.

    Windows are decoded in the order of `window_groups`, followed by any others. Only one batch of `batch_size` frames,
    and the sources that later batches require, are in memory at a time. With `defer_model_errors`, the other extractors
    continue after a `ModelError`, which is raised when a result that depends on the failed extractor is read.

    The processes of `context` each handle entire groups, and then exchange their results.
    """

    def __init__(
        self,
        requests: Sequence[FeatureRequest],
        window_groups: Sequence[Sequence[VideoWindow]],
        cache: FeatureCache,
        batch_size: int,
        context: DistributedContext,
        defer_model_errors: bool = False,
    ) -> None:
        self._defer_model_errors, self._errors = defer_model_errors, dict[str, ModelError]()
        self._cache, self._results = cache, dict[str, Arrays]()
        requests = [request for parent in requests for request in (*parent.dependencies, parent)]
        windows = {id(window): window for request in requests for window in request.windows}
        groups = [[window for window in group if id(window) in windows] for group in window_groups]
        with context.propagate_errors():
            map_collecting_errors(lambda window: window.key, list(windows.values()), "Hashing videos")
            shard = split_requests(requests, groups, context.world_size)[context.rank]
            self._load_or_compute(shard, [window for group in groups for window in group], batch_size)
        for results, errors in context.gather_values((self._results, self._errors)):
            self._results, self._errors = self._results | results, self._errors | errors

    def __getitem__(self, request: FeatureRequest) -> Arrays:
        if request.key not in self._results:
            raise self._errors.get(request.extractor.cache_key) or InputError(
                "The processes read different videos or weights. All machines must have the same files and device type."
            )
        return self._results[request.key]

    def _load_or_compute(
        self, requests: list[FeatureRequest], decode_order: list[VideoWindow], batch_size: int
    ) -> None:
        video_requests, other_requests = list[FeatureRequest](), list[FeatureRequest]()
        for key, request in {request.key: request for request in requests}.items():
            if (arrays := self._cache.get(key)) is None:
                (video_requests if request.windows else other_requests).append(request)
            else:
                self._results[key] = arrays
        self._cache.log_corrupt_entries()
        for start in range(0, len(other_requests), batch_size):
            self._compute_batch(other_requests[start : start + batch_size], {})
        self._process_windows(video_requests, decode_order, batch_size)

    def _process_windows(
        self, requests: list[FeatureRequest], decode_order: list[VideoWindow], batch_size: int
    ) -> None:
        """Compute each request as soon as its last window is decoded, and free a window after its last request."""
        requested_windows = [window for request in requests for window in request.windows]
        use_counts = Counter(window.key for window in requested_windows)
        windows = {window.key: window for window in decode_order + requested_windows if window.key in use_counts}
        index_by_key = {key: index for index, key in enumerate(windows)}
        requests_by_last_key = defaultdict(list)
        for request in requests:
            last_key = max((window.key for window in request.windows), key=index_by_key.__getitem__)
            requests_by_last_key[last_key].append(request)
        decoded: dict[str, np.ndarray] = {}
        for batch in _decode_batches(list(windows.values()), batch_size):
            decoded |= batch
            ready = [request for key in batch for request in requests_by_last_key[key]]
            self._compute_batch([request for request in ready if not request.dependencies], decoded)
            self._compute_batch([request for request in ready if request.dependencies], decoded)
            use_counts.subtract(window.key for request in ready for window in request.windows)
            decoded = {key: frames for key, frames in decoded.items() if use_counts[key]}

    def _compute_batch(self, requests: list[FeatureRequest], decoded: dict[str, np.ndarray]) -> None:
        requests_by_extractor = defaultdict(list)
        for request in requests:
            requests_by_extractor[request.extractor].append(request)
        for extractor, extractor_requests in requests_by_extractor.items():
            try:
                if extractor.cache_key not in self._errors:
                    inputs = [self._get_input(request, decoded) for request in extractor_requests]
                    for request, arrays in zip(extractor_requests, extractor.extract(inputs), strict=True):
                        self._results[request.key] = arrays
                        self._cache.put(request.key, arrays)
            except ModelError as error:
                if not self._defer_model_errors:
                    raise
                self._errors[extractor.cache_key] = error

    def _get_input(self, request: FeatureRequest, decoded: dict[str, np.ndarray]) -> ExtractorInput:
        videos = [decoded[window.key] for window in request.windows]
        return ExtractorInput(videos, request.argument, [self[dependency] for dependency in request.dependencies])


def split_requests(
    requests: Sequence[FeatureRequest], window_groups: Sequence[Sequence[VideoWindow]], shard_count: int
) -> list[list[FeatureRequest]]:
    """Split `requests` into shards of similar size, keeping the windows of each group or request in one shard.

    The split ignores the cache, which can differ between processes. Requests without windows go to the first shard.
    """
    if shard_count == 1:
        return [list(requests)]
    components = DisjointSet(window.key for request in requests for window in request.windows)
    for windows in (*window_groups, *(request.windows for request in requests)):
        for window in windows[1:]:
            components.merge(windows[0].key, window.key)
    requests_by_root, shards = defaultdict(list), [list[FeatureRequest]() for _ in range(shard_count)]
    for request in {request.key: request for request in requests}.values():
        requests_by_root[components[request.windows[0].key] if request.windows else None].append(request)
    text_requests = requests_by_root.pop(None, [])
    for component in sorted(requests_by_root.values(), key=len, reverse=True):
        min(shards, key=len).extend(component)
    shards[0] += text_requests
    return shards


def _decode_batches(windows: list[VideoWindow], batch_size: int) -> Iterator[dict[str, np.ndarray]]:
    """Yield frames by window key, in batches limited by `batch_size` frames and by `MAX_BATCH_BYTES`."""
    batch: dict[str, np.ndarray] = {}
    futures = show_progress(prefetch_items(_read_window, windows), "Scoring", len(windows))
    for window, future in zip(windows, futures, strict=True):
        batch[window.key] = future.result()
        batch_bytes = sum(frames.nbytes for frames in batch.values())
        if (len(batch) + 1) * len(window.frames) > batch_size or batch_bytes > MAX_BATCH_BYTES or window is windows[-1]:
            yield batch
            batch = {}


def _read_window(window: VideoWindow) -> np.ndarray:
    frames = window.read()
    if window.compute_key() != window.key:
        raise InputError(f"{window.path} changed while it was being scored. Run the command again.")
    return frames
