"""Which versions of a model get the requests that name no version."""

from typing import Annotated

import msgspec

VersionNumber = Annotated[int, msgspec.Meta(ge=0)]
Weights = dict[VersionNumber, Annotated[float, msgspec.Meta(ge=0, le=1e9)]]


class Shadow(msgspec.Struct, frozen=True):
    """A share of the requests also runs on this version, whose answers are only compared."""

    version: VersionNumber
    share: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0


class Traffic(msgspec.Struct, frozen=True):
    # With None, the newest version answers. Otherwise a version without a weight is held, even if all are.
    weights: Weights | None = None
    shadow: Shadow | None = None

    @property
    def weighted(self) -> list[int]:
        """The versions with a weight above 0. The largest weight comes first, and the newest among equals."""
        ranked = sorted(((weight, number) for number, weight in (self.weights or {}).items()), reverse=True)
        return [number for weight, number in ranked if weight]

    @property
    def in_use(self) -> list[int]:
        return [*self.weighted, *([self.shadow.version] if self.shadow else [])]


DEFAULT_TRAFFIC = Traffic()
