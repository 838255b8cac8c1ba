"""Opens and runs a file with onnxruntime. Only workers and sandboxes import this module."""

import contextlib
import errno
import re
import tempfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import msgspec
import onnxruntime as ort

from opserve.runtime.core.build import Build
from opserve.runtime.core.copies import DOUBTS, INDEX_CHECKS, INDEX_FLAGS, IndexChecks, file_for
from opserve.runtime.core.device import Device
from opserve.runtime.core.errors import InvalidError, OpserveError
from opserve.runtime.core.tensors import DTYPES, Array, Shape
from opserve.runtime.core.traces import RunTrace
from opserve.runtime.engines.failures import CaptureError, Cause, DeviceFaultError, DeviceFullError, cause_of
from opserve.runtime.engines.options import session_options
from opserve.runtime.engines.providers import select_provider
from opserve.runtime.engines.traces import parse_trace
from opserve.runtime.engines.values import bfloat16_value, stack

_BF16 = DTYPES["BF16"]
# The engine's source locations, with the C++ signature that follows them.
_SOURCE = re.compile(r"\S+\.(?:cc|cpp|cu|h):\d+ (?:[^()]*\(.*?\)(?: const)?(?: \[with [^\]]*\])? )?")
_FOLDERS = re.compile(r"(?<![\w'.])/(?:[^/\s\"']+/)+")

_DEVICE_ERRORS: dict[Cause, tuple[type[OpserveError], str]] = {
    Cause.FULL: (DeviceFullError, "has no memory left"),
    Cause.CAPTURE: (CaptureError, "could not capture a graph"),
    Cause.FAULT: (DeviceFaultError, "failed"),
    Cause.PROVIDER: (OpserveError, "could not run the model"),
}


