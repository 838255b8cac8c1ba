"""The models that answer requests now, and their traffic. Every HTTP process holds a copy."""

import bisect
import hashlib
import itertools
import random
from collections.abc import Callable, Collection, Iterator

from opserve.runtime.core.errors import NotFoundError
from opserve.runtime.core.model import Model
from opserve.runtime.core.names import spelled
from opserve.runtime.core.request import SequenceId
from opserve.runtime.core.traffic import DEFAULT_TRAFFIC, Shadow, Traffic
from opserve.runtime.serving.binding import Binder

# A generator of its own, because a program that embeds the runtime may have seeded the shared one.
_RANDOM = random.Random()


def unknown(name: str, version: int | None = None) -> NotFoundError:
    # Triton's clients look for these first words.
    detail = f"has no version {version}" if version is not None else "is not found"
    return NotFoundError(f"Request for unknown model: '{name[:256]}' {detail}")


class _Binders(dict[tuple[str, int | None], Binder]):
    """Indexing gives None for an unknown model. Other spellings of a name are tried only after a miss."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    def __missing__(self, key: tuple[str, int | None]) -> Binder | None:
        return self.get((spelled(key[0], self._names), key[1]))


class _Split:
    """Several versions that share a model's requests."""

    def __init__(self, binders: list[Binder], shares: Collection[float]) -> None:
        self._binders = binders
        self._bounds = list(itertools.accumulate(shares))[:-1]

    def at(self, position: float) -> Binder:
        """The version whose share covers a position between 0 and 1."""
        return self._binders[bisect.bisect(self._bounds, position)]


class Catalog:
    """A request gets its version from `choose`, once. `get` and `find` are for descriptions and checks.

    Given no version, `get` and `find` return the default one: that with the largest weight, or the newest.
    """

    def __init__(self) -> None:
        self._by_key: dict[int, Model] = {}
        self._versions: dict[str, set[int]] = {}
        # The default version of each model is also listed under the version None.
        self._binders = _Binders(self._versions)
        self.get: Callable[[tuple[str, int | None]], Binder | None] = self._binders.__getitem__
        # While no model is split, choosing is the plain lookup, and costs a request nothing more.
        self.choose: Callable[[tuple[str, int | None]], Binder | None] = self.get
        # By model name. Only models with something set have an item in these three.
        self.traffic: dict[str, Traffic] = {}
        self.shadows: dict[str, Shadow] = {}
        self._splits: dict[str, _Split] = {}

    def __iter__(self) -> Iterator[Model]:
        return iter(list(self._by_key.values()))

    def find(self, name: str, version: int | None = None) -> Binder:
        binder = self.get((name, version))
        if binder is None:
            raise self.why_missing(name, version)
        return binder

    def resolve(self, name: str, version: int | None) -> Binder:
        """Like `choose`, but raises if no version can answer."""
        return self.choose((name, version)) or self.find(name, version)

    def for_sequence(self, name: str, sequence_id: SequenceId) -> Binder | None:
        """Chooses among a split model's versions by the id, so that every process chooses the same."""
        if not (split := self._splits.get(name)):
            return None
        digest = hashlib.blake2b(ascii(sequence_id).encode(), digest_size=4).digest()
        return split.at(int.from_bytes(digest) / (1 << 32))

    def shares(self, name: str) -> dict[int, float]:
        """The part of the unversioned requests that each version gets now. The default version is first."""
        versions, traffic = self._versions.get(name, ()), self.traffic.get(name, DEFAULT_TRAFFIC)
        if traffic.weights is None:
            return {max(versions): 1.0} if versions else {}
        weights = {number: traffic.weights[number] for number in traffic.weighted if number in versions}
        total = sum(weights.values())
        return {number: weight / total for number, weight in weights.items()}

    def why_missing(self, name: str, version: int | None) -> NotFoundError:
        if spelled(name, self._versions) not in self._versions:
            return unknown(name)
        if version is not None:
            return unknown(name, version)
        return NotFoundError(
            f"Request for unknown model: '{name}' has only held versions; name one, or give one a weight"
        )

    def by_key(self, key: int) -> Model | None:
        return self._by_key.get(key)

    def versions(self, name: str) -> list[int]:
        return sorted(self._versions.get(name, ()))

    def put(self, model: Model) -> None:
        """Adds a version, or takes the place of the one with its name and number."""
        if replaced := self._binders.get((model.name, model.version)):
            del self._by_key[replaced.model.key]
        self._by_key[model.key] = model
        self._binders[model.name, model.version] = Binder(model)
        self._versions.setdefault(model.name, set()).add(model.version)
        self._elect(model.name)

    def remove(self, key: int) -> None:
        if model := self._by_key.pop(key, None):
            del self._binders[model.name, model.version]
            self._versions[model.name].remove(model.version)
            self._elect(model.name)

    def route(self, name: str, traffic: Traffic) -> None:
        """Sets a model's traffic, which may come before its versions and outlasts them."""
        self.traffic.pop(name, None)
        self.shadows.pop(name, None)
        if traffic != DEFAULT_TRAFFIC:
            self.traffic[name] = traffic
        if traffic.shadow:
            self.shadows[name] = traffic.shadow
        self._elect(name)

    def _elect(self, name: str) -> None:
        shares = self.shares(name)
        binders = [self._binders[name, number] for number in shares]
        self._binders.pop((name, None), None)
        self._splits.pop(name, None)
        if binders:
            self._binders[name, None] = binders[0]
        if len(binders) > 1:
            self._splits[name] = _Split(binders, shares.values())
        if not self._versions.get(name):
            self._versions.pop(name, None)
        self.choose = self._choose_by_weight if self._splits else self.get

    def _choose_by_weight(self, target: tuple[str, int | None]) -> Binder | None:
        binder = self.get(target)
        if binder and target[1] is None and (split := self._splits.get(binder.model.name)):
            return split.at(_RANDOM.random())
        return binder
