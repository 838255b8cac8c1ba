"""The Date header, which is formatted at most once a second and costs nothing while the server is idle."""

import asyncio
import email.utils
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send


class Date:
    """Read it as `date.value or date.renew()`, on the event loop."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value = b""

    def renew(self) -> bytes:
        now = time.time()
        self.value = email.utils.formatdate(now, usegmt=True).encode()
        asyncio.get_running_loop().call_later(1 - now % 1, setattr, self, "value", b"")
        return self.value

    async def stamp(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs `app`, and adds a Date to its reply unless the reply, relayed from the supervisor, has one."""

        async def send_dated(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = message.get("headers", ())
                if all(name != b"date" for name, _ in headers):
                    message["headers"] = [*headers, (b"date", self.value or self.renew())]
            await send(message)

        await app(scope, receive, send_dated)
