"""Moved to reading.intake."""

from opserve.runtime.graphs.reading.intake import unpack
from opserve.runtime.graphs.reading.parsing import external_sizes, parse

__all__ = ["external_sizes", "parse", "unpack"]
