"""Tries merging and padding on the rows of real requests, for a model that loading left unconfirmed."""

from collections.abc import Callable
from functools import partial

from opserve.runtime.batching.trial import Runs, trial
from opserve.runtime.core.errors import OpserveError, UnavailableError
from opserve.runtime.core.messages import Job
from opserve.runtime.core.rows import RowPlan
from opserve.runtime.core.tensors import Array
from opserve.runtime.worker.hosted import Hosted
from opserve.runtime.worker.runner import Outcome, Runner


def offer(hosted: Hosted, job: Job, runner: Runner, judged: Callable[[RowPlan], object]) -> None:
    """Notes a job that succeeded, and starts a trial if one is due. `judged` gets any new verdict."""
    if hosted.sampler and not hosted.is_on_trial and (rows := hosted.sampler.offer(job.inputs)):
        model = hosted.hosting.model
        hosted.is_on_trial = True
        _LiveTrial(hosted, runner, trial(model.rows, rows, model.confirmed), judged).advance(None)


class _LiveTrial:
    """Each run has a run timeout of its own, and callers' batches take turns with the runs."""

    def __init__(
        self, hosted: Hosted, runner: Runner, runs: Runs[RowPlan | None], judged: Callable[[RowPlan], object]
    ) -> None:
        self._hosted, self._runner, self._runs, self._judged = hosted, runner, runs, judged
        self._build = hosted.hosting.build

    def advance(self, outcome: Outcome[dict[str, Array]] | None) -> None:
        """Hands the trial the outcome of its last run, and starts the next."""
        hosted, runner = self._hosted, self._runner
        try:
            if outcome is None:
                feeds = next(self._runs)
            elif isinstance(outcome.value, OpserveError):
                feeds = self._runs.throw(outcome.value)
            else:
                feeds = self._runs.send(outcome.value)
            # Two builds may round differently, so a trial must not compare the runs of one with another's.
            if (engine := hosted.engine) is None or hosted.hosting.build != self._build:
                raise UnavailableError("the build was closed")
        except StopIteration as end:
            self._conclude(end.value)
        except Exception:  # A time-out or a lack of memory says nothing about the model.
            hosted.is_on_trial = False
            if hosted.sampler:
                hosted.sampler.ask_again()
        else:
            # This keeps the engine from being closed under the run.
            hosted.in_flight += 1
            runner.run(lambda stop: engine.run(feeds, (), stop), {}, self._ran)

    def _ran(self, outcome: Outcome[dict[str, Array]]) -> None:
        self._hosted.in_flight -= 1
        self._runner.post(partial(self.advance, outcome))

    def _conclude(self, verdict: RowPlan | None) -> None:
        hosted, model = self._hosted, self._hosted.hosting.model
        hosted.is_on_trial = False
        if verdict and hosted.sampler and not (model.confirmed and verdict == model.rows):
            # The verdict comes back as an update, which brings a sampler if anything is left open.
            hosted.sampler = None
            self._judged(verdict)
