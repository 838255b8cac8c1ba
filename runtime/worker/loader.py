"""The thread on which a worker opens engines, so that its device keeps serving meanwhile."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from opserve.runtime.core import errors, host
from opserve.runtime.core.device import Device
from opserve.runtime.core.messages import Hosting
from opserve.runtime.engines.engine import Engine
from opserve.runtime.engines.opening import EngineFactory, new_engine, open_engine
from opserve.runtime.worker.runner import Runner
from opserve.runtime.worker.supervisor import SupervisorClient


class EngineLoader:
    """The worker's loop calls every method. Work happens in the order in which it was given."""

    def __init__(self, runner: Runner, supervisor: SupervisorClient) -> None:
        self.factory: EngineFactory = new_engine
        self._runner, self._supervisor = runner, supervisor
        # There is only one thread, because onnxruntime can race when sessions are created side by side.
        self._thread = ThreadPoolExecutor(1, "loader")
        self._thread.submit(int)  # Starts the thread now; later the system may have none left.
        # Set once the engine that was closed last is gone. None once its memory has been released.
        self._closed: threading.Event | None = None

    def open(
        self,
        hosting: Hosting,
        device: Device,
        profile: bool,
        then: Callable[[Engine | errors.OpserveError], None],
    ) -> None:
        """Opens the build once all earlier closings are done, and calls `then` on the worker's loop."""

        def put_back() -> None:
            wait([self._supervisor.put_back(abs(hosting.model.key))])

        def load() -> None:
            result = open_engine(self.factory, hosting, device, profile, put_back)
            self._runner.post(functools.partial(then, result))

        if self._closed:
            self._thread.submit(self._closed.wait)
        self._thread.submit(load)

    def close(self, engine: Engine) -> None:
        """Closes the engine on the thread that runs batches, after the runs that still use it."""
        closed = self._closed = threading.Event()
        self._runner.run(lambda _: engine.close(), {}, lambda _: closed.set())

    def release_memory(self) -> None:
        """Gives the closed engines' memory back to the system, before any later work begins."""
        if closed := self._closed:
            self._closed = None
            self._thread.submit(closed.wait)
            self._thread.submit(host.release_freed_memory)

    def perform(self, chore: Callable[[], object]) -> None:
        self._thread.submit(chore)
