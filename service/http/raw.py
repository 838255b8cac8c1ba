"""A call whose body holds texts, images or records, and whose reply is JSON of the route's own form."""

from opserve.runtime.core.model import Model
from opserve.runtime.core.request import Cancellable, Done
from opserve.runtime.core.tensors import Buffer, Tensor
from opserve.runtime.serving.binding import Binder
from opserve.runtime.serving.parts import Gathering, Part
from opserve.service.http import compression
from opserve.service.http.exchange import JSON, Exchange, Reply
from opserve.service.protocol.request import InferRequest

# A tiny body can inflate a thousandfold, and several are inflated at once.
_MAX_INFLATED_BYTES = 64 << 20


class RawExchange(Exchange):
    """A subclass implements `read` and `write`. Both may run on a thread."""

    __slots__ = ("_parts",)

    def read(self, binder: Binder, body: Buffer) -> tuple[list[Part], tuple[str, ...]]:
        """Returns the inputs for the version that was chosen, and the outputs to ask for (none for all)."""
        raise NotImplementedError

    def write(self, name: str, outputs: list[Tensor]) -> bytes:
        """Returns the reply's JSON. The rows of each output are in the order of the request."""
        raise NotImplementedError

    def begin(self) -> None:
        """Reads on a thread. A subclass may instead start a request that is quick to read on the loop."""
        self.start(True)

    def take_body(self) -> Buffer:
        body, self._body, head = self._body, b"", self._head
        limit = min(head.max_bytes, _MAX_INFLATED_BYTES)
        return compression.inflate(body, head.request_coding, limit) if head.request_coding else body

    def decode(self, model: Model | None) -> InferRequest:
        assert self._binder is not None
        self._parts, outputs = self.read(self._binder, self.take_body())
        return InferRequest(self._parts[0].inputs, outputs=outputs)

    def submit(self, request: InferRequest) -> tuple[Cancellable, int]:
        parts, self._parts = self._parts, []
        if len(parts) == 1:
            return super().submit(request)

        def submit_part(inputs: list[Tensor], done: Done) -> tuple[Cancellable, int]:
            assert self._binder is not None
            return self.dataplane.executor.submit(
                self._binder, self.target[1] is not None, inputs, request.outputs, request.options, done
            )

        gathering = Gathering(parts, submit_part, self.answered)
        return gathering, gathering.rows

    def encode(self, request: InferRequest, name: str, version: int, outputs: list[Tensor]) -> Reply:
        reply = Reply(200, JSON, [self.write(name, outputs)])
        if coding := self._head.reply_coding:
            reply.headers += ((b"content-encoding", coding.encode()),)
            reply.body = compression.deflate(reply.body, coding)
        return reply
