"""Reads a request body in chunks, and enforces its size limit and timeouts."""

import time

from starlette.types import Receive

from novo_adapters._support import KIB
from novo_adapters._support.timers import Timeout
from novo_receiver.errors import DeliveryError
from novo_receiver.limits import Limits

SERVER_BUFFER_BYTES = 256 * KIB  # The server buffers this much for each connection in any case.


class BodyReader:
    """Call `read` inside `with`, which raises `DeliveryError` on a timeout or an `interrupt`."""

    def __init__(self, receive: Receive, content_length: int | None, max_size: int, limits: Limits) -> None:
        self.content_length = content_length
        self.max_size = max_size
        self.is_complete = False
        self._receive = receive
        self._limits = limits
        self._received_bytes = 0
        self._timeout = Timeout(limits.body_timeout)
        self._body_deadline = self._timeout.deadline
        self._interrupt_error: DeliveryError | None = None

    def __enter__(self) -> None:
        self._check_size(self.content_length or 0)
        self._timeout.__enter__()

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            self._timeout.__exit__(error_type, error, traceback)
        except TimeoutError:
            raise self._interrupt_error or self._build_timeout_error() from None

    @property
    def is_almost_complete(self) -> bool:
        """Whether, according to Content-Length, the unread remainder fits in the server's buffer."""
        if self.is_complete or self.content_length is None:
            return False
        return 0 <= self.content_length - self._received_bytes < SERVER_BUFFER_BYTES

    async def read(self) -> bytes:
        idle_deadline = time.monotonic() + self._limits.body_idle_timeout
        self._timeout.reschedule(min(idle_deadline, self._body_deadline))
        message = await self._receive()
        self._timeout.reschedule(self._body_deadline)  # The time between two reads is not the client's.
        if message["type"] != "http.request":
            raise DeliveryError("body_incomplete", "the client disconnected before the end of the body")
        chunk: bytes = message.get("body", b"")
        self.is_complete = not message.get("more_body", False)
        self._received_bytes += len(chunk)
        self._check_size(self._received_bytes)
        return chunk

    def interrupt(self, error: DeliveryError) -> None:
        """Cancel the `with` block, and make it raise `error`."""
        if self._interrupt_error is None:
            self._interrupt_error = error
            self._body_deadline = time.monotonic()
            self._timeout.reschedule(self._body_deadline)

    def _build_timeout_error(self) -> DeliveryError:
        if self._timeout.deadline == self._body_deadline:
            message = f"receiving the body timed out after {self._limits.body_timeout} s"
        else:
            idle_timeout = self._limits.body_idle_timeout
            message = f"the client was idle for {idle_timeout} s, after {self._received_bytes} bytes of the body"
        return DeliveryError("body_incomplete", message)

    def _check_size(self, size: int) -> None:
        if size > self.max_size:
            message = f"the body is over {self.max_size:d} bytes, which is NOVO_RECEIVER_MAX_BODY_BYTES"
            raise DeliveryError("body_too_large", message)
