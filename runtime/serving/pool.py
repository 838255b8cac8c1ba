"""Sends jobs to the least loaded device, bounds the queues, and resends what a crashed worker held."""

import asyncio
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable

import msgspec

from opserve.runtime.batching import merging
from opserve.runtime.batching.policy import policy_of
from opserve.runtime.core import errors, host
from opserve.runtime.core.conversions import CONVERSIONS, Conversion
from opserve.runtime.core.messages import Job, Report
from opserve.runtime.core.model import Model
from opserve.runtime.core.readings import QueueReading
from opserve.runtime.core.request import Cancellable, Done, Options, timed_out
from opserve.runtime.core.tensors import Tensor
from opserve.runtime.serving.backlog import Backlog
from opserve.runtime.serving.link import Link
from opserve.runtime.serving.quarantine import Quarantine
from opserve.runtime.serving.spread import Spread
from opserve.runtime.serving.ticket import Ticket

# How often a job is resent after crashes that no request, of any process, turns out to have caused.
_MAX_LOSSES = 8
# The most that msgpack can carry in one value.
_MAX_JOB_BYTES = (4 << 30) - 1


class Endpoint(msgspec.Struct, frozen=True):
    """Where a device's two workers listen. The spare one starts when a suspect request is sent to it."""

    device: str
    address: str
    spare_address: str


class PoolSettings(msgspec.Struct, frozen=True):
    """The bounds limit what this process may have waiting for each device."""

    endpoints: tuple[Endpoint, ...]
    max_rows: int
    max_bytes: int
    run_timeout_seconds: float


