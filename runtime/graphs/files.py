"""Moved to basics.files."""

from opserve.runtime.graphs.basics.files import ModelWriter, read_model, remove_model

__all__ = ["ModelWriter", "read_model", "remove_model"]
