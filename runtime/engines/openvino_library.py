"""The only module that imports OpenVINO, an optional library. Importing this module does not import it."""

import functools
import importlib.util
import sys
from typing import Any

from opserve.runtime.core.errors import OpserveError


def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


@functools.cache
def core() -> Any:
    if not is_installed():
        raise OpserveError("this build needs OpenVINO: pip install 'opserve[openvino]'")
    # This package of conversion tools reports to OpenVINO's maker when it is imported. With None in its
    # place, OpenVINO's own import skips it.
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]
    import openvino

    return openvino.Core()


def has_bfloat16() -> bool:
    """Whether the processor computes in BF16."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
