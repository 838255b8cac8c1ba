import asyncio
import contextlib
import inspect

import pytest

from tests.runtime.lifecycle.fakes import Replica


@pytest.fixture
def new_replica(tmp_path):
    """Makes replicas that share one store and one PATH."""
    (tmp_path / "models").mkdir()
    with contextlib.ExitStack() as replicas:
        yield lambda: replicas.enter_context(contextlib.closing(Replica(tmp_path)))


@pytest.fixture
def replica(new_replica):
    return new_replica()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test of this folder on an event loop of its own."""
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        asyncio.run(test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}))
        return True
