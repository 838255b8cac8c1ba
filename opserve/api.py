"""`Runtime` and `AsyncRuntime`. Both hand each call to a thread of their own, and differ in how they wait."""

import asyncio
import os
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Self, TypeVar

from opserve.embedded import Embedded, ModelSource, settings_of
from opserve.info import ModelInfo
from opserve.loop_thread import LoopThread
from opserve.runtime.core.tensors import Array

T = TypeVar("T")


class _BaseRuntime:
    def __init__(
        self,
        *,
        store: str | os.PathLike[str] | None = None,
        devices: str | Sequence[str] = "auto",
        run_timeout: float = 60.0,
        memory_budget: int | None = None,
        reduced_precision: bool = False,
        tolerance: float = 0.0,
    ) -> None:
        """The options are those of `opserve serve`, in seconds and bytes. Without `store` nothing is kept."""
        self._embedded = Embedded(
            settings_of(store, devices, run_timeout, memory_budget, reduced_precision, tolerance)
        )
        self._thread = LoopThread(self._embedded.stop)
        # At exit there is nothing to do: the child processes and the working files go with this process.
        weakref.finalize(self, self._thread.close).atexit = False
        self._start()

    def _start(self) -> None: ...


class Runtime(_BaseRuntime):
    """Runs ONNX models in worker processes. Any number of threads may call it; their calls are batched."""

    def _start(self) -> None:
        try:
            _wait(self._thread.submit(self._embedded.start))
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def add(self, name: str, source: ModelSource) -> ModelInfo:
        """Serves a copy of a file, a folder, an archive or bytes, as the next version of `name`."""
        return _wait(self._thread.submit(self._embedded.add, name, source))

    def infer(
        self,
        name: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Returns all outputs of the newest version, unless told otherwise. `timeout` is in seconds."""
        return _wait(self._thread.submit(self._embedded.infer, name, inputs, outputs, version, timeout))

    def describe(self, name: str, *, version: int | None = None) -> ModelInfo:
        """The inputs and outputs of the newest version, or of the one given."""
        return _wait(self._thread.submit(self._embedded.describe, name, version))

    def models(self) -> list[ModelInfo]:
        """Every version that serves, by name and then by number."""
        return _wait(self._thread.submit(self._embedded.models))

    def remove(self, name: str, *, version: int | None = None, force: bool = False) -> None:
        """Removes all versions, or the one given, also from the store. Calls in flight are still answered.

        Without `force`, a version that a pipeline or a rollout needs raises ConflictError.
        """
        _wait(self._thread.submit(self._embedded.remove, name, version, force))

    def close(self) -> None:
        """Ends the workers. Calls in flight, and all later ones, raise ClosedError."""
        self._thread.close().result()


class AsyncRuntime(_BaseRuntime):
    """`Runtime` for asyncio. It starts at `async with` or at its first call, and serves any event loop."""

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._thread.submit(self._embedded.start))
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def add(self, name: str, source: ModelSource) -> ModelInfo:
        """Serves a copy of a file, a folder, an archive or bytes, as the next version of `name`."""
        return await asyncio.wrap_future(self._thread.submit(self._embedded.add, name, source))

    async def infer(
        self,
        name: str,
        inputs: Mapping[str, object],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        timeout: float | None = None,
    ) -> dict[str, Array]:
        """Returns all outputs of the newest version, unless told otherwise. `timeout` is in seconds."""
        return await asyncio.wrap_future(
            self._thread.submit(self._embedded.infer, name, inputs, outputs, version, timeout)
        )

    async def describe(self, name: str, *, version: int | None = None) -> ModelInfo:
        """The inputs and outputs of the newest version, or of the one given."""
        return await asyncio.wrap_future(self._thread.submit(self._embedded.describe, name, version))

    async def models(self) -> list[ModelInfo]:
        """Every version that serves, by name and then by number."""
        return await asyncio.wrap_future(self._thread.submit(self._embedded.models))

    async def remove(self, name: str, *, version: int | None = None, force: bool = False) -> None:
        """Removes all versions, or the one given, also from the store. Calls in flight are still answered.

        Without `force`, a version that a pipeline or a rollout needs raises ConflictError.
        """
        await asyncio.wrap_future(self._thread.submit(self._embedded.remove, name, version, force))

    async def close(self) -> None:
        """Ends the workers. Calls in flight, and all later ones, raise ClosedError."""
        await asyncio.wrap_future(self._thread.close())


def _wait(future: Future[T]) -> T:
    try:
        return future.result()
    except BaseException:
        future.cancel()  # After Ctrl-C, nobody wants the answer.
        raise
    finally:
        del future  # An error's traceback holds this frame, and the future holds the error.
