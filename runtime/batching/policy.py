"""What a model's proof and its batching settings mean for the queues."""

from collections.abc import Sequence

from opserve.runtime.batching.lanes import Policy
from opserve.runtime.batching.merging import count_rows
from opserve.runtime.core.model import Model
from opserve.runtime.core.tensors import Tensor


def policy_of(model: Model) -> Policy:
    plan, batching = model.rows, model.batching
    resizable = plan.independent or (batching.mode == "on" and bool(plan.output_axes))
    fixed_rows = plan.fixed_rows if resizable else None
    return Policy(
        merge=model.merging()[0],
        split=bool(fixed_rows) or (plan.independent and batching.mode != "off"),
        max_rows=batching.max_batch_size,
        fixed_rows=fixed_rows,
        delay_seconds=batching.max_queue_delay_ms / 1000,
    )


def rows_in(model: Model, inputs: Sequence[Tensor]) -> int:
    """How many rows a request counts as, in statistics and against the bounds of a queue."""
    counted = count_rows(model.rows, {each.name: each.shape for each in inputs})
    return counted or (
        inputs[0].shape[0] if model.batched and inputs and inputs[0].shape and len(inputs[0].data) else 1
    )
