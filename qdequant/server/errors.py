"""Errors as each API's clients expect them."""

from typing import Any

from qdequant.errors import PromptTooLongError

_LONGEST_MESSAGE = 2000
"""An error may quote the value that it refuses."""
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class ApiError(Exception):
    """Ends a request with this HTTP status. `param` names the field at fault."""

    def __init__(self, status: int, message: str, *, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message[:_LONGEST_MESSAGE])
        self.status, self.code, self.param = status, code, param

    def for_openai(self) -> dict[str, Any]:
        return {
            "error": {"message": str(self), "type": self._type("server_error"), "param": self.param, "code": self.code}
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = "request_too_large" if self.status == 413 else self._type("api_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def _type(self, of_our_faults: str) -> str:
        return of_our_faults if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")


class ContextError(ApiError):
    """Clients know a prompt that is too long by the first words of these messages, and then shorten their chat."""

    def __init__(self, cause: PromptTooLongError) -> None:
        message = f"This model's maximum context length is {cause.context} tokens. However, {cause}."
        super().__init__(400, message, code="context_length_exceeded")
        self._length, self._limit = cause.length, cause.limit

    def for_anthropic(self) -> dict[str, Any]:
        return ApiError(400, f"prompt is too long: {self._length} tokens > {self._limit} maximum").for_anthropic()


def unsupported(param: str, found: object, allowed: str = "left out") -> ApiError:
    """For what would change the result if it were followed, and so must not be ignored."""
    message = f"{param} must be {allowed}, found {found!r:.80}, which this server does not support"
    return ApiError(400, message, code="unsupported_parameter", param=param)
