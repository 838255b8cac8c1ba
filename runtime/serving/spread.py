"""A request that was split among several devices, and whose parts' answers are joined again."""

from opserve.runtime.batching import merging
from opserve.runtime.core import errors
from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Answer, Done
from opserve.runtime.serving.ticket import Ticket


class Spread:
    def __init__(self, model: Model, parts: int, done: Done) -> None:
        self.tickets: list[Ticket] = []
        self._model, self._parts, self._done = model, parts, done
        self._answers: dict[int, Answer] = {}

    def cancel(self) -> None:
        for ticket in self.tickets:
            ticket.cancel()
        self.tickets.clear()
        self._answers.clear()

    def receiver(self, index: int) -> Done:
        def receive(answer: Answer | errors.OpserveError) -> None:
            if not isinstance(answer, Answer):
                self.cancel()
                return self._done(answer)
            self._answers[index] = answer
            if len(self._answers) == self._parts:
                self.tickets.clear()
                parts = [self._answers[each] for each in range(self._parts)]
                try:
                    outputs = merging.join_rows(self._model.rows, [part.outputs for part in parts])
                except Exception as error:
                    return self._done(errors.as_failure(error))
                self._done(Answer(outputs, answer.queue_seconds, answer.run_seconds))

        return receive
