"""How any part of the service refuses a request."""

from sandloop.orchestrator.wire import Code


class RefusedError(Exception):
    """Becomes the answer to the request. The message says what is wrong, and what the client can do."""

    def __init__(self, code: Code, message: str, retry_after: int | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.retry_after = retry_after
