"""Generating a plan's videos. Threads read the next sources and write the last results while the device works."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched
from pathlib import Path

from drivegaze.formats.manifest import GeneratedVideo
from drivegaze.utils.errors import InputError
from drivegaze.utils.logging import show_progress
from drivegaze.utils.prefetch import THREAD_COUNT, prefetch_items
from vidsyn.generation.chaining import WindowChain, WindowInput
from vidsyn.generation.inputs import GenerationInput, list_prompts
from vidsyn.generation.labeling import Labeler, Verifier, add_label
from vidsyn.generation.model import VideoModel
from vidsyn.generation.outputs import OutputWriter
from vidsyn.generation.plan import Job
from vidsyn.generation.prompt_cache import MAX_CACHED_PROMPTS
from vidsyn.generation.region_sources import TrackRegions
from vidsyn.generation.results import Result
from vidsyn.tracking import TrackingError
from vidsyn_eval.models.model_loading import translate_oom_errors

logger = logging.getLogger(__name__)

_Step = tuple[int, list[WindowChain]]
"""A window's index, and the videos of one batch that have such a window."""


def track_targets(jobs: Sequence[Job], tracks: TrackRegions, device: str) -> list[Job]:
    """Return the jobs whose target could be tracked. The tracker is released before the generator is loaded."""
    tracker, tracked_jobs = tracks.create_tracker(device), []
    for job in show_progress(jobs, "Tracking"):
        assert job.request.source and job.window
        try:
            tracks.compute_track(tracker, job.request.source, job.window)
            tracked_jobs.append(job)
        except TrackingError as error:
            logger.warning(f"Skipped {job.entry.video}: {error}")
    return tracked_jobs


class JobRunner:
    """Generates, labels and writes videos, and passes each finished one's manifest entry to `on_finished`."""

    def __init__(
        self,
        model: VideoModel,
        labeler: Labeler | None,
        output_directory: Path,
        batch_size: int | None,
        on_finished: Callable[[GeneratedVideo], None],
    ) -> None:
        self._model, self._labeler, self._output_directory = model, labeler, output_directory
        self._batch_size, self._on_finished = batch_size or model.default_batch_size, on_finished
        self._writers: dict[WindowChain, OutputWriter] = {}
        self._verifiers: dict[WindowChain, Verifier] = {}
        self._failed_chains: set[WindowChain] = set()
        self._retries: list[WindowChain] = []

    def run_jobs(self, attempts: Sequence[tuple[Job, int]]) -> None:
        """Run each job from its attempt number on, until its video is verified or no attempts remain."""
        chains = [WindowChain(job, attempt, self._model.settings) for job, attempt in attempts]
        try:
            with translate_oom_errors("--batch-size, or --offload"):
                description = "Generating"
                while chains:
                    self._run_chains(chains, description)
                    chains, self._retries, description = self._retries, [], "Retrying rejected videos"
        finally:
            for writer in self._writers.values():
                writer.discard_files()

    def _run_chains(self, chains: Sequence[WindowChain], description: str) -> None:
        steps = [
            (index, [chain for chain in batch if index < len(chain.spans)])
            for batch in batched(chains, self._batch_size, strict=False)
            for index in range(max(len(chain.spans) for chain in batch))
        ]
        prefetch_count = max(1, MAX_CACHED_PROMPTS // (2 * self._batch_size) - 1)
        pending_writes = deque[Future[None]]()
        with ThreadPoolExecutor(THREAD_COUNT) as pool:
            input_futures = show_progress(prefetch_items(_read_inputs, steps), description, len(steps))
            for step_index, future in enumerate(input_futures):
                if step_index % prefetch_count == 0:
                    self._prefetch_prompts(steps[step_index : step_index + prefetch_count])
                writes = self._generate_windows(steps[step_index][0], future.result())
                # Waiting for the previous step keeps the frames in order, bounds the memory, and lets a full disk
                # stop the run.
                while pending_writes:
                    pending_writes.popleft().result()
                pending_writes.extend(map(pool.submit, writes))
            for pending_write in pending_writes:
                pending_write.result()

    def _prefetch_prompts(self, steps: Sequence[_Step]) -> None:
        entries, settings = (chain.job.entry for _, chains in steps for chain in chains), self._model.settings
        self._model.prompt_cache.prefetch_prompts(
            text for entry in entries for text in list_prompts(entry.prompt, entry.source_prompt, settings)
        )

    def _generate_windows(
        self, index: int, futures: dict[WindowChain, Future[WindowInput]]
    ) -> list[Callable[[], None]]:
        """Generate the window `index` of each video, and return the functions that write the results."""
        inputs, writes = {}, list[Callable[[], None]]()
        for chain, future in futures.items():
            if chain in self._failed_chains:
                continue
            try:
                inputs[chain] = chain.add_context(future.result(), index)
            except InputError as error:  # Logged on this thread, since loading a model disables all logging.
                logger.warning(f"Skipped {chain.job.entry.video}: {error}")
                self._failed_chains.add(chain)
                chain.previous_result = None
                writes += [self._writers.pop(chain).discard_files] if chain in self._writers else []
        batch = [item.generation_input for item in inputs.values() if not item.generation_input.is_region_empty]
        results = dict(zip(batch, self._model.generate_batch(batch) if batch else [], strict=True))
        for chain, item in inputs.items():
            result = results.get(item.generation_input) or _copy_source(item.generation_input)
            writes.append(self._process_result(chain, index, item, result))
        return writes

    def _process_result(self, chain: WindowChain, index: int, item: WindowInput, result: Result) -> Callable[[], None]:
        """Do the work that needs the device, and return the function that writes the window."""
        span, is_last, labeler = chain.spans[index], index == len(chain.spans) - 1, self._labeler
        chain.previous_result = None if is_last else result
        normal_result = None
        if item.normal_frames is not None:
            normal_result = self._model.reconstruct_frames(item.normal_frames, result)
        writer = self._writers.setdefault(chain, OutputWriter(chain.job, self._output_directory))
        entry = chain.job.entry.model_copy(update={"attempt": chain.attempt})
        if labeler:
            assert result.source is not None and result.region is not None
            if index == 0:
                self._verifiers[chain] = labeler.create_verifier(chain.job, chain.path)
            new_frames = slice(span.overlap, None)
            self._verifiers[chain].add_frames(
                result.frames[new_frames], result.source[new_frames], result.region[new_frames]
            )
            if is_last:
                entry = add_label(entry, self._verifiers.pop(chain).create_label(), chain.path)
                if labeler.needs_retry(entry):
                    self._retries.append(WindowChain(chain.job, chain.attempt + 1, self._model.settings))

        def write_window() -> None:
            writer.write_window(span, result, normal_result)
            if is_last:
                writer.close_files(entry, self._model.settings.video.size)
                del self._writers[chain]
                self._on_finished(entry)

        return write_window


def _read_inputs(step: _Step) -> dict[WindowChain, Future[WindowInput]]:
    """Return a finished future for each video, which holds its input or the error that makes it unusable."""
    index, chains = step
    with ThreadPoolExecutor(1) as pool:
        return {chain: pool.submit(chain.read_window, index) for chain in chains}


def _copy_source(item: GenerationInput) -> Result:
    """Return the result of a window whose region is empty."""
    assert item.region is not None
    source = item.merge_context(len(item.region))
    assert source is not None
    return Result(item.prompt, source, source, item.source_prompt, item.exclude_context(item.region))
