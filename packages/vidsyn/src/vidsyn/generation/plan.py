"""Each video's manifest entry and file names, which are determined before any model is loaded."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from drivegaze.formats.generated_labels import COCO_DIRECTORY
from drivegaze.formats.manifest import REAL_WINDOW_DIRECTORY, GeneratedVideo, LoraRecord, RegionRecord, SamplerRecord
from drivegaze.formats.prompts import find_main_entity
from drivegaze.utils.digest_cache import get_cached_sha256
from drivegaze.utils.errors import InputError, format_truncated_list
from drivegaze.utils.files import compute_digest, escape_path
from drivegaze.utils.logging import show_progress
from drivegaze.video import compute_content_digest
from vidsyn.generation.options import Options, is_inpainting
from vidsyn.generation.region_sources import RegionSource, RegionSpec, TrackRegions
from vidsyn.generation.requests import Request, check_prompts_differ, deduplicate_names
from vidsyn.generation.settings_digest import compute_settings_digest, compute_v1_settings_digest
from vidsyn.generation.sources import Source, SourceWindow, check_precedes_accident, count_video_frames, find_window
from vidsyn.generation.trajectories import RoadGeometry
from vidsyn.settings import Settings

Task = Literal["edit", "n2a", "t2v"]
MASKS, PREVIEWS, FRAMES, NORMAL_CLIPS, PATH_PREVIEWS = "masks", "previews", "frames", "normal_clips", "paths"


@dataclass(frozen=True)
class Job:
    """A request with its manifest entry, source window and region."""

    request: Request
    entry: GeneratedVideo
    frame_count: int
    window: SourceWindow | None = None
    """The source frames that the video edits or continues."""
    region: RegionSpec | None = None
    real_window: SourceWindow | None = None
    """The real window that a protocol writes beside the video."""
    preview_path: str | None = None
    normal_window: SourceWindow | None = None
    """The source frames of the accident's normal clip."""

    @property
    def real_video_path(self) -> str | None:
        return f"{REAL_WINDOW_DIRECTORY}/{self.entry.video}" if self.real_window else None


class Plan(NamedTuple):
    """The jobs of one command, and the values with which existing videos are validated."""

    jobs: list[Job]
    skipped_jobs: list[Job]
    """The jobs past the limit or without a usable source. Their entries omit the fields that come from the source."""
    warnings: list[str]
    v1_settings_digest: str | None
    is_region_sized_by_entity: bool


