"""Changes to a model's traffic. Each change is stored before it takes effect."""

from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.traffic import Traffic
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.sources.store import StoreSource
from opserve.runtime.lifecycle.version import Origin
from opserve.runtime.serving.catalog import unknown
from opserve.runtime.store.store import Store, alias


class Rollouts:
    """`find`, `change` and `hold` are for routes. Callers of the other methods hold the model's lock."""

    def __init__(self, store: Store, store_source: StoreSource, registry: Registry) -> None:
        self._store, self._store_source, self._registry = store, store_source, registry

    async def find(self, name: str) -> str:
        """Returns the name as its model spells it, even if all of the model's versions are held."""
        if not self._registry.entries(name := self._registry.spelled(name)):
            await self._store_source.look_up(name)
        if not self._registry.entries(name):
            raise unknown(name)
        return name

    async def change(self, name: str, fields: Mapping[str, Any]) -> None:
        """Sets some fields of `Traffic`. Returns once every HTTP process follows them."""
        wanted = Traffic(**fields)
        if wanted.weights is not None and not wanted.weighted:
            raise errors.InvalidError("weights needs a version with a weight above 0, or null for the newest")
        if not all(self._registry.catalog.get((name, number)) for number in wanted.in_use):
            await self._store_source.look_up(name)  # Another replica may just have stored the version.
        async with self._registry.lock(name):
            if not (origin := self._registry.origin(name)):
                raise unknown(name)
            for field, numbers in (("weights", wanted.weighted), ("shadow", wanted.in_use)):
                for number in numbers:
                    self._check_serves(name, number, field)
            if strange := (wanted.weights or {}).keys() - self._registry.entries(name).keys():
                self._check_serves(name, min(strange), "weights")
            await self._save(name, origin, await self._store_source.read_traffic(name, origin), fields)

    async def hold(self, name: str) -> None:
        """Keeps a model's traffic on the versions that answer now, if any do."""
        async with self._registry.lock(name := self._registry.spelled(name)):
            if (origin := self._registry.origin(name)) and self._registry.serving(name):
                await self.before_new_version(name, origin, promote=False)

    async def before_new_version(self, name: str, origin: Origin, promote: bool) -> None:
        """Call this before the version is stored, so that no replica can see the version without its hold."""
        traffic = await self._store_source.read_traffic(name, origin)
        is_new_hold = not promote and traffic.weights is None
        fields = {"weights": self._registry.catalog.shares(name)} if is_new_hold else {}
        await self._save(name, origin, traffic, fields)

    async def check_unneeded(self, name: str, number: int | None) -> None:
        """Raises if the weights or a pipeline need the version. Without a number, all versions would go."""
        catalog, users = self._registry.catalog, []
        if number in (await self._store_source.read_traffic(name, "store")).weighted:
            users.append(f"the weights of '{name}'")
        is_last = catalog.versions(name) == [number]
        for model in catalog:
            steps = model.pipeline.steps if model.pipeline else ()
            if not (model.name == name and number in (None, model.version)) and any(
                step.model == name
                and (number in (None, step.version) or (step.version is None and is_last))
                and catalog.get((name, step.version))
                for step in steps
            ):
                users.append(f"pipeline '{model.name}' version {model.version}")
        if users:
            subject = f"model '{name}'" if number is None else f"version {number} of '{name}'"
            raise errors.ConflictError(
                f"{subject} is needed by {' and '.join(users[:8])}; change that first, or force the deletion "
                "with force=true"
            )

    async def after_deletion(self, name: str, deleted: Collection[int], is_any_left: bool) -> None:
        """Takes deleted versions out of the traffic. Held versions stay held, even if no other is left."""
        traffic, fields = await self._store_source.read_traffic(name, "store"), dict[str, Any]()
        if traffic.weights is not None and not is_any_left:
            fields["weights"] = None
        elif traffic.weights and traffic.weights.keys() & set(deleted):
            fields["weights"] = {
                each: value for each, value in traffic.weights.items() if each not in deleted
            }
        if traffic.shadow and (traffic.shadow.version in deleted or not is_any_left):
            fields["shadow"] = None
        await self._save(name, "store", traffic, fields)

    def _check_serves(self, name: str, number: int, field: str) -> None:
        try:
            self._registry.loaded(name, number)
        except errors.NotFoundError:
            entry = self._registry.entries(name).get(number)
            served = ", ".join(map(str, self._registry.catalog.versions(name))) or "none"
            state = f"is not served ({entry.reason})" if entry else "does not exist"
            raise errors.InvalidError(
                f"{field} names version {number} of '{name}', which {state}; the served ones are {served}"
            ) from None

    async def _save(self, name: str, origin: Origin, before: Traffic, fields: Mapping[str, Any]) -> None:
        """Writes only the given fields, so that another replica's change to the other field is kept."""
        for field, value in fields.items():
            # An empty file can be written to a full disk, so a rollout can be ended there too.
            content = b"" if value is None else msgspec.json.encode(value)
            await self._store.save_traffic(alias(name) if origin == "path" else name, field, content)
        await self._registry.route(name, msgspec.structs.replace(before, **fields))
