"""Guesses at where the inputs' batch axes are, most likely first. Only a proof can accept one."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx

from opserve.runtime.graphs.proof.facts import Axis, Refusal, TensorFact
from opserve.runtime.graphs.proof.sizes import Size, derived


@dataclass(frozen=True)
class Declared:
    """An input or output as the file describes it. A size of None is dynamic."""

    sizes: tuple[int | None, ...]
    labels: tuple[str, ...]
    element: int

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Declared | None":
        if not value.type.tensor_type.HasField("shape"):
            return None
        dims = value.type.tensor_type.shape.dim
        sizes = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in dims
        )
        return cls(sizes, tuple(dim.dim_param for dim in dims), value.type.tensor_type.elem_type)

    @property
    def dynamic(self) -> list[int]:
        return [index for index, size in enumerate(self.sizes) if size is None]

    @property
    def labelled(self) -> list[int]:
        """The axes whose names say "batch", which is a hint and no evidence."""
        return [index for index in self.dynamic if "batch" in self.labels[index].lower()]

    def tensor(self, name: str, given: Mapping[int, Axis]) -> TensorFact:
        """The input's facts: each dynamic size that is not given is a symbol of its own."""
        sizes: list[Size] = [
            derived("input", name, index) if size is None else size for index, size in enumerate(self.sizes)
        ]
        return TensorFact(tuple(given.get(index, Axis(size)) for index, size in enumerate(sizes)))


@dataclass(frozen=True)
class Hypothesis:
    axes: dict[str, int | None]
    fixed_rows: int | None = None
    # Inputs whose second axes are taken to have one size.
    same_length: tuple[str, ...] = ()

    def tensors(self, inputs: Mapping[str, Declared], batch: Axis) -> dict[str, TensorFact]:
        length = {1: Axis(derived("input", "length"))}
        return {
            name: inputs[name].tensor(
                name, ({} if index is None else {index: batch}) | (length if name in self.same_length else {})
            )
            for name, index in self.axes.items()
        }


def request_inputs(graph: onnx.GraphProto) -> dict[str, Declared]:
    """The inputs that every request gives."""
    defaults = {weight.name for weight in graph.initializer} | {
        s.values.name for s in graph.sparse_initializer
    }
    inputs = {}
    for value in graph.input:
        if value.name not in defaults:
            if (declared := Declared.of(value)) is None:
                raise Refusal(f"input '{value.name}' is not a tensor of known rank")
            inputs[value.name] = declared
    return inputs


def hypotheses(model: onnx.ModelProto, inputs: Mapping[str, Declared]) -> Iterator[Hypothesis]:
    seen = []
    for hypothesis in _candidates(model, inputs):
        if hypothesis not in seen and any(axis is not None for axis in hypothesis.axes.values()):
            seen.append(hypothesis)
            yield hypothesis


def _candidates(model: onnx.ModelProto, inputs: Mapping[str, Declared]) -> Iterator[Hypothesis]:
    nodes = itertools.chain(model.graph.node, *(function.node for function in model.functions))
    recurrent = any(node.op_type in ("LSTM", "GRU", "RNN") for node in nodes)
    leading = any(0 in declared.dynamic for declared in inputs.values())
    options = {name: _options(declared, recurrent) for name, declared in inputs.items()}
    labelled = any(declared.labelled for declared in inputs.values())
    if not leading and not labelled:
        yield from _fixed(inputs, 0)
    usual = {name: choices[0] for name, choices in options.items()}
    yield Hypothesis(usual)
    # An exporter that knows two lengths to be equal reads either one in place of the other.
    lists = tuple(name for name, axis in usual.items() if axis == 0 and 1 in inputs[name].dynamic)
    if len(lists) > 1:
        yield Hypothesis(usual, same_length=lists)
    yield Hypothesis({name: axis if axis == 0 else None for name, axis in usual.items()})
    yield Hypothesis({name: 1 if 1 in options[name] else axis for name, axis in usual.items()})
    if not leading:
        yield from _fixed(inputs, 0)
    if recurrent:
        yield from _fixed(inputs, 1)
    # Later inputs are the likelier to be parameters, so they are changed first.
    undecided = [name for name in reversed(options) if len(options[name]) > 1]
    for count in range(1, len(undecided) + 1):
        for names in itertools.combinations(undecided, count):
            for changed in itertools.product(*(options[name][1:] for name in names)):
                yield Hypothesis(usual | dict(zip(names, changed, strict=True)))


def _options(declared: Declared, recurrent: bool) -> list[int | None]:
    """Where one input's dynamic batch axis may be. Names only choose what is tried."""
    # Merging along what the author calls time would be right, but would hide that the rows do mix.
    rows_first = 0 in declared.labelled or declared.labels[:1] in (("N",), ("B",))
    second = 1 in declared.dynamic and (recurrent or (len(declared.sizes) > 2 and not rows_first))
    likely = [*declared.labelled, *([0] if 0 in declared.dynamic else []), *([1] if second else [])]
    return [*dict.fromkeys(likely), None]


def _fixed(inputs: Mapping[str, Declared], index: int) -> Iterator[Hypothesis]:
    """The batch is the size that the first matrix has at `index`. A vector is more likely features."""
    matrices = [declared for declared in inputs.values() if len(declared.sizes) > 1 + index]
    rows = matrices[0].sizes[index] if matrices else None
    if not rows:
        return
    everywhere: dict[str, int | None] = {}
    for name, declared in inputs.items():
        places = [at for at in (index, 1 - index) if declared.sizes[at : at + 1] == (rows,)]
        # A recurrent state is [layers, batch, width] even where the data has its batch first.
        everywhere[name] = (
            places[0] if places and (places[0] == 0 or len(declared.sizes) == 3 or index) else None
        )
    yield Hypothesis(everywhere, rows)
    yield Hypothesis(
        {name: at if len(inputs[name].sizes) > 1 else None for name, at in everywhere.items()}, rows
    )
    first = next(name for name, declared in inputs.items() if declared is matrices[0])
    states = {name: 1 for name, d in inputs.items() if name != first and d.sizes[1:-1] == (rows,)}
    yield Hypothesis(everywhere | states, rows)
