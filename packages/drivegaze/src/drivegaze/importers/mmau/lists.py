"""Reading MM-AU's accident reason answering (ArA) questions, and the training lists of Causal-VidSyn's authors."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drivegaze.dataset.mmau_annotations import strip_special_tokens
from drivegaze.formats.prompts import CAUSAL_CONNECTOR
from drivegaze.importers.annotation_overrides import read_json
from drivegaze.tables import TableRow, normalize_column_name, read_lines, read_rows
from drivegaze.tables.header_detection import require_file
from drivegaze.utils.errors import InputError

_QUESTION_COLUMNS = ("video_name", "question", "answer", "a0", "a1")
_TRAINING_LIST_LINE = re.compile(
    rf"(\d+)/(\d+)\s+\d+\s+\d+\s+(\d{{1,6}}),\[([^\[]*?), ?{CAUSAL_CONNECTOR} ([^\[]*)(?:\[(.*))?"
)


def read_questions(path: Path) -> dict[str, dict[str, Any]]:
    """Return question, options and answer by clip id. Of the files' three id columns, only `video_name` is reliable."""
    questions: dict[str, dict[str, Any]] = {}
    for row in _iter_json_rows(path) if path.suffix.lower() == ".json" else read_rows(path, _QUESTION_COLUMNS):
        match = re.fullmatch(r"(\d{1,9})[-_/](\d{1,9})", row.cells["video_name"])
        if not match:
            raise row.make_error(f"video_name must be TYPE-VIDEO, such as 43-007625, got '{row.cells['video_name']}'.")
        options = [strip_special_tokens(row.get_text(f"a{index}")) for index in range(10)]
        options, answer = options[: [*options, None].index(None)], row.parse_index("answer")
        if answer is None or answer >= len(options) or len(options) < 2:
            raise row.make_error(f"answer must be the index of one of two or more options (a0, a1, ...), got {answer}.")
        values = {"question": strip_special_tokens(row.get_text("question")), "options": options, "answer": answer}
        if questions.setdefault(f"{int(match[1])}/{int(match[2]):06}", values) != values:
            raise row.make_error(f"the clip {match[0]} has a different question in an earlier row.")
    return questions


def _iter_json_rows(path: Path) -> Iterator[TableRow]:
    records = read_json(path)
    for index, record in enumerate(records if isinstance(records, list) else [None], 1):
        if not isinstance(record, dict) or not set(_QUESTION_COLUMNS) <= set(map(normalize_column_name, record)):
            raise InputError(f"{path}: record {index} must be an ArA question with {', '.join(_QUESTION_COLUMNS)}.")
        cells = {normalize_column_name(key): "" if value is None else str(value) for key, value in record.items()}
        yield TableRow(path, index, cells)


def read_training_list(path: Path) -> dict[str, dict[str, Any]]:
    """Return the 0-based collision frame and the cause, collision and prevention texts by clip id."""
    require_file(path)
    clips = {}
    for line_number, line in enumerate(read_lines(path), 1):
        if not line.strip():
            continue
        if not (match := _TRAINING_LIST_LINE.fullmatch(" ".join(line.split()))):
            raise InputError(
                f"{path}, line {line_number}: expected the format of a training list such as train_RPFD.txt: "
                f"'11/003380 1 0 73,[CAUSE,{CAUSAL_CONNECTOR} COLLISION[PREVENTION'."
            )
        texts = zip(("cause", "collision", "prevention"), map(strip_special_tokens, match.groups()[3:]), strict=True)
        values = {"collision_frame": max(int(match[3]) - 1, 0), **{column: text for column, text in texts if text}}
        clips[f"{int(match[1])}/{match[2]}"] = values
    if not clips:
        raise InputError(f"{path} is empty. Download it again.")
    return clips
