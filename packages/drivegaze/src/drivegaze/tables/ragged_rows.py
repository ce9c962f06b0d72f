"""Rows of a large table whose cell count differs from the header's."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RaggedRowPolicy:
    """Specifies which ragged rows can be read without the risk of assigning a cell to the wrong column.

    A separator at the end of only the header, or of only the rows, is always accepted. The fields are column indices.
    """

    message_column: int | None = None
    """The message column, which rows may omit if it is the last column."""
    gaze_columns: Collection[int] = ()
    """A row in which all of these columns are blank may end after its message. An empty collection disables that."""

    def has_all_columns(self, cells: Sequence[str], headers: Sequence[str]) -> bool:
        """Return whether the row only has extra blank cells, or only omits unnamed columns or a final message."""
        omitted_columns = range(len(cells), len(headers))
        return not any(cell.strip() for cell in cells[len(headers) :]) and all(
            index == self.message_column or not headers[index].strip() for index in omitted_columns
        )

    def is_message_row(self, cells: Sequence[str], headers: Sequence[str], read_columns: Collection[int]) -> bool:
        """Return whether the row is short, has no gaze, and ends in the message column or in text that is not read."""
        filled_columns = [index for index, cell in enumerate(cells) if cell.strip()]
        if not self.gaze_columns or len(cells) >= len(headers) or set(filled_columns) & set(self.gaze_columns):
            return False
        return self.message_column in filled_columns or any(
            index not in read_columns and any(map(str.isalpha, cells[index])) for index in filled_columns[-1:]
        )