@dataclass(frozen=True)
class Planner:
    """Converts requests to jobs, with the values that all videos of a command share."""

    task: Task
    settings: Settings
    model_digest: str
    lora: LoraRecord | None
    training_digests: Collection[str]
    options: Options
    region_source: RegionSource | None
    protocol: str | None
    detector: str | None = None
    continuation_geometry: RoadGeometry | None = None
    """The geometry with which continuations are verified, or None if the videos are not continuations."""

    def create_plan(self, requests: Sequence[Request]) -> Plan:
        """Create a job for each request. Unusable sources are skipped, and listed in the plan's warnings."""
        names = deduplicate_names([self._escape_reserved_name(escape_path(request.name)) for request in requests])
        is_local = self._editor == "local"
        is_sized = is_local and (is_inpainting(self.settings) or isinstance(self.region_source, TrackRegions))
        plan = Plan([], [], [], compute_v1_settings_digest(self.settings, is_local), is_sized)
        unusable_sources, missing_references = [], []
        frame_count = count_video_frames(self.settings.video, self.options.get("seconds"), self.settings.video.fps)
        for index, (request, name) in enumerate(zip(show_progress(requests, "Checking sources"), names, strict=True)):
            job = Job(request, self._create_entry(request, name, index), frame_count)
            if len(plan.jobs) == self.options.get("limit"):
                plan.skipped_jobs.append(job)
                continue
            try:
                job = self._attach_source(job, name)
            except InputError as error:
                unusable_sources.append(f"{request.source.name if request.source else name} ({error})")
                plan.skipped_jobs.append(job)
                continue
            if request.reference:
                try:
                    window = find_window(request.reference, self.settings.video, True, last_frame=request.last_frame)
                    job = replace(job, real_window=window)
                except InputError as error:
                    missing_references.append(f"{request.reference.name} ({error})")
            plan.jobs.append(job)
        if not plan.jobs:
            raise InputError(f"No source can be used: {format_truncated_list(unusable_sources)}.")
        unpaired = [job.entry.video for job in plan.jobs if job.request.is_continued and not job.normal_window]
        for items, title in (
            (unusable_sources, "Skipped sources"),
            (missing_references, "Videos without a real window"),
            (
                unpaired,
                "Continuations that `drivegaze import` will exclude, as their source is too short for a normal clip",
            ),
        ):
            plan.warnings.extend([f"{title} ({len(items):,}): {format_truncated_list(items)}"] if items else [])
        return plan

    @property
    def _editor(self) -> Literal["noise", "invert", "local"] | None:
        return None if self.task == "t2v" or self.continuation_geometry else self.settings.sampling.editor

    @cached_property
    def _settings_digest(self) -> str:
        digest, geometry = compute_settings_digest(self.settings, self._editor == "local"), self.continuation_geometry
        return compute_digest(digest, geometry.model_dump_json()) if geometry else digest

    @cached_property
    def _sampler(self) -> SamplerRecord:
        sampling = self.settings.sampling
        return SamplerRecord(
            name=sampling.solver,
            steps=sampling.steps,
            guidance=sampling.guidance,
            strength=1.0 if self._editor is None or is_inpainting(self.settings) else sampling.strength,
            guided_share=sampling.guided_share,
            negative_prompt=sampling.negative_prompt,
            flow_shift=sampling.flow_shift or None,
        )

    def _escape_reserved_name(self, name: str) -> str:
        """A source named real/a is written to %72eal/a.mp4 when the output has a directory real/."""
        is_reserved = {REAL_WINDOW_DIRECTORY: self.protocol, MASKS: self._editor == "local"}
        is_reserved |= {PREVIEWS: self.options.get("preview"), FRAMES: self.options.get("lossless")}
        is_reserved |= dict.fromkeys((COCO_DIRECTORY, PATH_PREVIEWS), self.detector) | {
            NORMAL_CLIPS: self.task == "n2a"
        }
        directory, slash, _ = name.partition("/")
        return f"%{ord(name[0]):02X}{name[1:]}" if slash and is_reserved.get(directory.casefold()) else name

    def _create_entry(self, request: Request, name: str, index: int) -> GeneratedVideo:
        for text in (request.prompt, request.source_prompt or "", self.settings.sampling.negative_prompt):
            if text != text.encode(errors="replace").decode():
                raise InputError(f"The prompt {text!r} is not valid text. Type it in a UTF-8 terminal.")
        return GeneratedVideo(
            video=f"{name}.mp4",
            task=self.task,
            prompt=request.prompt,
            entity=request.entity or find_main_entity(request.prompt),
            source_prompt=request.source_prompt,
            clip_id=request.source.name if request.source else None,
            seed=self.options.get("seed", 0) + index,
            sampler=self._sampler,
            checkpoint=self.model_digest,
            lora=self.lora,
            settings=self._settings_digest,
            editor=self._editor,
            group=request.group,
            protocol=self.protocol,
            lossless=f"{FRAMES}/{name}" if self.options.get("lossless") else None,
            seconds=self.options.get("seconds"),
            image=get_cached_sha256(request.image) if request.image else None,
            trajectory=request.insertion.trajectory if request.insertion else None,
            detector=self.detector,
        )

    def _attach_source(self, job: Job, name: str) -> Job:
        request, spec, region = job.request, None, None
        if request.source is None:
            return job
        window, frame_count, normal_window = self._find_windows(request, request.source)
        if self.detector:
            check_precedes_accident(request.source, window)
        if insertion := request.insertion:
            insertion.create_path(window, job.entry.seed, estimates_geometry=False)  # raises if it is unusable
            region = RegionRecord(origin="trajectory", masks=f"{MASKS}/{name}", given=insertion.digest)
        elif self.region_source:
            spec = self.region_source.get_spec(request.source, window)
            region = RegionRecord(origin=self.region_source.origin, masks=f"{MASKS}/{name}", given=spec.digest)
        elif self._editor == "local":
            if (origin := self.settings.sampling.region) == "prompts":
                check_prompts_differ(request.prompt, request.source_prompt)
            region = RegionRecord(origin=origin, masks=f"{MASKS}/{name}")
        source_fields = {
            "source": str(window.video),
            "source_digest": compute_content_digest(window.video, window.frame_indices),
            "context_frames" if request.is_continued else "source_frames": window.frame_indices,
            "seen_in_training": compute_content_digest(window.video) in self.training_digests,
            "region": region,
            "normal": normal_window and f"{NORMAL_CLIPS}/{job.entry.video}",
        }
        entry = job.entry.model_copy(update=source_fields)
        preview_path = f"{PREVIEWS}/{entry.video}" if self.options.get("preview") else None
        real_window = window if self.protocol else None
        return Job(request, entry, frame_count, window, spec, real_window, preview_path, normal_window)

    def _find_windows(self, request: Request, source: Source) -> tuple[SourceWindow, int, SourceWindow | None]:
        """Return a job's `window`, `frame_count` and `normal_window`."""
        video, seconds = self.settings.video, self.options.get("seconds")
        if not request.is_continued:
            window = find_window(source, video, self.task == "edit", request.start_frame, request.last_frame, seconds)
            return window, len(window.frame_indices), window if self.task == "n2a" else None
        context_video = video.model_copy(update={"frames": self.settings.context_frame_count})
        window, normal_window = find_window(source, context_video, False, request.start_frame), None
        with suppress(InputError):  # A continuation may be longer than its source, and then has no normal clip.
            normal_window = find_window(source, video, False, last_frame=window.frame_indices[-1], seconds=seconds)
        return window, count_video_frames(video, seconds, window.fps), normal_window
