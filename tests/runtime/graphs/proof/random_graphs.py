"""Grows random graphs of the ops that move rows about, blind to where the batch axis is."""

import random

import numpy as np
from onnx import TensorProto, helper, numpy_helper

END = 2**63 - 1


class RandomGraph:
    """A graph on float inputs. `shapes` holds the usable tensors with their shapes in a trial run."""

    def __init__(self, seed, declared, shapes):
        self.random = random.Random(seed)
        self.declared = declared
        self.shapes = dict(shapes)
        self.nodes, self.weights = [], []

    def model(self, output):
        graph = helper.make_graph(
            self.nodes,
            "random",
            [helper.make_tensor_value_info(n, TensorProto.FLOAT, d) for n, d in self.declared.items()],
            [_untyped(output)],
            self.weights,
        )
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])

    def grow(self):
        """Add a few nodes, which may not be valid, and return the name of their result."""
        moves = [getattr(self, name) for name in dir(self) if name.startswith("move_")]
        move = self.random.choice(moves + [self.move_reshape] * 5 + [self.move_transpose, self.move_pair] * 2)
        return move(self.pick())

    def node(self, op, *inputs, **attributes):
        name = f"t{len(self.nodes)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(op, names, [name], **attributes))
        return name

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def floats(self, *shape):
        rng = np.random.default_rng(self.random.getrandbits(32))
        return rng.normal(size=shape).astype(np.float32)

    def pick(self):
        names = list(self.shapes)
        return names[-1] if self.random.random() < 0.6 else self.random.choice(names)

    def axis(self, x):
        rank = len(self.shapes[x])
        return self.random.randrange(-rank, rank)

    def size(self, x=None, axis=None):
        x = x or self.pick()
        return self.node("Gather", self.node("Shape", x), [self.axis(x) if axis is None else axis])

    def any_size(self):
        kind = self.random.random()
        if kind < 0.3:
            return self.constant([self.random.choice([1, 2, 3, 4])])
        if kind < 0.8:
            return self.size()
        other = self.size() if self.random.random() < 0.5 else [self.random.choice([1, 2])]
        return self.node(self.random.choice(["Mul", "Mul", "Div", "Add", "Sub", "Min"]), self.size(), other)

    def positions(self, size):
        return self.node("Range", np.int64(0), self.node("Squeeze", size), np.int64(1))

    def move_reshape(self, x):
        source = self.random.choice([x, x, self.pick()])
        sizes = [self.size(source, axis) for axis in range(len(self.shapes[source]))]
        for _ in range(self.random.randrange(3)):
            at, change = self.random.randrange(len(sizes)), self.random.randrange(4)
            if change == 0 and at:
                sizes[at - 1 : at + 1] = [self.node("Mul", *sizes[at - 1 : at + 1])]
            elif change == 1:
                sizes[at : at + 1] = self.random.sample([self.node("Div", sizes[at], [2]), [2]], 2)
            elif change == 2:
                sizes.insert(self.random.randrange(len(sizes)), sizes.pop(at))
            else:
                sizes[at] = self.random.choice([[0], self.any_size()])
        if self.random.random() < 0.5:
            sizes[self.random.randrange(len(sizes))] = [-1]
        return self.node("Reshape", x, self.node("Concat", *sizes, axis=0))

    def move_flatten(self, x):
        return self.node("Flatten", x, axis=self.axis(x))

    def move_transpose(self, x):
        rank = len(self.shapes[x])
        return self.node("Transpose", x, perm=self.random.sample(range(rank), rank))

    def move_squeeze(self, x):
        if self.random.random() < 0.2:
            return self.node("Squeeze", x)
        return self.node(self.random.choice(["Squeeze", "Unsqueeze"]), x, [self.axis(x)])

    def move_pair(self, x):
        return self.node(self.random.choice(["Add", "Sub", "Max", "MatMul"]), x, self.pick())

    def move_weights(self, x):
        shape = [self.random.choice([1, size]) for size in self.shapes[x]]
        if self.random.random() < 0.5:
            return self.node("MatMul", x, self.floats(self.shapes[x][-1], 2))
        return self.node("Add", x, self.floats(*shape) if self.random.random() < 0.7 else np.ones(shape, "f"))

    def move_reduce(self, x):
        op = self.random.choice(["ReduceSum", "ReduceMax", "ReduceMean"])
        return self.node(op, x, [self.axis(x)], keepdims=self.random.randrange(2))

    def move_along(self, x):
        if self.random.random() < 0.5:
            return self.node("CumSum", x, np.int64(self.axis(x)))
        return self.node("Softmax", x, axis=self.axis(x))

    def move_slice(self, x):
        end = self.random.choice([[END], [-1], self.any_size()])
        return self.node("Slice", x, [self.random.choice([0, 0, 1, -1])], end, [self.axis(x)])

    def move_concat(self, x):
        return self.node("Concat", x, self.pick(), axis=self.axis(x))

    def move_pad(self, x):
        return self.node("Pad", x, self.node("Concat", [0], self.any_size(), axis=0), "", [self.axis(x)])

    def move_gather(self, x):
        indices = self.random.choice([np.int64(0), [0, 1], [1, 0], self.positions(self.any_size())])
        return self.node("Gather", x, indices, axis=self.axis(x))

    def move_gather_nd(self, x):
        rows = self.node("Unsqueeze", self.positions(self.size(x)), [1])
        best = self.node("ArgMax", self.node("Flatten", self.pick()), axis=1)
        columns = self.random.sample([rows, self.node("Mod", best, np.int64(2))], 2)
        return self.node("GatherND", x, self.node("Concat", *columns, axis=1))

    def move_repeat(self, x):
        sizes = [self.any_size() if self.random.random() < 0.4 else [1] for _ in self.shapes[x]]
        return self.node(self.random.choice(["Tile", "Expand"]), x, self.node("Concat", *sizes, axis=0))

    def move_fill(self, x):
        shape = self.node("Shape", x)
        if self.random.random() < 0.5:
            return self.node("Expand", self.floats(self.shapes[x][-1]), shape)
        return self.node("ConstantOfShape", shape, value=numpy_helper.from_array(self.floats(1)))

    def move_leak(self, x):
        numbers = self.random.choice([self.any_size(), self.positions(self.size())])
        return self.node("Add", x, self.node("Cast", numbers, to=TensorProto.FLOAT))

    def move_einsum(self, x):
        other = self.pick()
        terms = [
            "".join(self.random.sample("abcdef"[: len(self.shapes[t]) + 1], len(self.shapes[t])))
            for t in (x, other)
        ]
        letters = sorted(set("".join(terms)))
        result = "".join(self.random.sample(letters, self.random.randint(1, len(letters))))
        return self.node("Einsum", x, other, equation=f"{terms[0]},{terms[1]}->{result}")

    def _subgraph(self, inputs, node, *leading):
        return helper.make_graph([node], "inner", inputs, [*leading, _untyped(node.output[0])])

    def move_branch(self, x):
        condition = self.node("Greater", self.any_size(), [2])
        then, otherwise = (
            self._subgraph([], helper.make_node(op, [source], [f"{op}{len(self.nodes)}"]))
            for op, source in (("Neg", x), ("Abs", self.pick()))
        )
        return self.node("If", condition, then_branch=then, else_branch=otherwise)

    def move_loop(self, x):
        rounds = self.node("Squeeze", self.any_size())
        counter, going, state, result = (f"{name}{len(self.nodes)}" for name in "igsr")
        step = self.random.choice(
            [
                helper.make_node("Add", [state, self.pick()], [result]),
                helper.make_node("Transpose", [state], [result]),
                helper.make_node("Concat", [state, x], [result], axis=self.axis(x)),
            ]
        )
        condition = helper.make_tensor_value_info(going, TensorProto.BOOL, [])
        inputs = [helper.make_tensor_value_info(counter, TensorProto.INT64, []), condition, _untyped(state)]
        return self.node("Loop", rounds, np.True_, x, body=self._subgraph(inputs, step, condition))


class MaskedGraph(RandomGraph):
    """Also applies the input "mask", of shape [rows, length], along axes chosen at random."""

    def grow(self):
        if self.random.random() < 0.6:
            return super().grow()
        x = self.pick()
        rank, axis = len(self.shapes[x]), self.axis(x)
        along = self.random.choice([axis % rank, 1])
        mask = self.node(
            "Unsqueeze", "mask", np.array([at for at in range(1, rank) if at != along], np.int64)
        )
        if self.random.random() < 0.5:
            kept = self.node("Mul", x, mask)
        else:
            bias = self.node("Mul", self.node("Sub", np.float32(1), mask), np.float32(-1e9))
            kept = self.node("Softmax", self.node("Add", x, bias), axis=axis)
        return self.node("ReduceSum", kept, [axis]) if self.random.random() < 0.4 else kept


def _untyped(name):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
