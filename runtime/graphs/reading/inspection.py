"""Finds the facts about a new model: parses it, proves it, fits it to the devices, opens it and tries it."""

import json
import time
from pathlib import Path

from msgspec.structs import replace
from onnx import ModelProto

from opserve.runtime.core import host
from opserve.runtime.core.build import Build
from opserve.runtime.core.device import Device
from opserve.runtime.core.facts import Facts, Trial
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tasks import POOLED
from opserve.runtime.engines import signature
from opserve.runtime.engines.session import Session
from opserve.runtime.files import hub
from opserve.runtime.graphs.basics.files import is_ort_format, read_model
from opserve.runtime.graphs.fitting.copies import decompile_if_needed, write_fitted
from opserve.runtime.graphs.fitting.lookups import index_bounds
from opserve.runtime.graphs.proof import prove
from opserve.runtime.graphs.reading import edges, parsing
from opserve.runtime.graphs.reading.positions import max_length
from opserve.runtime.graphs.trials import try_guesses
from opserve.runtime.graphs.variants.adapt import narrowed_inputs, top_k_outputs
from opserve.runtime.graphs.variants.pooling import add_pooling


def inspect(model: Path, device: Device, try_out: bool, others: tuple[Device, ...] = ()) -> Facts:
    host.keep_freed_memory()
    began = time.monotonic()
    compiled = is_ort_format(model)
    proto = ModelProto() if compiled else parsing.parse(model)
    size_bytes = model.stat().st_size + parsing.check_external_data(proto, model.parent)
    is_pooled = not compiled and hub.has_tokenizer(model) and add_pooling(proto)
    read = time.monotonic()
    unproven = "an .ort file's graph cannot be inspected, so its rows are not known to be independent"
    plan = RowPlan(False, unproven) if compiled else prove(proto, model)
    proved = time.monotonic()

    scalars = edges.scalars(proto)
    classes, widened = edges.unzip_maps(proto), edges.widen_bfloat16(proto)
    top_k = top_k_outputs(proto.graph)
    narrowed = narrowed_inputs(proto.graph)
    devices, source = (device, *others), model
    if compiled and (decompiled := decompile_if_needed(model, devices)):
        proto, source = read_model(decompiled), decompiled
    bounds, length = index_bounds(proto.graph), max_length(proto)
    if (fitted := write_fitted(proto, source, devices, bool(classes or widened or is_pooled))) != source:
        model = fitted
    del proto
    build = Build(
        str(model), size_bytes, bfloat16_outputs=tuple(widened), index_bounds=bounds, max_length=length
    )
    session = Session.of(build, device)
    inputs = tuple(
        replace(spec, narrowed_to=narrowed.get(spec.name, ()))
        for spec in signature.inputs_of(session, scalars)
    )
    outputs = tuple(
        replace(
            spec,
            datatype="BF16" if spec.name in widened else spec.datatype,
            labels=tuple(classes.get(spec.name, ())),
            indices=top_k.get(spec.name),
            hidden=is_pooled and spec.name.startswith(POOLED),
        )
        for spec in signature.outputs_of(session, scalars)
    )
    if compiled and all(spec.shape and spec.shape[0] == -1 for spec in (*inputs, *outputs)):
        plan = RowPlan(False, unproven, {spec.name: 0 for spec in inputs}, {spec.name: 0 for spec in outputs})
    properties = dict(session.properties)
    for index, (name, labels) in enumerate(classes.items()):
        properties[f"classes.{name}" if index else "classes"] = json.dumps(labels, ensure_ascii=False)
    opened = time.monotonic()

    trial = try_guesses(session, inputs, plan) if try_out else Trial()
    seconds = {"read": read - began, "proof": proved - read, "check": opened - proved}
    seconds["trial"] = time.monotonic() - opened
    return Facts(build, inputs, outputs, properties, plan, trial, seconds)
