"""The split, entity category and behavior of each clip, and the text annotations that describe them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from drivegaze.formats.prompts import format_forward_prompt
from drivegaze.synthetic.categories import CATEGORY_SPECS
from drivegaze.synthetic.rng import Rng, choose_uniform, create_rng

_QUESTION = "What is the cause of the accident?"
_SPLIT_CYCLE = ("train", "test", "train", "train", "train", "train", "test", "train", "train", "val")

# The cause, adjective and advice of each behavior. They fit every category and mention no second road user, so that a
# prompt remains valid when its entity is swapped.
_PHRASES = {
    "crossing_from_left": ("crosses the road from the left", "crossing", "slow down and yield to"),
    "crossing_from_right": ("crosses the road from the right", "crossing", "slow down and yield to"),
    "cutting_in_from_left": ("cuts in from the left", "merging", "ease off and leave room for"),
    "cutting_in_from_right": ("cuts in from the right", "merging", "ease off and leave room for"),
    "braking_hard": ("stops suddenly ahead", "stopping", "keep a safe distance behind"),
    "oncoming_drift": ("drifts over from the opposite lane", "oncoming", "brake and keep away from"),
    "pulling_out": ("moves out from the roadside", "emerging", "slow down and wait for"),
}
BEHAVIORS = tuple(_PHRASES)


@dataclass(frozen=True)
class Scenario:
    """A clip's split, and the category and behavior of its causal entity."""

    split: str
    category: str
    behavior: str


def sample_scenario(seed: int, clip_index: int) -> Scenario:
    """Sample a category and a behavior without replacement within each split, which balances a study of any length."""
    cycle_count, offset = divmod(clip_index, len(_SPLIT_CYCLE))
    split = _SPLIT_CYCLE[offset]
    index_in_split = cycle_count * _SPLIT_CYCLE.count(split) + _SPLIT_CYCLE[:offset].count(split)

    def choose_balanced(purpose: str, choices: Sequence[str]) -> str:
        epoch, index = divmod(index_in_split, len(choices))
        return choices[create_rng(seed, f"{split} {purpose}", epoch).permutation(len(choices)).item(index)]

    return Scenario(split, choose_balanced("kinds", list(CATEGORY_SPECS)), choose_balanced("behaviours", BEHAVIORS))


def _format_cause(category: str, behavior: str) -> str:
    return f"a {category} {_PHRASES[behavior][0]}"


def _format_collision(category: str, behavior: str) -> str:
    return f"the ego-car hits the {_PHRASES[behavior][1]} {category}"


def format_accident_prompt(category: str, behavior: str) -> str:
    """Return the prompt of an accident in which a `category` with one of `BEHAVIORS` is hit."""
    return format_forward_prompt(_format_cause(category, behavior), _format_collision(category, behavior))


def generate_texts(scenario: Scenario, rng: Rng) -> dict[str, str | int]:
    """Return the text columns of `annotations.csv`, including a multiple-choice question about the cause."""
    _, adjective, advice = _PHRASES[scenario.behavior]
    cause = _format_cause(scenario.category, scenario.behavior)
    # The options are five of the six pairs of two categories and three behaviors, so no option reveals the answer.
    categories = [
        scenario.category,
        choose_uniform(rng, [name for name in CATEGORY_SPECS if name != scenario.category]),
    ]
    other_behaviors = [behavior for behavior in BEHAVIORS if behavior != scenario.behavior]
    behaviors = [scenario.behavior, *rng.choice(other_behaviors, 2, replace=False)]
    wrong_causes = [_format_cause(*pair) for pair in itertools.product(categories, behaviors)][1:]
    options = rng.permutation([cause, *rng.choice(wrong_causes, 4, replace=False)]).tolist()
    return {
        "cause": cause,
        "collision": _format_collision(scenario.category, scenario.behavior),
        "prevention": f"the ego-car should {advice} the {adjective} {scenario.category}",
        "question": _QUESTION,
        "options": " | ".join(options),
        "answer": options.index(cause),
    }
