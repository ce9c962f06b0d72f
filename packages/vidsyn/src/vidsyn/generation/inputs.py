"""The input of one generated window, and the texts that it needs."""

from dataclasses import dataclass

import numpy as np

from vidsyn.settings import Settings


@dataclass(frozen=True, eq=False)
class GenerationInput:
    """One window to generate. `source` may have any size, and `region` is as in `Result`."""

    prompt: str
    seed: int
    source: np.ndarray | None = None
    source_prompt: str | None = None
    region: np.ndarray | None = None
    categories: tuple[str | None, str | None] = (None, None)
    """The categories of the old and the new entity, which determine the size of a region that the model finds."""
    context: np.ndarray | None = None
    """The window's first frames, which are kept and continued. They have the size of `source`, if there is one."""

    @property
    def is_region_empty(self) -> bool:
        """Whether a specified region leaves nothing to generate, as before a road user enters the view."""
        return self.region is not None and not self.exclude_context(self.region).any()

    def merge_context(self, frame_count: int) -> np.ndarray | None:
        """Return `context` followed by the rest of `source`, or without a source by copies of its last frame."""
        if self.context is None:
            return self.source
        if self.source is None:
            return self.context[np.minimum(np.arange(frame_count), len(self.context) - 1)]
        return np.concatenate([self.context, self.source[len(self.context) :]])

    def exclude_context(self, region: np.ndarray) -> np.ndarray:
        """Return the bool `region` (frames, height, width) without the frames of `context`."""
        if self.context is None:
            return region
        return region & (np.arange(len(region)) >= len(self.context))[:, None, None]


def list_prompts(prompt: str, source_prompt: str | None, settings: Settings) -> list[str]:
    """Return the texts that generating one video may have to encode."""
    source_prompts = [] if settings.sampling.editor == "noise" else [source_prompt or ""]
    return [prompt, get_negative_prompt(prompt, source_prompt, settings), *source_prompts]


def get_negative_prompt(prompt: str, source_prompt: str | None, settings: Settings) -> str:
    """Return the negative prompt. `guide_from_source` selects `source_prompt`, to amplify only the edit's changes."""
    sampling = settings.sampling
    uses_source_prompt = sampling.guide_from_source and source_prompt != prompt
    return sampling.negative_prompt or (source_prompt if uses_source_prompt and source_prompt else "")
