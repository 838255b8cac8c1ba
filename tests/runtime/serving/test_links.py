"""Links between a pool and workers that crash, stall or lack descriptors."""

import asyncio
import contextlib
import os
import resource
import select
import socket

import msgspec
import pytest

from opserve.runtime.core import errors
from opserve.runtime.core.messages import Job, Report, Result, Submission
from opserve.runtime.core.request import DEFAULT_OPTIONS
from opserve.runtime.ipc import arena
from opserve.runtime.ipc.frames import FrameReader, frame
from opserve.runtime.ipc.process import address_of, private_listener
from opserve.runtime.serving import link
from opserve.runtime.serving.pool import Endpoint, Pool, PoolSettings
from opserve.runtime.worker.feeder import Feeder
from tests.runtime.serving.rig import Rig, in_loop, model, until, value_of, x_of


class Puppet:
    """A worker whose every move is the test's."""

    def __init__(self):
        self.listener, self.poller = private_listener(), select.epoll()

    async def receive(self):
        """Accepts the next connection, and returns its first jobs."""
        await until(lambda: select.select([self.listener], [], [], 0)[0])
        self.connection, jobs = Feeder(self.listener.accept()[0], self.poller), []
        await until(lambda: [jobs.extend(each.jobs) for each in self.connection.receive()] and jobs)
        return jobs

    def crash(self, *running):
        self.connection.replies.post_running([job.id for job in running])
        self.connection.close()

    def answer(self, *jobs):
        self.connection.send(Report([Result(job.id, job.inputs) for job in jobs]))


def puppets():
    main, spare = Puppet(), Puppet()
    endpoint = Endpoint("cpu", address_of(main.listener), address_of(spare.listener))
    return Pool(PoolSettings((endpoint,), 100, 1 << 20, 60), lambda *_: None), main, spare


def send(pool, key, value=1):
    result = asyncio.get_running_loop().create_future()
    return pool.submit(model(key), x_of(value), (), 1, DEFAULT_OPTIONS, result.set_result), result


@in_loop
async def test_only_a_request_that_crashes_the_spare_alone_is_blamed():
    pool, main, spare = puppets()
    results = [send(pool, 1, value)[1] for value in (5, 6)]
    main.crash(*await main.receive())
    spare.crash((await spare.receive())[0])
    spare.answer(*await spare.receive())
    assert isinstance(await value_of(results[0]), errors.CrashError)
    assert await value_of(results[1]) == 6
    with pytest.raises(errors.CrashError):
        send(pool, 1, 5)


@pytest.mark.parametrize("is_explained", [True, False])
@in_loop
async def test_a_request_outlasts_any_number_of_crashes_that_others_caused(is_explained):
    pool, main, _ = puppets()
    _, result = send(pool, 1)
    for _ in range(30 if is_explained else 8):
        await main.receive()
        if is_explained:
            pool.quarantine(2)  # As another HTTP process reports its culprit.
        main.crash()
    if is_explained:
        main.answer(*await main.receive())
        assert await value_of(result) == 1
    else:
        assert "keeps stopping" in str(await value_of(result))


@pytest.mark.parametrize("how", ["crashes", "overruns"])
@in_loop
async def test_a_model_is_quarantined_even_if_the_culprits_caller_has_left(how):
    pool, main, spare = puppets()
    pool.quarantined = (told := []).append
    work, _ = send(pool, 1)
    (job,) = await main.receive()
    work.cancel()
    if how == "crashes":
        main.crash(job)
    else:
        main.connection.send(Report([Result(job.id, [], errors.pack(errors.overdue(1)))]))
    await until(lambda: told == [1])
    send(pool, 1)
    assert (await spare.receive())[0].alone


@contextlib.contextmanager
def descriptors_left(count):
    limits, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + 20, limits[1]))
    try:
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(count):
            os.close(taken.pop())
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for each in taken:
            os.close(each)


@pytest.mark.parametrize("count", range(5))
@in_loop
async def test_a_link_without_descriptors_refuses_leaks_none_and_recovers(monkeypatch, count):
    monkeypatch.setattr(link, "_PATIENCE_SECONDS", 0.05)
    pool, main, _ = puppets()
    with descriptors_left(count):
        assert "Too many open files" in str(await value_of(send(pool, 1)[1]))
        assert pool.is_cut_off() and pool.read_queues().fill_by_device == {"cpu": 0}
        for each in [os.open(os.devnull, os.O_RDONLY) for _ in range(count)]:
            os.close(each)
    _, result = send(pool, 1, 3)
    main.answer(*await main.receive())
    assert await value_of(result) == 3 and not pool.is_cut_off()


@contextlib.contextmanager
def client_of(worker):
    """A bare connection, whose opening message is sent by calling the second value."""
    with socket.socket(socket.AF_UNIX) as client, arena.new_memory() as one, arena.new_memory() as other:

        def greet():
            client.connect(address_of(worker.listener))
            socket.send_fds(client, [b"\0"], [one, other])

        yield client, greet


@pytest.mark.parametrize("count", range(5))
@in_loop
async def test_a_worker_without_descriptors_serves_on_and_accepts_again(count):
    async with Rig() as rig:
        await rig.add(model(1))
        assert await rig.infer(1) == 1
        with client_of(rig.main) as (_, greet), descriptors_left(count):
            greet()
            await until(lambda: not rig.main.worker._is_accepting)
            assert await rig.infer(1) == 1
        await rig.main.tidy()
        with client_of(rig.main) as (client, greet):
            greet()
            while not select.select([client], [], [], 0.05)[0]:
                await rig.main.tidy()
            assert client.recv(100)


@in_loop
async def test_a_process_that_stops_reading_holds_up_no_other():
    async with Rig() as rig:
        await rig.add(model(1))
        with client_of(rig.main) as (client, greet):
            greet()
            jobs = [Job(each, 1, x_of(width=256)) for each in range(2000)]
            await asyncio.to_thread(client.sendall, frame(Submission(jobs, [])))
            await until(lambda: any(each._unsent for each in list(rig.main.worker._feeders.values())))
            assert await rig.infer(1, x_of(4)) == 4
            reader, answered = FrameReader(), []
            client.settimeout(30)
            while len(answered) < len(jobs):
                for payload in reader.feed(client.recv(1 << 20)):
                    answered += [each.id for each in msgspec.msgpack.decode(payload, type=Report).results]
            assert answered == list(range(2000))
