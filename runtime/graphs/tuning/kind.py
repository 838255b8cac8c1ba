"""What a kind of candidate consists of, and the list of all kinds."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from opserve.runtime.graphs.tuning import kinds
from opserve.runtime.graphs.tuning.bench import Bench
from opserve.runtime.graphs.tuning.workpiece import Workpiece

Choices = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Kind:
    name: str
    # Kinds are tried in ascending order: bases below 100, other exact kinds below 200, and then the rest.
    order: int
    # `Offer` explains these two.
    is_exact: bool
    is_base: bool = False
    # Whether the kind is worth a try. This must be quick, and must not change the workpiece.
    applies: Callable[[Workpiece], bool]
    # Changes the workpiece's graph or build. It raises an InvalidError with the reason if it cannot.
    apply: Callable[[Workpiece, Choices], object]
    # Makes the choices for `apply` from the calibration samples. It must not change the workpiece.
    choose: Callable[[Workpiece, Bench], Choices] | None = None


@functools.cache
def all_kinds() -> dict[str, Kind]:
    modules = pkgutil.iter_modules(kinds.__path__, f"{kinds.__name__}.")
    found: list[Kind] = [importlib.import_module(module.name).KIND for module in modules]
    return {kind.name: kind for kind in sorted(found, key=lambda kind: kind.order)}
