"""User-facing errors. A `ServiceError` has an HTTP status and a stable error code."""

import math
from typing import Self


class ServiceError(Exception):
    status = 400
    # The Retry-After header: seconds after which the same request can succeed.
    retry_after: int | None = None

    def __init__(self, code: str, detail: str) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail

    def copy(self) -> Self:
        """Return a copy to raise. Raising an error held by a local creates a reference cycle."""
        error = type(self).__new__(type(self))
        error.__dict__.update(self.__dict__)
        return error

    def clear_traceback(self) -> Self:
        """Clear the traceback and chained exceptions, which keep the upload and pixels alive."""
        self.__cause__ = self.__context__ = None
        return self.with_traceback(None)


class BadRequestError(ServiceError):
    status = 400


class UnauthorizedError(ServiceError):
    status = 401


class NotFoundError(ServiceError):
    status = 404


class RequestTimeoutError(ServiceError):
    status = 408


class ContentTooLargeError(ServiceError):
    status = 413


class UnsupportedMediaTypeError(ServiceError):
    status = 415


class UnprocessableContentError(ServiceError):
    status = 422


class OverloadedError(ServiceError):
    status = 429

    def __init__(self, seconds: float = 1, reason: str = "The service is overloaded") -> None:
        """Tell the client to retry after `seconds`. `reason` names the limit that was reached."""
        self.retry_after = max(1, math.ceil(seconds))
        super().__init__("overloaded", f"{reason}. Retry after {self.retry_after} s.")


class ClientDisconnectedError(ServiceError):
    # nginx's convention. No client receives this status, but logs and metrics record it.
    status = 499

    def __init__(self) -> None:
        super().__init__("client_gone", "The client disconnected before the response was ready.")


class InternalServerError(ServiceError):
    status = 500


class ServiceUnavailableError(ServiceError):
    status = 503


class UsageError(Exception):
    """A command's arguments or inputs are invalid. The message gives the cause and a hint."""
