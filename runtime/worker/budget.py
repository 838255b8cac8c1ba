"""What open builds cost, and how the spare worker borrows from the budget of the main worker."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import wait

from opserve.runtime.core.messages import Hosting
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.loader import EngineLoader
from opserve.runtime.worker.supervisor import SupervisorClient

# What an open engine costs beyond its weights.
_ENGINE_BYTES = 256 << 10
# Where the budget is short, the spare worker closes a model that has been idle for this long.
SPARE_IDLE_SECONDS = 0.5


def cost(hostings: Iterable[Hosting]) -> int:
    return sum(each.build.size_bytes + _ENGINE_BYTES for each in hostings)


class Borrower:
    """The spare worker's side of the loans. `Residency.lend` is the main worker's."""

    def __init__(
        self,
        models: Mapping[int, Hosted],
        budget_bytes: int,
        loader: EngineLoader,
        supervisor: SupervisorClient,
    ) -> None:
        self._models, self._budget_bytes = models, budget_bytes
        self._loader, self._supervisor = loader, supervisor
        self._keys: list[int] = []

    def to_give_back(self, idle: Sequence[Hosted], now: float) -> list[Hosted]:
        """Those of the idle models that should close, so that the main worker gets their room back."""
        if not self._is_budget_short():
            return []
        return [each for each in idle if now - each.used_at > SPARE_IDLE_SECONDS]

    def announce(self, held: Sequence[Hosted]) -> None:
        """Tells the main worker what the spare holds, after earlier closings and before the next opening."""
        keys = sorted({each.hosting.model.key for each in held})
        if keys != self._keys:
            self._keys = keys
            timeout = None if self._is_budget_short() else 0
            self._loader.release_memory()
            self._loader.perform(lambda: wait([self._supervisor.borrow(keys)], timeout))

    def _is_budget_short(self) -> bool:
        """Whether the main worker could lack room for all its models, beside those that the spare holds."""
        held = filter(None, map(self._models.get, self._keys))
        return cost(each.hosting for each in (*self._models.values(), *held)) > self._budget_bytes
