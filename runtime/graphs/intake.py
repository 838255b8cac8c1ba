"""Moved to reading.intake."""

from opserve.runtime.graphs.reading.intake import external_sizes, parse, unpack

__all__ = ["external_sizes", "parse", "unpack"]
