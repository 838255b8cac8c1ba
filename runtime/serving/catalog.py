"""The models that answer requests now. Every HTTP process holds a copy."""

from collections.abc import Callable, Collection, Iterator

from opserve.runtime.core.errors import NotFoundError
from opserve.runtime.core.model import Model
from opserve.runtime.core.names import spelled
from opserve.runtime.serving.binding import Binder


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


class Catalog:
    def __init__(self) -> None:
        self._by_key: dict[int, Model] = {}
        self._versions: dict[str, set[int]] = {}
        # The newest version of each model is also listed under the version None.
        self._binders = _Binders(self._versions)
        self.get: Callable[[tuple[str, int | None]], Binder | None] = self._binders.__getitem__

    def __iter__(self) -> Iterator[Model]:
        return iter(list(self._by_key.values()))

    def find(self, name: str, version: int | None = None) -> Binder:
        binder = self.get((name, version))
        if binder is None:
            raise self.why_missing(name, version)
        return binder

    def why_missing(self, name: str, version: int | None) -> NotFoundError:
        return unknown(name, version if self.get((name, None)) else None)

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

    def _elect(self, name: str) -> None:
        if versions := self._versions[name]:
            self._binders[name, None] = self._binders[name, max(versions)]
        else:
            del self._binders[name, None], self._versions[name]
