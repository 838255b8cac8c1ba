"""A bound on rows and bytes that many models share, and that no model can use up for the others."""

from collections.abc import Hashable

# With a backlog full, each model may still hold an even part of this share of the bound.
_RESERVE = 0.25


class Backlog:
    """Counts what each owner, such as a model, holds.

    Once the bound is reached, the owner that holds the most is refused. The others are measured as if it
    were not there, so one flood or one huge request takes nothing from them. Should they fill the bound
    as well, an owner that holds little is still admitted. The total therefore stays near twice the bound.
    """

    __slots__ = ("_bytes_by_owner", "_rows_by_owner", "max_bytes", "max_rows", "rows", "size_bytes")

    def __init__(self, max_rows: int, max_bytes: int) -> None:
        self.max_rows, self.max_bytes = max_rows, max_bytes
        self.rows = self.size_bytes = 0
        self._rows_by_owner: dict[Hashable, int] = {}
        self._bytes_by_owner: dict[Hashable, int] = {}

    @property
    def fill(self) -> float:
        return max(self.rows / self.max_rows, self.size_bytes / self.max_bytes)

    def add(self, owner: Hashable, rows: int, size_bytes: int) -> None:
        """Negative amounts give back what was added."""
        self.rows += rows
        self.size_bytes += size_bytes
        if rows := rows + self._rows_by_owner.pop(owner, 0):
            self._rows_by_owner[owner] = rows
        if size_bytes := size_bytes + self._bytes_by_owner.pop(owner, 0):
            self._bytes_by_owner[owner] = size_bytes

    def has_room(self, owner: Hashable, rows: int, size_bytes: int) -> bool:
        """One request may pass the bound, or a request larger than the bound could never be served."""
        return (
            self.rows < self.max_rows or _is_exempt(self._rows_by_owner, owner, rows, self.max_rows)
        ) and (
            self.size_bytes < self.max_bytes
            or _is_exempt(self._bytes_by_owner, owner, size_bytes, self.max_bytes)
        )

    def __str__(self) -> str:
        return f"{self.rows} rows, {self.size_bytes} bytes"


def _is_exempt(held: dict[Hashable, int], owner: Hashable, amount: int, bound: int) -> bool:
    """Whether `owner` may add `amount`, although the bound has been reached."""
    own, largest = held.get(owner, 0), max(held.values())
    if amount <= 0 or (own < largest and sum(held.values()) - largest < bound):
        return True
    return own + amount <= max(1, _RESERVE * bound / len(held))
