"""The tuning of one version on one device: which build serves, and every change of that."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from opserve.runtime.core import errors
from opserve.runtime.core.build import Build
from opserve.runtime.core.messages import Usage
from opserve.runtime.files.scratch import Scratch
from opserve.runtime.lifecycle.devices import DeviceWorkers
from opserve.runtime.lifecycle.loading import Loader
from opserve.runtime.lifecycle.registry import Registry
from opserve.runtime.lifecycle.tuning.choices import Choice, Choices, Finding
from opserve.runtime.lifecycle.tuning.search import Accepted, Search
from opserve.runtime.lifecycle.version import Version

log = logging.getLogger(__name__)

# What two open engines cost beyond their weights.
_ENGINES_BYTES = 1 << 20


class Tuning:
    def __init__(
        self,
        version: Version,
        workers: DeviceWorkers,
        registry: Registry,
        loader: Loader,
        choices: Choices,
        scratch: Scratch,
    ) -> None:
        assert version.original is not None
        self.version, self.workers, self.device = version, workers, workers.device
        self.original = version.original
        self.choice: Choice | None = None
        self.search: Search | None = None
        # The tuned build that serves. None while the original does.
        self.serving: Accepted | None = None
        # How often the device's worker had been replaced when that build began to serve.
        self.restarts = 0
        self._registry, self._loader, self._choices, self._scratch = registry, loader, choices, scratch
        # The tolerance is read and acted on in one turn, so no build above it can come in behind a change.
        self._turn = asyncio.Lock()

    @property
    def tolerance(self) -> float:
        return self._loader.tolerance_of(self.version)

    @property
    def usage(self) -> Usage:
        return self.workers.status.usage.get(self.version.base.key) or Usage()

    @property
    def live_error(self) -> float | None:
        return self.usage.live_error if self.serving and not self.serving.finding.exact else None

    @property
    def folders(self) -> list[Path]:
        return [self.serving.folder] if self.serving else []

    async def adopt(self, choice: Choice, accepted: Sequence[Accepted]) -> None:
        """Serves the first of the builds that is allowed and opens, or else the original."""
        async with self._turn:
            winner = None
            for each in accepted:
                if refusal := self._refusal(each) or await self._try_serving(each):
                    choice.explain(each.finding.name, refusal)
                else:
                    winner = each
                    break
            else:
                await self._serve(None)
            choice.winner, choice.recipe = (winner.finding, winner.made.recipe) if winner else (None, ())
            self.choice = choice

    async def save(self) -> None:
        if self.choice:
            await self._choices.save(self.version, self.device, self.choice)

    async def enforce_tolerance(self) -> None:
        """Returns once no build serves whose error is above the tolerance."""
        async with self._turn:
            if not (self.serving and self.choice):
                return
            finding = self.serving.finding
            worst = max(finding.error or 0.0, self.live_error or 0.0)
            if refusal := self._above_tolerance(replace(finding, error=worst)):
                # A slower build may be within the new tolerance.
                self.choice.searched_up_to = None
                await self._revert(refusal)

    def is_above_tolerance(self) -> bool:
        return bool(self.serving and not self.serving.finding.meets(self.tolerance))

    async def distrust(self, build: Build, reason: str) -> None:
        """Goes back to the original, until a search is asked for or the tolerance is raised."""
        async with self._turn:
            if self.serving and self.choice and self.serving.made.build == build:
                self.choice.searched_up_to = self.tolerance
                await self._revert(reason)

    async def _revert(self, reason: str) -> None:
        assert self.serving and self.choice
        name, choice = self.serving.finding.name, self.choice
        log.warning("%s goes back to its original build from '%s': %s", self._title, name, reason)
        await self._serve(None)
        choice.explain(name, reason)
        choice.winner, choice.recipe, choice.reverted = None, (), f"'{name}' was withdrawn: {reason}"
        await self.save()

    def _above_tolerance(self, finding: Finding) -> str:
        if finding.meets(self.tolerance):
            return ""
        return f"its error of {finding.error:.3g} is above the tolerance, which is now {self.tolerance:g}"

    def _refusal(self, accepted: Accepted) -> str:
        both_bytes = self.original.size_bytes + accepted.made.build.size_bytes + _ENGINES_BYTES
        if not accepted.finding.exact and both_bytes > self.workers.settings.memory_budget_bytes:
            return "the memory budget cannot hold it beside the original, which its live checks need"
        return self._above_tolerance(accepted.finding)

    async def _try_serving(self, accepted: Accepted) -> str:
        """Returns why the build cannot serve, or "" once it does."""
        try:
            await self._scratch.keep(accepted.folder)
            await self._serve(accepted)
        except errors.OpserveError as error:
            return f"it could not be opened for serving: {error}"
        finally:
            if self.serving is not accepted:
                await self._scratch.remove(accepted.folder)
        log.info("%s now runs as '%s'", self._title, accepted.finding.name)
        return ""

    async def _serve(self, accepted: Accepted | None) -> None:
        if accepted or self.serving:
            build, is_exact = (
                (accepted.made.build, accepted.made.is_exact) if accepted else (self.original, True)
            )
            await self._registry.swap_build(self.version, self.device.name, build, is_exact)
            replaced, self.serving, self.restarts = self.folders, accepted, self.workers.main.restarts
            self.usage.live_error = None
            await self._scratch.remove(*replaced)

    @property
    def _title(self) -> str:
        return f"{self.version.base.title} on {self.device.name}"
