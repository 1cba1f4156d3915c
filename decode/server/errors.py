"""Turns exceptions into errors in OpenAI's format."""

from typing import Any

from decode.engine.engine import NonFiniteLogits
from decode.parallel.lifeline import RankFailure
from spec_common.errors import InputError

ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class ApiError(Exception):
    """Holds the status, headers and JSON body of an error response."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = ERROR_HEADERS.get(status, {})
        error_type = ERROR_TYPES.get(status, "invalid_request_error")
        self.body: dict[str, Any] = {"error": {"message": message, "type": error_type, "param": param, "code": code}}

    @classmethod
    def of(cls, error: BaseException) -> "ApiError":
        """Converts any exception. An internal error's text is only logged, since it may hold another client's data."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, NonFiniteLogits):  # Only the operator can fix this, so it is not a 400.
            message = "The model's logits were not finite (NaN or infinity). The server's log has the cause."
            return cls(500, message, code="non_finite_logits")
        if isinstance(error, RankFailure):
            return cls.rank_failure()
        if isinstance(error, InputError):
            return cls(400, str(error))
        return cls(500, f"The server failed with {type(error).__name__}. Its log has the cause.")

    def copy(self) -> "ApiError":
        """Returns the same error without a traceback or a cause."""
        fields = self.body["error"]
        return ApiError(self.status, fields["message"], fields["param"], fields["code"])

    @classmethod
    def client_disconnected(cls) -> "ApiError":
        return cls(400, "The connection closed before the request was answered.")

    @classmethod
    def shutting_down(cls) -> "ApiError":
        return cls(503, "The server is shutting down. Send the request again.")

    @classmethod
    def rank_failure(cls) -> "ApiError":
        return cls(503, "A tensor-parallel rank has failed, so the server is ending. Its log has the cause.")
