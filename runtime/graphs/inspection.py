"""Moved to reading.inspection."""

from opserve.runtime.graphs.reading.inspection import inspect

__all__ = ["inspect"]
