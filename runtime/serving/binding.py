"""Checks a request against a model's signature. The result is cached by names, types and shapes."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from opserve.runtime.batching.policy import policy_of, rows_in
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.model import Model
from opserve.runtime.core.narrowing import check_fit
from opserve.runtime.core.tensors import Shape, Tensor, TensorSpec, carry_sizes, form_of

_REMEMBERED = 1024


@dataclass(slots=True)
class Binding:
    rows: int
    # The outputs to compute. Empty means all that the engine has.
    outputs: tuple[str, ...]
    # For each of the model's inputs: its place in the request, and its shape. None if the request matches.
    arrangement: list[tuple[int, Shape]] | None

    def arrange(self, inputs: list[Tensor]) -> list[Tensor]:
        if self.arrangement is None:
            return inputs
        return [
            Tensor(inputs[at].name, inputs[at].datatype, shape, inputs[at].data)
            for at, shape in self.arrangement
        ]


class Binder:
    """A served version, with the checks of its requests."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.inputs = {spec.name: spec for spec in model.inputs}
        self.outputs = {spec.name: spec for spec in model.outputs}
        self.visible_outputs = tuple(spec.name for spec in model.outputs if not spec.hidden)
        self.reshapes_outputs = any(spec.model_shape is not None for spec in model.outputs)
        self._is_resizable = bool(policy_of(model).fixed_rows)
        self._narrowed = {spec.name: spec.narrowed_to for spec in model.inputs if spec.narrowed_to}
        self._known: dict[Hashable, Binding] = {}

    def bind(self, inputs: list[Tensor], outputs: tuple[str, ...] = ()) -> Binding:
        signature = (outputs, *map(form_of, inputs))
        binding = self._known.get(signature)
        if binding is None:
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            binding = self._known[signature] = self._check(inputs, outputs)
        if self._narrowed:
            for each in inputs:
                if each.name in self._narrowed:
                    check_fit(each, self._narrowed[each.name])
        return binding

    def present(self, outputs: list[Tensor]) -> list[Tensor]:
        """The model's outputs in the shapes that its config promises."""
        for each in outputs:
            spec = self.outputs[each.name]
            if spec.model_shape is None or spec.shape is None:
                continue
            if spec.model_shape == () and math.prod(each.shape) == 1:
                each.shape = spec.shape
            else:
                if not TensorSpec(spec.name, spec.datatype, spec.model_shape).accepts(each.shape):
                    raise InvalidError(
                        f"output '{each.name}' has shape {list(each.shape)}, but the config "
                        f"expects {list(spec.model_shape)}"
                    )
                each.shape = carry_sizes(each.shape, spec.model_shape, spec.shape)
        return outputs

    def has_batch_axis_first(self, output: Tensor) -> bool:
        """Whether the output's first axis counts rows. It does where a fixed batch was resized."""
        plan, spec = self.model.rows, self.outputs.get(output.name)
        # The first axis of an output that the config has reshaped says nothing of the rows that were sent.
        is_reshaped = spec is not None and spec.model_shape is not None
        is_resized = (
            plan.independent and plan.fixed_rows is not None and output.shape[:1] != (plan.fixed_rows,)
        )
        return self.model.batched or (
            is_resized and not is_reshaped and plan.output_axes.get(output.name) == 0
        )

    def check_outputs(self, outputs: Sequence[str]) -> None:
        for index, name in enumerate(outputs):
            if name not in self.outputs:
                raise InvalidError(
                    f"{self.model.title} has no output '{name}'; it has {_listed(self.model.outputs)}"
                )
            if name in outputs[:index]:
                raise InvalidError(f"output '{name}' is requested twice")

    def input_spec(self, name: str) -> TensorSpec:
        if name not in self.inputs:
            raise InvalidError(
                f"{self.model.title} has no input '{name}'; it takes {_listed(self.model.inputs)}"
            )
        return self.inputs[name]

    def _check(self, inputs: list[Tensor], outputs: tuple[str, ...]) -> Binding:
        places: dict[str, int] = {}
        for place, each in enumerate(inputs):
            spec = self.input_spec(each.name)
            if places.setdefault(each.name, place) != place:
                raise InvalidError(f"input '{each.name}' is given twice")
            if each.datatype != spec.datatype:
                raise InvalidError(
                    f"input '{each.name}' is {each.datatype}, but the model takes {spec.datatype}"
                )
        if missing := [spec for spec in self.model.inputs if not spec.optional and spec.name not in places]:
            stateful = "; its state comes with a sequence_id" if self.model.state else ""
            raise InvalidError(f"{self.model.title} also needs the input {_listed(missing)}{stateful}")
        self.check_outputs(outputs)
        shapes = {
            name: self._model_shape(spec, inputs[places[name]].shape)
            for name, spec in self.inputs.items()
            if name in places
        }
        arrangement = [(places[name], shape) for name, shape in shapes.items()]
        hides = len(self.visible_outputs) < len(self.outputs)
        return Binding(
            rows_in(
                self.model,
                [Tensor(name, self.inputs[name].datatype, shape, b"") for name, shape in shapes.items()],
            ),
            outputs or (self.visible_outputs if hides else ()),
            None
            if arrangement == [(place, each.shape) for place, each in enumerate(inputs)]
            else arrangement,
        )

    def _model_shape(self, spec: TensorSpec, shape: Shape) -> Shape:
        if spec.shape == () and shape == (1,):
            return ()
        # A config cannot say "one value a row", so Triton's clients send such an input as a column.
        if self.model.batched and spec.shape == (-1,) and shape[1:] == (1,):
            return shape[:1]
        plan, compared = self.model.rows, shape
        axis = plan.input_axes.get(spec.name, 0)
        if spec.shape and len(shape) == len(spec.shape) and axis is not None and axis < len(shape):
            compared = (*shape[:axis], spec.shape[axis], *shape[axis + 1 :])
        is_resized = self._is_resizable and spec.name in plan.input_axes and 0 not in shape
        if not spec.accepts(compared if is_resized else shape):
            why = ""
            if spec.accepts(compared) and not self._is_resizable and not self.model.pipeline:
                why = f"; its batch size is fixed, and cannot be padded or split because {plan.reason}"
            raise InvalidError(
                f"input '{spec.name}' has shape {list(shape)}, "
                f"but the model takes {list(spec.shape or ())}{why}"
            )
        if spec.model_shape is None or spec.shape is None:
            return shape
        return carry_sizes(shape, spec.shape, spec.model_shape)


def _listed(specs: Sequence[TensorSpec]) -> str:
    return ", ".join(f"'{spec.name}'" for spec in specs[:32]) or "none"
