"""The libraries of custom operators that the server was started with, as its child processes learn of them.

A library is native code, so only the command line may name one. Nothing in a version's files or settings
leads here.
"""

import json
import os
from collections.abc import Sequence
from pathlib import Path

# A child inherits no variable with this prefix, so only its parent can have set this one.
_VARIABLE = "OPSERVE_CHILD_OPS_LIBRARIES"


def environment_with_libraries(paths: Sequence[Path]) -> dict[str, str]:
    """The variables to give a worker or a sandbox."""
    # The loader would look for a bare file name on the system's search path, not in the working directory.
    return {_VARIABLE: json.dumps(list(dict.fromkeys(str(path.resolve()) for path in paths)))}


def ops_libraries() -> list[str]:
    """The libraries that this worker or sandbox must register in each session."""
    paths: list[str] = json.loads(os.environ.get(_VARIABLE, "[]"))
    return paths
