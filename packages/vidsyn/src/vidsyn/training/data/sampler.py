"""Deterministic sampling of the window, prompt, answers and seed of each training sample."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from drivegaze import Dataset, InputError
from vidsyn.settings import Settings
from vidsyn.training.data.dataset import (
    Example,
    deduplicate_texts,
    find_examples,
    find_validation_examples,
    normalize_answer,
)

ANSWER_COUNT = 5
DEFAULT_QUESTION = "What is the cause of the accident?"


class Window(NamedTuple):
    """The indices of consecutive training frames of an example."""

    example: Example
    frames: list[int]

    def reversed(self) -> Window:
        """Return the window in reverse frame order."""
        return Window(self.example, self.frames[::-1])


@dataclass(frozen=True)
class SampleSpec:
    """The specification of one training sample, from which its tensors are loaded."""

    window: Window
    prompt: str
    is_prompt_dropped: bool
    """Whether prompt dropout replaces the prompts with the unconditional embeddings."""
    seed: int
    backward_prompt: str | None = None
    question: str | None = None
    options: Sequence[str] = ()
    answer: int = 0
    gaze: Window | None = None
    """The window that provides the gaze maps. An ablation can set it to a window of another clip, or to None."""
    stage: int = 0
    is_unmasked: bool = False
    """Whether a mask-conditioned backbone generates all pixels, as it does during causal token selection."""


class TrainingSampler(Sequence[SampleSpec]):
    """A stage's samples in training order. Each depends only on the seed, the stage and its index."""

    def __init__(
        self, examples: list[Example], stage: int, settings: Settings, validation_examples: Sequence[Example] = ()
    ) -> None:
        self.examples, self.stage, self.settings, self.validation_examples = (
            examples,
            stage,
            settings,
            validation_examples,
        )
        if settings.uses_grounding(stage):
            self._causes = deduplicate_texts([example.clip.record.cause or example.answers[0] for example in examples])
            self._correct_counts = Counter(normalize_answer(example.answers[0]) for example in examples)
            rng = np.random.default_rng(0)
            self._answer_count = min(len(self._sample_answers(example, ANSWER_COUNT, rng)) for example in examples)
            if self._answer_count < 2:
                raise InputError(
                    "Stage 2 needs wrong answers, but all clips have one cause. "
                    "Pass the columns options and answer to build-maps with --annotations."
                )

    def __len__(self) -> int:
        return self.settings.train.steps * self.settings.train.batch_size

    def __getitem__(self, index: int) -> SampleSpec:  # type: ignore[override]
        if index >= len(self):
            raise IndexError(index)
        seed, (epoch, offset) = self.settings.train.seed, divmod(index, len(self.examples))
        example = self.examples[_get_epoch_order(seed, self.stage, epoch, len(self.examples))[offset]]
        return self._sample_spec(example, np.random.default_rng([seed, self.stage, 1, index]))

    def get_clip_ids(self) -> set[str]:
        """Return the ids of the training clips."""
        return {example.clip.clip_id for example in self.examples}

    def exclude_clips(self, clip_ids: Container[str]) -> TrainingSampler:
        """Return a sampler without the clips in `clip_ids`."""
        examples, validation_examples = (
            [example for example in group if example.clip.clip_id not in clip_ids]
            for group in (self.examples, self.validation_examples)
        )
        return TrainingSampler(examples, self.stage, self.settings, validation_examples)

    @cached_property
    def validation_specs(self) -> list[SampleSpec]:
        """The samples that grounding is validated on.

        Their prompts are dropped, because a prompt contains the answer.
        """
        train = self.settings.train
        if not train.watch_every or not self.settings.uses_grounding(self.stage):
            return []
        examples, rng = self.validation_examples or self.examples, np.random.default_rng([train.seed, self.stage, 2])
        indices = rng.permutation(len(examples))[: train.watch_clips].tolist()
        specs = (self._sample_spec(examples[index], rng) for index in indices)
        return [replace(spec, is_prompt_dropped=True, is_unmasked=True) for spec in specs if len(spec.options) > 1]

    @property
    def sample_prompts(self) -> list[str]:
        """The prompts of the sample clips that validation generates."""
        examples = [self.examples[0], self.examples[-1]] if self.settings.train.watch_every else []
        return deduplicate_texts([example.clip.prompt for example in examples])

    def compute_blind_accuracy(self, spec: SampleSpec) -> float:
        """Return the expected accuracy of choosing the option that is most often correct in training, without video."""
        counts = [self._correct_counts[normalize_answer(option)] for option in spec.options]
        return (counts[spec.answer] == max(counts)) / counts.count(max(counts))

    def _sample_spec(self, example: Example, rng: np.random.Generator) -> SampleSpec:
        record, window = example.clip.record, _sample_window(example, rng)
        is_dropped, seed = rng.random() < self.settings.train.prompt_dropout, int(rng.integers(2**63))
        backward_prompt = record.prevention if self.settings.uses_rpfd(self.stage) else None
        spec = SampleSpec(window, example.clip.prompt, is_dropped, seed, backward_prompt, stage=self.stage)
        if not self.settings.uses_grounding(self.stage):
            return spec
        answers = self._sample_answers(example, self._answer_count, rng)
        order = rng.permutation(len(answers)).tolist()
        options, question = [answers[index] for index in order], record.question or DEFAULT_QUESTION
        return replace(
            spec, question=question, options=options, answer=order.index(0), gaze=self._sample_gaze_window(window, rng)
        )

    def _sample_gaze_window(self, window: Window, rng: np.random.Generator) -> Window | None:
        if self.settings.causal.gaze != "shuffled":
            return window if self.settings.causal.gaze == "recorded" else None
        indices = rng.choice(len(self.examples), min(2, len(self.examples)), replace=False)
        first, second = self.examples[indices[0]], self.examples[indices[-1]]
        return _sample_window(second if first is window.example else first, rng)

    def _sample_answers(self, example: Example, count: int, rng: np.random.Generator) -> list[str]:
        """Return up to `count` answers: `example.answers` (the first is correct), then the causes of other clips."""
        if len(example.answers) >= count:
            return example.answers[:count]
        clip_cause = normalize_answer(example.clip.record.cause or "")
        indices = rng.choice(len(self._causes), min(len(self._causes), count + 1), replace=False)
        other_causes = [self._causes[index] for index in indices if normalize_answer(self._causes[index]) != clip_cause]
        return deduplicate_texts([*example.answers, *other_causes])[:count]


def create_samplers(dataset: Dataset, settings: Settings, stages: Sequence[int]) -> list[TrainingSampler]:
    """Return a sampler for each of `stages`."""
    examples = find_examples(dataset, settings, stages)
    return [
        TrainingSampler(
            examples[stage],
            stage,
            settings,
            find_validation_examples(dataset, settings) if settings.uses_grounding(stage) else (),
        )
        for stage in stages
    ]


def _sample_window(example: Example, rng: np.random.Generator) -> Window:
    return Window(example, example.windows[rng.integers(len(example.windows))].tolist())


@lru_cache(maxsize=4)
def _get_epoch_order(seed: int, stage: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, stage, 0, epoch]).permutation(count)
