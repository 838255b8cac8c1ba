"""An inference request and its answer, free of any transport."""

from collections.abc import Callable
from typing import Any, Protocol

import msgspec

from opserve.runtime.core.errors import DeadlineError, OpserveError
from opserve.runtime.core.model import Identity
from opserve.runtime.core.tensors import Tensor

SequenceId = int | str


class Options(msgspec.Struct, frozen=True):
    # 1 is the most urgent; 0, the default, comes after every other level.
    priority: int = 0
    # The longest wait in the queue; 0 for no limit.
    timeout_seconds: float = 0.0
    device: str | None = None
    sequence_id: SequenceId | None = None
    sequence_start: bool = False
    sequence_end: bool = False
    # The parameters of each tensor that names a `layout`, by tensor name.
    input_layouts: dict[str, dict[str, Any]] = {}
    output_layouts: dict[str, dict[str, Any]] = {}
    # For a pipeline's step or a layout conversion: the key of the model that the caller addressed.
    # The work counts against that model's part of the queue.
    owner: int | None = None


DEFAULT_OPTIONS = Options()


def timed_out() -> DeadlineError:
    return DeadlineError("the request's timeout passed while it waited in the queue")


class Answer(msgspec.Struct, gc=False):
    outputs: list[Tensor]
    queue_seconds: float = 0.0
    run_seconds: float = 0.0
    # Set for a sequence's request. A sequence stays on its first version, which may not be the one addressed.
    answered_by: Identity | None = None


# Called once, on the event loop, unless the work is cancelled first.
Done = Callable[[Answer | OpserveError], None]


class Cancellable(Protocol):
    def cancel(self) -> object: ...