def explain(error: Exception, folder: Path) -> str:
    """The engine's message without its source locations or any path of this machine."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = _SOURCE.sub("", text.replace(f"{folder}/", "").replace(str(folder), "."))
    head, node, rest = text.partition("Status Message:")
    # Node names look like paths, and stand before the status.
    text = head + node + _FOLDERS.sub("", rest) if node else text
    return " ".join(text.split())[:2000]


def run_options(graph_id: int = -1) -> Any:
    """A session with CUDA graphs captures each run under its `graph_id`. The id -1 prevents that."""
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


class StopSignal:
    """Lets another thread stop the runs that are given this signal. A run stops between two nodes."""

    def __init__(self) -> None:
        self.options = run_options()
        # Stops the current run of an engine that does not read `options`.
        self.cancel: Callable[[], object] | None = None

    @classmethod
    def shrinking(cls, arena: str) -> Self:
        """A signal whose runs also shrink a memory arena. onnxruntime only does that at the end of a run."""
        stop = cls()
        stop.options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
        return stop

    @property
    def is_set(self) -> bool:
        return bool(self.options.terminate)

    def set(self) -> None:
        self.options.terminate = True
        if cancel := self.cancel:
            cancel()


class Declaration(NamedTuple):
    """An input or output as the file declares it. A variable size is a name or None."""

    name: str
    # In ONNX's notation, such as "tensor(float)".
    type: str
    shape: list[int | str | None]


class Session:
    """A model opened on one device, with no silent fallback to another.

    `optimized_path` saves the graph as the engine will run it, with its weights in a file beside it.
    `Build` explains `bfloat16_outputs`, `index_bounds`, `max_length`, and `entries`, which are its options.
    `has_checks` says that the file has the index checks which an accelerator's copy has.
    """

    def __init__(
        self,
        path: Path,
        device: Device,
        *,
        profile: bool = False,
        optimized_path: Path | None = None,
        bfloat16_outputs: Collection[str] = (),
        index_bounds: Mapping[str, int] | None = None,
        max_length: int | None = None,
        provider_options: dict[str, Any] | None = None,
        entries: Mapping[str, str] | None = None,
        has_checks: bool = False,
    ) -> None:
        path = file_for(path, device)
        self._folder, self._device, self._max_length = path.parent, device, max_length
        self._bfloat16_outputs = bfloat16_outputs
        self._index_bounds = (device.is_accelerator and index_bounds) or {}
        self._trace: BinaryIO | None = None
        options = session_options(device, optimized_path, entries or {})
        self.provider, providers = select_provider(device, options, provider_options or {})
        with contextlib.ExitStack() as cleanup:
            if profile:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="opserve-trace-"))
                options.enable_profiling, options.profile_file_prefix = True, f"{folder}/trace"
            try:
                self._session = ort.InferenceSession(str(path), options, providers, enable_fallback=False)
            except Exception as error:
                raise self._load_failure(error) from None
            if profile:
                # The engine keeps its trace file open. With the name gone, no crash can leave it behind.
                self._trace = _open_trace(Path(folder))
        if self.provider not in self._session.get_providers():
            raise OpserveError(f"{self.provider} could not start: its libraries are missing or do not match")
        # The public `run` only repeats checks that the C++ side makes, and adds half the time of a small run.
        self._run = self._session._sess.run
        self.inputs = _declared(self._session.get_inputs())
        # These inputs have a default value in the file.
        self.optional_inputs = _declared(self._session.get_overridable_initializers())
        self.properties: dict[str, str] = dict(self._session.get_modelmeta().custom_metadata_map)
        checks = self.properties.pop(INDEX_CHECKS, "{}") if has_checks or device.is_accelerator else "{}"
        self._checks = msgspec.json.decode(checks, type=IndexChecks)
        # Every run must fetch these outputs too, and pass them to `check_flags`.
        self.flag_names = [INDEX_FLAGS] if self._checks.flags else []
        self.outputs = [
            each
            for each in _declared(self._session.get_outputs())
            if each.name not in (*self.flag_names, DOUBTS)
        ]
        self.output_names = [each.name for each in self.outputs]
        self._takes_bfloat16 = any("bfloat16" in each.type for each in self.inputs + self.optional_inputs)
        self._gives_plain_tensors = not bfloat16_outputs and all(
            each.type.startswith("tensor") for each in self.outputs
        )

    @classmethod
    def of(
        cls,
        build: Build,
        device: Device,
        *,
        profile: bool = False,
        optimized_path: Path | None = None,
        provider_options: dict[str, Any] | None = None,
    ) -> Self:
        if build.reduced_precision:
            device = msgspec.structs.replace(device, reduced_precision=True)
        return cls(
            Path(build.path),
            device,
            profile=profile,
            optimized_path=optimized_path,
            bfloat16_outputs=build.bfloat16_outputs,
            index_bounds=build.index_bounds,
            max_length=build.max_length,
            provider_options=provider_options,
            entries=build.options,
            has_checks=build.engine == "openvino",
        )

    def run(
        self, feeds: dict[str, Array], names: Sequence[str] | None = None, stop: StopSignal | None = None
    ) -> dict[str, Array]:
        """The outputs by name; an optional output with no value is left out."""
        if self._index_bounds:
            self.check_indices(feeds)
        names = names or self.output_names
        if self.flag_names:
            names = [*names, *self.flag_names]
        values = feeds
        if self._takes_bfloat16:
            values = {
                name: bfloat16_value(array) if array.dtype == _BF16 else array
                for name, array in feeds.items()
            }
        try:
            results = self._run(names, values, stop.options if stop else run_options())
        except Exception as error:
            raise self._failure(error, feeds) from None
        outputs = dict(zip(names, results, strict=False))
        if self.flag_names:
            self.check_flags(outputs, feeds)
        if self._gives_plain_tensors:
            return outputs
        return {name: self.as_array(name, result) for name, result in outputs.items() if result is not None}

    def new_binding(self) -> Any:
        return self._session.io_binding()

    def run_bound(self, binding: Any, feeds: dict[str, Array], options: Any) -> None:
        """`feeds` are what was bound, for the message of a failure."""
        try:
            self._session.run_with_iobinding(binding, options or run_options())
        except Exception as error:
            raise self._failure(error, feeds) from None

    def check_indices(self, feeds: dict[str, Array]) -> None:
        """An accelerator answers an index beyond a table with zeros, where the CPU refuses it."""
        for name, bound in self._index_bounds.items():
            indices = feeds.get(name)
            if indices is not None and indices.size and not -bound <= indices.min() <= indices.max() < bound:
                wrong = indices[(indices < -bound) | (indices >= bound)][0]
                reason = f"input '{name}' holds the index {wrong}, but its table has {bound} rows"
                raise self._rejection(reason, feeds)

    def check_flags(self, outputs: dict[str, Array], feeds: dict[str, Array]) -> None:
        """Takes the flags out of `outputs`, and refuses the run if an index lay beyond its table."""
        for name in self.flag_names:
            for flag, message in zip(outputs.pop(name).tolist(), self._checks.flags, strict=False):
                if flag:
                    raise self._rejection(message, feeds)

    def _rejection(self, reason: str, feeds: dict[str, Array]) -> InvalidError:
        """The error for inputs that the model does not take."""
        shapes = ", ".join(f"'{name}' {list(array.shape)}" for name, array in feeds.items())
        return InvalidError(f"{self._too_long(feeds)}the model rejected the inputs ({shapes}): {reason}")

    def is_all_on_device(self) -> bool:
        """Whether every input and output is a plain tensor that the engine wants in device memory."""
        session = self._session
        places = (*session.get_input_memory_infos(), *session.get_output_memory_infos())
        values = (*session.get_inputs(), *session.get_outputs())
        return all(place.name == "Cuda" for place in places) and all(
            each.type.startswith("tensor") for each in values
        )

    def _failure(self, error: Exception, feeds: dict[str, Array]) -> OpserveError:
        """The error to raise for one of the engine's own."""
        reason = explain(error, self._folder)
        if (cause := self._cause_of(reason)) is not Cause.INPUT:
            return self._device_error(cause, reason)
        stopped = (message for node, message in self._checks.stops.items() if f"Name:'{node}'" in str(error))
        return self._rejection(next(stopped, reason), feeds)

    def _load_failure(self, error: Exception) -> OpserveError:
        reason = explain(error, self._folder)
        if self._cause_of(reason) is Cause.FULL:
            return self._device_error(Cause.FULL, reason)
        return InvalidError(f"the model cannot be loaded: {reason}")

    def _cause_of(self, reason: str) -> Cause:
        return cause_of(reason) if self._device.is_accelerator else Cause.INPUT

    def _device_error(self, cause: Cause, reason: str) -> OpserveError:
        kind, happened = _DEVICE_ERRORS[cause]
        return kind(f"{self._device.name} {happened}: {reason}")

    def _too_long(self, feeds: dict[str, Array]) -> str:
        """The start of a message, if an input is longer than the model takes."""
        for each in self.inputs if self._max_length else ():
            shape = feeds[each.name].shape if each.name in feeds else ()
            # The length follows the batch axis, if there is one.
            for axis, length in list(enumerate(shape))[:2][-1:]:
                is_fixed = axis < len(each.shape) and isinstance(each.shape[axis], int)
                if not is_fixed and self._max_length and length > self._max_length:
                    return (
                        f"input '{each.name}' has a length of {length}, but the model takes at most "
                        f"{self._max_length} positions; truncate or split it. In detail, "
                    )
        return ""

    def as_array(self, name: str, result: Any) -> Array:
        """One of the engine's results as the tensor that clients get."""
        if isinstance(result, list):
            result = stack(name, result)
        array: Array = result.astype(_BF16) if name in self._bfloat16_outputs else result
        return array

    def end_profiling(self) -> bytes:
        """The Chrome trace of every run so far. Profiling cannot be resumed."""
        assert self._trace is not None
        self._session.end_profiling()
        with self._trace as trace:
            self._trace = None
            return trace.read()

    def abandon_profiling(self) -> None:
        """Stops the profiler without reading its trace. Safe during a run on another thread."""
        self._session.end_profiling()

    def traces(
        self, rows: Sequence[int | None], input_shapes: Sequence[dict[str, Shape]] = ()
    ) -> list[RunTrace]:
        """Ends profiling and returns the runs. `parse_trace` explains the arguments."""
        return parse_trace(self.end_profiling(), rows, input_shapes)

    def placement(self) -> list[tuple[str, str, str]]:
        """Name, op type and provider of each node, as assigned before the provider's own fusions."""
        return [
            (node.name, node.op_type, part.ep_name)
            for part in self._session.get_provider_graph_assignment_info()
            for node in part.get_nodes()
        ]


def _declared(values: Sequence[Any]) -> list[Declaration]:
    return [Declaration(each.name, each.type, each.shape) for each in values]


def _open_trace(folder: Path) -> BinaryIO:
    for file in folder.iterdir():
        return file.open("rb")
    raise OSError(errno.ENOSPC, "the engine could not create its trace file")
