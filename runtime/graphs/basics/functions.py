"""Replaces the calls of a model's functions with their bodies, as the engine does when it loads it."""

from collections.abc import Collection

from onnx import GraphProto, ModelProto, inliner

from opserve.runtime.graphs.basics.walk import all_graphs, all_nodes


def inline_if_they_use(model: ModelProto, op_types: Collection[str]) -> None:
    """Inlines all of the model's functions, but only if the model uses one of `op_types` somewhere."""
    if not (model.functions and any(node.op_type in op_types for node in all_nodes(model))):
        return
    # The engine reads a function at the model's opset, while the inliner skips one that declares another.
    versions = {entry.domain: entry.version for entry in model.opset_import}
    for function in model.functions:
        for entry in function.opset_import:
            entry.version = versions.setdefault(entry.domain, entry.version)
    # The inliner ignores an attribute's default. So each level of calls gets its defaults, outermost first.
    while outermost := _outermost(model):
        _pass_defaults(model)
        count = len(model.functions)
        model.CopyFrom(inliner.inline_selected_functions(model, outermost))
        if len(model.functions) == count:
            return


def _outermost(model: ModelProto) -> list[tuple[str, str]]:
    bodies = GraphProto(node=[node for function in model.functions for node in function.node])
    called = {(node.domain, node.op_type) for graph in all_graphs(bodies) for node in graph.node}
    return sorted({(function.domain, function.name) for function in model.functions} - called)


def _pass_defaults(model: ModelProto) -> None:
    defaults = {(each.domain, each.name, each.overload): each.attribute_proto for each in model.functions}
    for graph in all_graphs(model.graph):
        for node in graph.node:
            given = {attribute.name for attribute in node.attribute}
            unset = defaults.get((node.domain, node.op_type, node.overload), ())
            node.attribute.extend(attribute for attribute in unset if attribute.name not in given)
