"""What a search has found for a version on one device, and how that is kept in the store."""

import asyncio
import functools
import hashlib
import logging
import platform
import re
from importlib import metadata
from pathlib import Path

import msgspec

from opserve.runtime.core import errors
from opserve.runtime.core.candidates import Attempt, Recipe
from opserve.runtime.core.device import Device
from opserve.runtime.lifecycle.version import Version
from opserve.runtime.store.store import Store, alias

log = logging.getLogger(__name__)

_ENGINES = ("opserve", "onnxruntime", "openvino", "tensorrt")


class Finding(msgspec.Struct, frozen=True):
    """How one candidate did on held-out samples. The figures are None if it failed before they were known."""

    name: str
    reason: str
    exact: bool
    speedup: float | None = None
    error: float | None = None
    cosine: float | None = None
    top1_agreement: float | None = None

    @classmethod
    def of(cls, attempt: Attempt, is_exact: bool) -> "Finding":
        if not (compared := attempt.comparison):
            return cls(attempt.name, attempt.reason, is_exact)
        figures = compared.error, compared.lowest_cosine, compared.top1_agreement
        return cls(attempt.name, attempt.reason, is_exact, attempt.speedup, *figures)

    def meets(self, tolerance: float) -> bool:
        return self.exact or (tolerance > 0 and self.error is not None and self.error <= tolerance)


class Choice(msgspec.Struct):
    # A tolerance above this one is worth another search. None if any tolerance is.
    searched_up_to: float | None
    findings: list[Finding] = []
    # None if the original is best, or if the winner was withdrawn.
    winner: Finding | None = None
    recipe: Recipe = ()
    # Why the winner was withdrawn, if it was.
    reverted: str = ""

    def explain(self, name: str, reason: str) -> None:
        """Replaces the reason of one finding."""
        self.findings = [
            msgspec.structs.replace(each, reason=reason) if each.name == name else each
            for each in self.findings
        ]


class Choices:
    """A choice holds only for the same files, device, processor and engines. Losing one costs a search."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tuned: set[tuple[str, str]] | None = None
        self._listing_turn = asyncio.Lock()

    async def load(self, version: Version, device: Device, only_if_listed: bool) -> Choice | None:
        """With `only_if_listed`, one listing serves all versions, so other replicas' news is not seen."""
        name, number = _stored_as(version)
        try:
            async with self._listing_turn:
                if self._tuned is None:
                    self._tuned = await self._store.tuned()
            if only_if_listed and (name, str(number)) not in self._tuned:
                return None
            return await self._store.choice(name, number, await _circumstances(version, device), Choice)
        except errors.OpserveError as error:
            log.warning("%s: the stored choice of build cannot be read: %s", version.base.title, error)
            return None

    async def save(self, version: Version, device: Device, choice: Choice) -> None:
        name, number = _stored_as(version)
        # An engine's error message may quote a value from a sample.
        findings = [
            each if each.speedup else msgspec.structs.replace(each, reason="it could not be made or run")
            for each in choice.findings
        ]
        choice = msgspec.structs.replace(choice, findings=findings)
        try:
            await self._store.save_choice(name, number, await _circumstances(version, device), choice)
        except errors.OpserveError as error:
            log.warning("%s: the choice of build cannot be stored: %s", version.base.title, error)
        if self._tuned is not None:
            self._tuned.add((name, str(number)))


def _stored_as(version: Version) -> tuple[str, int]:
    name = version.base.name
    return alias(name) if version.origin == "path" else name, version.base.version


async def _circumstances(version: Version, device: Device) -> str:
    facts = (
        version.bundle.digest,
        [each.name for each in version.base.outputs],
        (device.name, device.provider, device.threads, device.reduced_precision, device.uuid),
        await asyncio.to_thread(_platform),
    )
    return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()[:32]


@functools.cache
def _platform() -> list[str]:
    """The processor's model and instruction sets, and the versions of the engines."""
    about = Path("/proc/cpuinfo").read_text()
    processor = re.findall(r"^(?:model name|flags|Features|CPU part)\s*:.*", about, re.MULTILINE)
    engines = [
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if (each.name or "").lower().startswith(_ENGINES)
    ]
    return sorted({platform.machine(), *processor, *engines})
