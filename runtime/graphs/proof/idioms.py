"""Groups of nodes that keep rows apart together, although one of them alone would not.

The proof walks a rewritten list of nodes. The model itself is not changed.
"""

from collections import defaultdict

from onnx import GraphProto, NodeProto, helper

from opserve.runtime.graphs.basics.walk import reads
from opserve.runtime.graphs.proof.facts import Axis, Refusal, Shape, TensorFact
from opserve.runtime.graphs.proof.sizes import Trait, fresh
from opserve.runtime.graphs.proof.step import MICROSOFT, NodeVisit, rule

# The domain of the ops that stand for idioms.
IDIOM = "opserve.idiom"


def simplified(graph: GraphProto) -> list[NodeProto]:
    makers = {name: node for node in graph.node for name in node.output}
    readers: defaultdict[str, list[NodeProto | None]] = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            readers[name].append(node)
    for output in graph.output:
        readers[output.name].append(None)
    nodes: list[NodeProto] = []
    unused: list[NodeProto] = []
    for node in graph.node:
        if node.op_type == "ScatterND" and (assignment := _assignment(node, makers)):
            nodes += assignment
            unused.append(node)
            for name in assignment[0].input:
                readers[name].append(None)
        elif (node.domain, node.op_type) == (MICROSOFT, "Tokenizer") and _is_only_counted(node, readers):
            nodes.append(helper.make_node("CountedTokens", node.input, node.output, node.name, domain=IDIOM))
        else:
            nodes.append(node)
    # Leave out the nodes that served only a replaced one.
    dropped = set()
    for node in unused:
        for name in reads(node):
            readers[name] = [reader for reader in readers[name] if reader is not node]
            maker = makers.get(name)
            if maker and id(maker) not in dropped and not any(readers[each] for each in maker.output):
                dropped.add(id(maker))
                unused.append(maker)
    return [node for node in nodes if id(node) not in dropped]


def _attribute(node: NodeProto, name: str, default: object = None) -> object:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def _assignment(scatter: NodeProto, makers: dict[str, NodeProto]) -> list[NodeProto] | None:
    """PyTorch's `x[condition] = value`, which lists the places with NonZero, as a Where."""

    def source(name: str, *ops: str) -> str | None:
        for op in ops:
            maker = makers.get(name)
            if not maker or (maker.domain, maker.op_type) != ("", op) or not maker.input:
                return None
            if op == "Transpose" and _attribute(maker, "perm", [1, 0]) != [1, 0]:
                return None
            name = maker.input[0]
        return name

    if scatter.domain or len(scatter.input) != 3 or _attribute(scatter, "reduction", b"none") != b"none":
        return None
    target, places, updates = scatter.input
    condition = source(places, "Transpose", "NonZero")
    value = source(updates, "Reshape", "Expand") or source(updates, "Expand")
    if not (condition and value):
        return None
    checked, chosen = f"{scatter.output[0]}\0checked", f"{scatter.output[0]}\0chosen"
    return [
        helper.make_node("AssignedPlaces", [condition, value, target], [checked], scatter.name, domain=IDIOM),
        helper.make_node("Cast", [checked], [chosen], scatter.name, to=9),
        helper.make_node("Where", [chosen, value, target], scatter.output, scatter.name),
    ]


@rule("AssignedPlaces", IDIOM)
def assigned_places(step: NodeVisit) -> list[TensorFact]:
    condition, value, target = map(step.data, range(3))
    is_scalar = value.shared and len(value.shape) <= 1 and all(axis.size == 1 for axis in value.shape)
    if not is_scalar or [axis.size for axis in condition.shape] != [axis.size for axis in target.shape]:
        raise Refusal("writes to places that depend on the data")
    return [condition]


def _is_only_counted(tokenizer: NodeProto, readers: dict[str, list[NodeProto | None]]) -> bool:
    """Whether the tokens go only to vectorizers that ignore the filler, which evens out the rows."""
    filler = _attribute(tokenizer, "pad_value")

    def ignores_filler(reader: NodeProto | None) -> bool:
        if reader is None or reader.domain or reader.op_type != "TfIdfVectorizer":
            return False
        pool = _attribute(reader, "pool_strings")
        return isinstance(pool, list) and filler not in pool

    def is_harmless(reader: NodeProto | None) -> bool:
        if reader and (reader.domain, reader.op_type, _attribute(reader, "axis", 1)) == ("", "Flatten", 1):
            return all(map(ignores_filler, readers[reader.output[0]]))
        return ignores_filler(reader)

    return not _attribute(tokenizer, "mark") and all(map(is_harmless, readers[tokenizer.output[0]]))


@rule("CountedTokens", IDIOM)
def counted_tokens(step: NodeVisit) -> list[Shape]:
    axes = step.axes(0)
    # Between the texts of one row, the filler would decide which tokens are neighbours.
    if any(axis.size != 1 or axis.followed for axis in axes[1:]):
        raise Refusal("pads each text to the most tokens found in any row")
    return [(*axes, Axis(fresh(traits=Trait.BY_DATA)))]
