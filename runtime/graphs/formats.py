"""Moved to reading.formats."""

from opserve.runtime.graphs.reading.formats import may_have_external_data

__all__ = ["may_have_external_data"]
