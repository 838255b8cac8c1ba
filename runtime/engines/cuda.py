"""The tuned CUDA path: pinned staging, bound device buffers, a few warmed batch sizes, and CUDA graphs."""

import bisect
import logging
import math
import time
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opserve.runtime.batching import merging
from opserve.runtime.batching.comparison import first_difference
from opserve.runtime.batching.lanes import SLICE_SECONDS
from opserve.runtime.core.copies import INDEX_FLAGS
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError
from opserve.runtime.core.messages import Hosting
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import DTYPES, Array, Shape, Tensor
from opserve.runtime.engines import cuda_memory
from opserve.runtime.engines.capturing import CaptureRecord, ReplayChecks
from opserve.runtime.engines.cuda_memory import GRAPH_BYTES, Slot, aligned
from opserve.runtime.engines.failures import CaptureError, DeviceFullError
from opserve.runtime.engines.ort import OrtEngine
from opserve.runtime.engines.session import Session, StopSignal, run_options

log = logging.getLogger(__name__)

# cuDNN spends 50 to 100 ms on each shape that it has not seen, so batches are filled up to one of these.
_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)
_PLANNED_OPS = ("Conv", "RNN", "LSTM", "GRU")
_MAX_STAGED_BYTES = 256 << 20
# A graph saves the launches, about half a millisecond. That only shows in short runs.
_GRAPH_BELOW_SECONDS = 0.002
_CAPTURE_AFTER_RUNS = 3
_MAX_GRAPHS = 128
_COUNTED_SHAPES = 1024


@dataclass(slots=True)
class _Staged:
    slot: Slot
    feeds: dict[str, Array]
    rows: int
    length: int


@dataclass(slots=True)
class _Graph:
    binding: Any
    options: Any
    # By output: its shape, and where it lies in the shared buffer.
    outputs: dict[str, tuple[Shape, int]]
    checks: ReplayChecks