class Pool:
    """Lives on one event loop. `ran` is called after each run, with the name of its device."""

    def __init__(self, settings: PoolSettings, ran: Callable[[str, Report], None]) -> None:
        self.settings = settings
        self._ids = itertools.count(1)
        self._is_busy = False
        # For how many seconds jobs have kept coming since freed memory was last released.
        self._busy_seconds = 0
        self._quarantine = Quarantine()
        # Called with the key of each model that this process puts in quarantine, to tell the other processes.
        self.quarantined: Callable[[int], None] = lambda _: None
        # Devices of one kind share their cost estimates, so that one slow run cannot leave a device idle.
        row_seconds: defaultdict[str, dict[int, float]] = defaultdict(dict)

        def link(device: str, address: str) -> Link:
            costs = row_seconds[device.partition(":")[0]]
            return Link(device, address, costs, ran, settings.max_rows, settings.max_bytes, self)

        self._links = {each.device: link(each.device, each.address) for each in settings.endpoints}
        self._spares = {each.device: link(each.device, each.spare_address) for each in settings.endpoints}
        self.devices = tuple(self._links)
        # Requests of pipelines, of sequences or with layouts also hold memory between their jobs.
        self.held = Backlog(settings.max_rows * len(self.devices), settings.max_bytes * len(self.devices))
        self._all = [*self._links.values(), *self._spares.values()]
        for each in self._links.values():
            each.connect()

    def submit(
        self,
        model: Model,
        inputs: list[Tensor],
        outputs: tuple[str, ...],
        rows: int,
        options: Options,
        done: Done,
    ) -> Cancellable:
        """Queues inputs that are known to fit the model. A refusal is raised; all else goes to `done`."""
        devices = (self.pinned(model, options.device),) if options.device else model.devices or self.devices
        job = Job(next(self._ids), model.key, inputs, outputs, options.priority)
        if rows > 1 and len(devices) > 1 and (spread := self._spread(model, job, devices, options, done)):
            return spread
        return self._queue(job, rows, devices, options, done)

    def convert(self, tensor: Tensor, conversion: Conversion, options: Options, done: Done) -> Cancellable:
        """Queues a layout conversion, which any device's worker can run."""
        device = options.device and _among(self.devices, options.device, "a layout conversion")
        job = Job(next(self._ids), CONVERSIONS.key, [tensor], (), options.priority, False, conversion)
        return self._queue(job, 1, (device,) if device else self.devices, options, done)

    def pinned(self, model: Model, device: str) -> str:
        """The full name of the device that a caller asked for. Raises if the model may not run there."""
        return _among(model.devices or self.devices, device, model.title)

    def quarantine(self, key: int) -> None:
        """Moves a model to the spare workers. Also called with another process's verdict."""
        self._quarantine.hold(key)
        for link in self._all:
            running = link.running()
            for ticket in list(link.tickets.values()):
                ticket.losses = 0  # The crashes so far have found their cause.
                if ticket.job.key != key or ticket.link is not link or ticket.job.id in running:
                    continue
                if verdict := self._quarantine.verdict(ticket.job):
                    ticket.fail(verdict)
                elif not ticket.job.alone:
                    link.withdraw(ticket)
                    self._resend(ticket)

    def on_spares(self) -> "Pool":
        """Returns a pool of its own that runs everything in the spare workers, and reports no run."""
        endpoints = tuple(
            msgspec.structs.replace(each, address=each.spare_address) for each in self.settings.endpoints
        )
        return Pool(msgspec.structs.replace(self.settings, endpoints=endpoints), lambda *_: None)

    def has_work(self) -> bool:
        return any(link.tickets for link in self._all)

    def has_quarantine(self) -> bool:
        return any(map(self._quarantine.holds, list(self._quarantine.until)))

    def is_cut_off(self) -> bool:
        """Whether this process can reach no device's worker, as when it has no descriptors left."""
        return all(link.failing_since is not None for link in self._links.values())

    def read_queues(self) -> QueueReading:
        by_device, by_key = dict.fromkeys(self.devices, 0), Counter[int]()
        for link in self._all:
            waiting = link.tickets.keys() - link.running()
            by_device[link.device] += len(waiting)
            by_key.update(link.tickets[each].job.key for each in waiting)
        fill = {name: max(link.fill, self.held.fill) for name, link in self._links.items()}
        return QueueReading(by_device, fill, by_key)

    async def drain(self, key: int) -> None:
        """Waits for a model's requests to finish, then forgets it."""
        while any(each.job.key == key for link in self._all for each in link.tickets.values()):
            await asyncio.sleep(0.005)
        for link in self._all:
            for table in (link.row_seconds, link.row_limits):
                table.pop(key, None)

    async def trim(self) -> None:
        """Gives back the memory that a burst took. Called every second."""
        if self._is_busy and self._busy_seconds < host.KEPT_SECONDS:
            self._busy_seconds += 1
        elif self._busy_seconds:
            host.release_freed_memory()
            self._busy_seconds = int(self._is_busy)
        self._is_busy = False
        for link in self._all:
            link.trim()

    def close(self) -> None:
        for link in self._all:
            link.close()
            for ticket in list(link.tickets.values()):
                ticket.fail(errors.UnavailableError("the server is shutting down"))

    def overran(self, ticket: Ticket, error: errors.OpserveError) -> None:
        self._convict(ticket, error)

    def suspect(self, key: int) -> None:
        self.quarantine(key)
        self.quarantined(key)

    def lost(self, link: Link, running: list[Ticket], waiting: list[Ticket], overdue: bool) -> None:
        """A request is only blamed if it takes a worker down while it runs alone on a spare."""
        convicted = len(running) == 1 and (overdue or running[0].job.alone)
        for ticket in () if convicted else running:
            ticket.job.alone = True
            self._resend(ticket)
        # All are resent before any fails, since a failure may cancel the other parts of its request.
        for ticket in waiting:
            ticket.losses += not running
            self._resend(ticket)
        if convicted:
            crash = errors.CrashError("this request crashed the engine")
            self._convict(running[0], errors.overdue(self.settings.run_timeout_seconds) if overdue else crash)
        for ticket in waiting:
            if ticket.link and ticket.losses >= _MAX_LOSSES:
                ticket.fail(errors.UnavailableError(f"the worker of device '{link.device}' keeps stopping"))
        if link is self._links[link.device]:
            link.connect()

    def _queue(self, job: Job, rows: int, devices: tuple[str, ...], options: Options, done: Done) -> Ticket:
        self._is_busy, size_bytes = True, 0
        for each in job.inputs:
            size_bytes += len(each.data)
        if size_bytes > _MAX_JOB_BYTES:
            raise errors.TooLargeError(
                f"the inputs take {size_bytes} bytes; a request may hold {_MAX_JOB_BYTES}"
            )
        owner = options.owner or job.key
        ticket = Ticket(job, owner, rows, size_bytes, done, time.monotonic(), devices)
        if self._quarantine.until and self._quarantine.holds(job.key):
            if verdict := self._quarantine.verdict(job):
                raise type(verdict)(f"this same request has just failed: {verdict}")
            job.alone = True
        link = self._links[devices[0]] if len(devices) == 1 and not job.alone else self._choose(ticket)
        if link.rows >= link.max_rows or link.size_bytes >= link.max_bytes:
            link = self._with_room(ticket)
        link.send(ticket)
        if options.timeout_seconds:
            ticket.expiry = asyncio.get_running_loop().call_later(
                options.timeout_seconds, self._expire, ticket
            )
        return ticket

    def _choose(self, ticket: Ticket) -> Link:
        links = self._spares if ticket.job.alone else self._links
        key, rows = ticket.job.key, ticket.rows
        return min(
            (links[name] for name in ticket.devices),
            key=lambda link: (not link.is_up, link.expected_seconds + link.seconds_for(key, rows)),
        )

    def _with_room(self, ticket: Ticket) -> Link:
        links = self._spares if ticket.job.alone else self._links
        emptiest_first = sorted((links[name] for name in ticket.devices), key=lambda link: link.fill)
        for link in emptiest_first:
            if link.has_room(ticket):
                return link
        link = emptiest_first[0]
        raise errors.UnavailableError(
            f"the queue of device '{link.device}' is full ({link.rows} rows, {link.size_bytes} bytes)"
        )

    def _spread(
        self, model: Model, job: Job, devices: tuple[str, ...], options: Options, done: Done
    ) -> Cancellable | None:
        """Shares a request that is above the batch limit among the devices, where that is safe."""
        policy = policy_of(model)
        rows = merging.count_rows(model.rows, {each.name: each.shape for each in job.inputs})
        learnt = max(self._links[name].row_limits.get(job.key, 0) for name in devices)
        limit = policy.max_rows or policy.fixed_rows or learnt or 256
        if not (policy.split and rows and rows > limit):
            return None
        share = limit * math.ceil(math.ceil(rows / limit) / len(devices))
        starts = range(0, rows, share)
        arrays = {each.name: each.array() for each in job.inputs}
        spread = Spread(model, len(starts), done)
        try:
            for index, start in enumerate(starts):
                count = min(share, rows - start)
                inputs = merging.take_rows(model.rows, arrays, start, count)
                part = msgspec.structs.replace(job, id=next(self._ids), inputs=inputs)
                spread.tickets.append(self._queue(part, count, devices, options, spread.receiver(index)))
        except errors.OpserveError:
            spread.cancel()
            raise
        return spread

    def _expire(self, ticket: Ticket) -> None:
        if ticket.link and ticket.job.id not in ticket.link.running():
            ticket.fail(timed_out())

    def _convict(self, ticket: Ticket, error: errors.OpserveError) -> None:
        self._quarantine.convict(ticket.job, error)
        ticket.fail(error)
        self.suspect(ticket.job.key)

    def _resend(self, ticket: Ticket) -> None:
        ticket.job.alone |= self._quarantine.holds(ticket.job.key)
        self._choose(ticket).send(ticket)


def _among(allowed: tuple[str, ...], device: str, subject: str) -> str:
    for name in (device, f"{device}:0", device.removesuffix(":0")):
        if name in allowed:
            return name
    raise errors.InvalidError(f"{subject} cannot run on '{device}'; its devices are {', '.join(allowed)}")
