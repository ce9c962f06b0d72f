"""The problems that validation finds, and its result. The fields are the keys of `drivegaze validate --json`."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field

from drivegaze.utils.errors import format_count, format_truncated_list

RESTORE_HINT = "Restore the file from a backup, or build or import again into a new directory."
_NOUN_BY_COUNT_KEY = {
    "clips": "clip",
    "showings": "trial",
    "frames": "frame",
    "samples": "sample",
    "videos": "video",
    "maps": "map",
}


@dataclass(frozen=True)
class Problem:
    """One type of error in one `file`, with a hint on how to fix it (`mend`) and all its locations (`places`)."""

    file: str
    message: str
    mend: str
    places: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        locations = f": {format_truncated_list(self.places)}" if self.places else ""
        return f"{self.file}: {self.message}{locations}\n    {self.mend}"


class ProblemCollector:
    """Groups errors by file, message and hint, so that ten thousand missing videos are reported as one problem."""

    def __init__(self) -> None:
        self._locations: dict[tuple[str, str, str], dict[str, None]] = {}

    def add_problem(self, file: str, message: str, *locations: object, hint: str = RESTORE_HINT) -> None:
        """Record an error in `file`, at any number of `locations`."""
        self._locations.setdefault((file, message, hint), {}).update(dict.fromkeys(map(str, locations)))

    def add_if_any(self, file: str, message: str, locations: Iterable[object], hint: str = RESTORE_HINT) -> None:
        """Record an error in `file` unless `locations` is empty."""
        if locations := list(locations):
            self.add_problem(file, message, *locations, hint=hint)

    def merge_problems(self, problems: Iterable[Problem]) -> None:
        """Record the `problems` that another collector found."""
        for problem in problems:
            self.add_problem(problem.file, problem.message, *problem.places, hint=problem.mend)

    def list_problems(self) -> list[Problem]:
        """Return the grouped problems in the order in which they were first recorded."""
        return [Problem(*key, list(locations)) for key, locations in self._locations.items()]


@dataclass
class ValidationResult:
    """The `problems` of the dataset at the path `dataset`."""

    dataset: str
    problems: list[Problem] = field(default_factory=list)
    checked: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_NOUN_BY_COUNT_KEY, 0))
    """The count of checked items by type. "showings" counts trials, and "maps" those whose content was checked."""
    notes: list[str] = field(default_factory=list)
    """The checks that were skipped, with the reasons."""

    @property
    def valid(self) -> bool:
        return not self.problems

    def to_json(self) -> str:
        """Return the result as `drivegaze validate --json` prints it."""
        return json.dumps({"valid": self.valid, **asdict(self)}, indent=2)

    def __str__(self) -> str:
        status = f"has {format_count(len(self.problems), 'problem')}" if self.problems else "is valid"
        counts = ", ".join(
            format_count(count, "box", "boxes") if key == "boxes" else format_count(count, _NOUN_BY_COUNT_KEY[key])
            for key, count in self.checked.items()
        )
        return "\n".join([*map(str, self.problems), f"{self.dataset} {status}. Checked {counts}.", *self.notes])