class CudaEngine(OrtEngine):
    """Only models with independent rows are staged, since only they may be given extra rows."""

    def __init__(self, hosting: Hosting, device: Device, profile: bool) -> None:
        model = hosting.model
        self._index = device.index
        # An input with no batch axis may steer the run from the host, and a graph would freeze its value.
        self._may_capture = model.rows.independent and None not in model.rows.input_axes.values()
        self._record = CaptureRecord(Path(hosting.build.path), device.index)
        self._may_capture &= not self._record.has_failed
        self._graphs: dict[Hashable, _Graph] = {}
        self._short_runs: Counter[Hashable] = Counter()
        self._longest = 0
        # The largest input, in rows times length, that has run quickly enough for a graph to pay.
        self._short_size = 0
        self._dtypes = {
            spec.name: DTYPES["FP32" if spec.datatype == "BF16" else spec.datatype] for spec in model.outputs
        } | {INDEX_FLAGS: DTYPES["FP32"]}
        with cuda_memory.loading:
            super().__init__(hosting, device, profile)
            self._memory = cuda_memory.memory_of(device.index)
        self._plans_shapes = any(
            op in op_type for _, op_type, _ in self._session.placement() for op in _PLANNED_OPS
        )
        is_numeric = all(spec.datatype not in ("BYTES", "BF16") for spec in model.inputs)
        self._is_bindable = is_numeric and self._session.is_all_on_device()

    def open(self, hosting: Hosting, device: Device, profile: bool, **provider_options: Any) -> Session:
        if self._may_capture:
            try:
                return super().open(hosting, device, profile, enable_cuda_graph=1)
            except InvalidError:  # It has control flow, or nodes on the CPU.
                self._may_capture = False
        return super().open(hosting, device, profile)

    def warm_up(self, hosting: Hosting) -> None:
        plan, sizes = hosting.model.rows, []
        with cuda_memory.loading:
            super().warm_up(hosting)
            if plan.fixed_rows or not (plan.independent and self._plans_shapes):
                return
            if not (self.row_seconds and hosting.warm_up):
                self.sizes = _SIZES
                return
            row = merging.take_rows(plan, {each.name: each.array() for each in hosting.warm_up}, 0, 1)
            began, row_bytes = time.monotonic(), sum(len(each.data) for each in row)
            for size in _SIZES:
                feeds = merging.merge(plan, [row], None, size)
                try:
                    self.run(feeds)
                    started = time.monotonic()
                    self.run(feeds)
                except (InvalidError, DeviceFullError):
                    break
                seconds = time.monotonic() - started
                sizes.append(size)
                self.row_seconds = seconds / size
                if (seconds > SLICE_SECONDS / 2 and size > 1) or 2 * size * row_bytes > _MAX_STAGED_BYTES:
                    break
            self.sizes = tuple(sizes)
            self.opened.warm_up_seconds += time.monotonic() - began

    def shape_to_run(self, rows: int, length: int) -> tuple[int, int]:
        may_replay = self._may_capture and rows * length <= self._short_size
        sizes = self.sizes or (_SIZES if may_replay else ())
        if may_replay and length < self._longest:
            # Padding stops at the longest length that has run, since the model may take no longer one.
            length = min(self._longest, length + -length % max(4, 1 << length.bit_length() >> 4))
        place = bisect.bisect_left(sizes, rows)
        return sizes[place] if place < len(sizes) else rows, length

    def is_worth_staging(self) -> bool:
        return self._is_bindable

    def stage(
        self, plan: RowPlan, requests: Sequence[Sequence[Tensor]], length: int | None, filled_to: int
    ) -> Any:
        shapes = merging.merged_shapes(plan, requests, length, filled_to)
        size = sum(
            aligned(math.prod(shapes[each.name]) * DTYPES[each.datatype].itemsize) for each in requests[0]
        )
        if not (self._is_bindable and 0 < size <= _MAX_STAGED_BYTES):
            return super().stage(plan, requests, length, filled_to)
        slot = self._memory.slots[0]
        with cuda_memory.staging:
            self._memory.enter()
            slot.inputs.reset(size)
        feeds = {
            each.name: slot.inputs.take(shapes[each.name], DTYPES[each.datatype]) for each in requests[0]
        }
        merging.merge_into(feeds, plan, requests, length)
        self._session.check_indices(feeds)
        with cuda_memory.staging:
            slot.upload(slot.inputs.device)
        self._memory.slots.reverse()
        return _Staged(slot, feeds, filled_to, length or 1)

    def execute(self, feeds: Any, names: Sequence[str], stop: StopSignal | None) -> dict[str, Array]:
        if isinstance(feeds, dict):
            return super().execute(feeds, names, stop)
        staged: _Staged = feeds
        names = [*(names or self._session.output_names), *self._session.flag_names]
        key = (tuple(names), *[array.shape for array in staged.feeds.values()])
        self._memory.enter()
        try:
            graph = self._graphs.get(key)
            outputs = (
                self._replay(graph, staged, stop) if graph else self._run_bound(key, staged, names, stop)
            )
        finally:
            staged.slot.wait()
        self._longest = max(self._longest, staged.length)
        return {name: self._session.as_array(name, array) for name, array in outputs.items()}

    def arrays_in(self, feeds: Any) -> dict[str, Array]:
        return feeds.feeds if isinstance(feeds, _Staged) else dict(feeds)

    def release_memory(self) -> None:
        # A captured graph goes on using addresses that the arena counts as free.
        if not self._graphs:
            super().release_memory()

    def close(self) -> None:
        self._graphs.clear()
        super().close()

    def _bind_inputs(self, staged: _Staged, base: int) -> Any:
        binding = self._session.new_binding()
        for name, array in staged.feeds.items():
            address = base + staged.slot.inputs.offset_of(array)
            binding.bind_input(name, "cuda", self._index, array.dtype.type, array.shape, address)
        return binding

    def _fetch(self, slot: Slot, outputs: dict[str, tuple[Shape, int]]) -> dict[str, Array]:
        """`outputs` gives each one's shape and address on the device."""
        sizes = [math.prod(shape) * self._dtypes[name].itemsize for name, (shape, _) in outputs.items()]
        slot.outputs.reset(sum(map(aligned, sizes)) or 1)
        arrays = {name: slot.outputs.take(shape, self._dtypes[name]) for name, (shape, _) in outputs.items()}
        for name, (_, address) in outputs.items():
            slot.download(address, arrays[name])
        slot.wait()
        return arrays

    def _run_bound(
        self, key: Hashable, staged: _Staged, names: Sequence[str], stop: StopSignal | None
    ) -> dict[str, Array]:
        slot = staged.slot
        slot.wait()
        binding = self._bind_inputs(staged, slot.inputs.device)
        for name in names:
            binding.bind_output(name, "cuda", self._index)
        began = time.monotonic()
        self._session.run_bound(binding, staged.feeds, stop and stop.options)
        is_short = time.monotonic() - began < _GRAPH_BELOW_SECONDS
        values = binding.get_outputs()
        outputs = self._fetch(
            slot,
            {
                name: (tuple(value.shape()), value.data_ptr())
                for name, value in zip(names, values, strict=True)
            },
        )
        del values, binding  # A capture may be handed the same memory.
        self._session.check_flags(dict(outputs), staged.feeds)
        fits = max(slot.inputs.used, slot.outputs.used) <= GRAPH_BYTES
        if self._may_capture and is_short and fits and not self.window and len(self._graphs) < _MAX_GRAPHS:
            self._short_size = max(self._short_size, staged.rows * staged.length)
            if len(self._short_runs) >= _COUNTED_SHAPES:
                self._short_runs.clear()
            self._short_runs[key] += 1
            if self._short_runs[key] >= _CAPTURE_AFTER_RUNS and cuda_memory.loading.acquire(blocking=False):
                try:
                    with self._record.attempt():
                        self._graphs[key] = self._capture(staged, outputs)
                except (InvalidError, CaptureError, DeviceFullError) as error:
                    self._forgo_graphs(f"could not be captured ({error})")
                finally:
                    cuda_memory.loading.release()
        return {name: array for name, array in outputs.items() if name not in self._session.flag_names}

    def _capture(self, staged: _Staged, outputs: dict[str, Array]) -> _Graph:
        slot, memory = staged.slot, self._memory
        places = {
            name: (array.shape, memory.graph_outputs + slot.outputs.offset_of(array))
            for name, array in outputs.items()
        }
        binding, options = self._bind_inputs(staged, memory.graph_inputs), run_options(len(self._graphs) + 1)
        graph = _Graph(binding, options, places, ReplayChecks(staged.feeds))
        for name, (shape, address) in places.items():
            graph.binding.bind_output(name, "cuda", self._index, self._dtypes[name].type, shape, address)
        with cuda_memory.staging:
            slot.upload(memory.graph_inputs)
            slot.wait()
            self._session.run_bound(graph.binding, staged.feeds, graph.options)
        return graph

    def _replay(self, graph: _Graph, staged: _Staged, stop: StopSignal | None) -> dict[str, Array]:
        staged.slot.upload(self._memory.graph_inputs)
        staged.slot.wait()
        self._session.run_bound(graph.binding, staged.feeds, graph.options)
        outputs = self._fetch(staged.slot, graph.outputs)
        self._session.check_flags(outputs, staged.feeds)
        if not graph.checks.is_due(staged.feeds):
            return outputs
        plain = self._session.run(staged.feeds, list(outputs), stop)
        replayed = [Tensor.of(name, self._session.as_array(name, array)) for name, array in outputs.items()]
        if first_difference([Tensor.of(name, plain[name]) for name in outputs], replayed):
            self._forgo_graphs("gave another answer than a plain run")
        return plain

    def _forgo_graphs(self, reason: str) -> None:
        log.warning("a CUDA graph %s; this model will do without", reason)
        self._may_capture = False
        self._graphs.clear()
