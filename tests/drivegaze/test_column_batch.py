"""Compares the views of a `ColumnBatch` with plain Python, for selections on both sides of its scalar threshold."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from drivegaze.logs.timestamps import compute_median
from drivegaze.tables import ColumnBatch, TableHeader
from drivegaze.utils.errors import InputError


def create_batch(texts):
    header = TableHeader(Path("table.csv"), "\t", 1, ["value"])
    return ColumnBatch(header, {"value": 0}, {0: pa.array(texts, pa.string())}, lambda row: row + 2)


@pytest.mark.parametrize("row_count", [0, 1, 5, 60])
def test_selected_rows_match_plain_python(row_count):
    rng = np.random.default_rng(row_count)
    cells = [None, "1,5", " 1,5", "2.25", "-3"]
    texts = [cells[index] for index in rng.integers(len(cells), size=50).repeat(2)]
    rows = np.sort(rng.permutation(len(texts))[:row_count])
    batch, expected = create_batch(texts).select_rows(rows), [(texts[row] or "").strip() for row in rows]
    assert batch.get_texts("value") == expected
    assert batch.map_labels("value", len, int).tolist() == list(map(len, expected))
    assert batch.find_filled_rows("absent", "value").tolist() == list(map(bool, expected))
    is_changed = [index == 0 or text != expected[index - 1] for index, text in enumerate(expected)]
    assert batch.find_changed_rows("value", "absent").tolist() == is_changed
    numbers = [float(text.replace(",", ".") or "nan") for text in expected]
    np.testing.assert_array_equal(batch.parse_numbers("value"), numbers)


@pytest.mark.parametrize("row_count", [2, 100])
@pytest.mark.parametrize(("text", "message"), [("1,234", "thousands separator"), ("12 px", "is not a number")])
def test_invalid_number_is_rejected_with_its_line(row_count, text, message):
    with pytest.raises(InputError, match=f"line {row_count + 1}, column 'value'.*{message}"):
        create_batch(["7"] * (row_count - 1) + [text]).parse_numbers("value")


@pytest.mark.parametrize("value_count", [1, 2, 7, 100])
def test_median_matches_numpy(value_count):
    values = np.random.default_rng(value_count).integers(-50, 50, value_count)
    assert compute_median(values) == np.median(values)
