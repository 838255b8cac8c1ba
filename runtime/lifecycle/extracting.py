"""Turns an exported version back into a model file, for commands that run on the user's own machine."""

import sys
from pathlib import Path

from opserve.runtime.graphs.basics import files
from opserve.runtime.graphs.reading import intake


def extract_model(archive: Path, scratch: Path, output: Path) -> None:
    """Writes the archive's model to `output`, and any external data beside it as OUTPUT.data."""
    model = intake.unpack(archive, scratch, sys.maxsize).model
    assert model is not None, "a pipeline has no model file"
    files.remove_model(output)
    files.ModelWriter(model, output).save(files.read_model(model))
