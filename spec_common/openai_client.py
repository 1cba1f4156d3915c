"""Provides the client of an OpenAI-compatible server that benchmarks and data generation share.

No error message contains the API key, or a URL that may hold a secret.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from pathlib import Path
from threading import Event
from time import time
from typing import Any, Self
from urllib.parse import urlsplit

from tenacity import RetryCallState, Retrying, retry_if_exception_type, stop_after_attempt

from spec_common.errors import InputError, first_line, require, require_package

TIMEOUT_SECONDS = 600.0
CONNECT_TIMEOUT_SECONDS = 10.0
MAX_RETRY_AFTER_SECONDS = 120.0
MAX_QUOTED_CHARACTERS = 200
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")
# These fields are not OpenAI's. Without them, a server samples by its own defaults or the model's generation_config.
NEUTRAL_SAMPLING = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


class BadRequestError(InputError):
    """The server understood the request and rejected its fields."""


class ServerUnavailableError(InputError):
    """The request failed in a way that may be temporary: no connection, a timeout, or a status of 408, 429 or 5xx."""

    def __init__(self, message: str, retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after_seconds = retry_after_seconds


class OpenAIClient:
    """Sends requests to one server, from any thread. A request is retried only if its caller gives `retry_pauses`."""

    def __init__(self, url: str, option: str, max_idle_connections: int, proxy_local_hosts: bool = True) -> None:
        """`option` is the flag or recipe key that gave `url`. Error messages name it."""
        self.option = option
        self.url = _api_root(url, option)
        self._key = _api_key()
        require_package("httpx", option)
        import httpx

        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=httpx.Timeout(TIMEOUT_SECONDS, connect=CONNECT_TIMEOUT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=max_idle_connections),
            trust_env=proxy_local_hosts or urlsplit(self.url).hostname not in LOCAL_HOSTS,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @contextmanager
    def stream(self, path: str, body: dict[str, Any] | None = None) -> Iterator[Any]:
        """Sends one request, and yields the successful httpx response before its body is read. It never retries."""
        import httpx

        url = f"{self.url}/{path}"
        try:
            with self._http.stream("POST" if body else "GET", url, json=body) as response:
                if not response.is_success:
                    raise self._status_error(url, response)
                yield response
        except (httpx.RequestError, httpx.InvalidURL) as error:
            cause = self.quote(first_line(error))
            raise ServerUnavailableError(
                f"{url} does not respond ({cause}). Start the server, or correct {self.option}."
            ) from None

    def request(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        retry_pauses: Sequence[float] = (),
        cancelled: Event | None = None,
    ) -> Any:
        """Returns the body of the response as parsed JSON, or as text if it is not JSON.

        A temporary failure is retried once for each of `retry_pauses`, after that many seconds, or later if the
        server's Retry-After header asks for it. Setting `cancelled` ends the retries at once.
        """
        cancelled = cancelled or Event()

        def next_pause(state: RetryCallState) -> float:
            # tenacity asks for a pause after the last attempt too.
            if state.attempt_number > len(retry_pauses):
                return 0.0
            error = state.outcome.exception() if state.outcome else None
            assert isinstance(error, ServerUnavailableError)
            retry_after = min(error.retry_after_seconds, MAX_RETRY_AFTER_SECONDS)
            return max(retry_pauses[state.attempt_number - 1], retry_after)

        def sleep(seconds: float) -> None:
            if cancelled.wait(seconds):
                raise InputError(f"The request to {self.url}/{path} was cancelled.")

        retrying = Retrying(
            retry=retry_if_exception_type(ServerUnavailableError),
            stop=stop_after_attempt(len(retry_pauses) + 1),
            wait=next_pause,
            sleep=sleep,
            reraise=True,
        )
        return retrying(self._request_once, path, body)

    def choose_model(
        self, target_name: str, advice: str, requested: str | None = None, retry_pauses: Sequence[float] = ()
    ) -> str:
        """Returns the served model to use, or raises an error that ends with `advice`.

        That is `requested` if it is given. Otherwise it is the model with the target's name, the one with the same
        last path component, or the only one.
        """
        listing = self.request("models", retry_pauses=retry_pauses)
        short_name = Path(target_name).name.lower()
        with self.parsing(listing):
            names: list[str] = [entry["id"] for entry in listing["data"]]
            similar = [name for name in names if Path(name).name.lower() == short_name]
        wanted = requested or target_name
        candidates = [name for name in names if name == wanted]
        if not requested:
            candidates = candidates or similar or names
        served = self.quote(", ".join(names) or "none")
        require(len(candidates) == 1, f"{self.url} has no model named {wanted}. It serves: {served}. {advice}")
        return candidates[0]

    @contextmanager
    def parsing(self, response: Any) -> Iterator[None]:
        """Turns the errors of picking apart a malformed response into an `InputError` that quotes it."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, AttributeError, ValueError):
            raise InputError(
                f"{self.url} sent a response that cannot be used ({self.quote(response)}). Check the server's log, "
                f"and that {self.option} is an OpenAI-compatible server of the target."
            ) from None

    def quote(self, response: Any) -> str:
        """Returns a server's message as one short line. The key is hidden first, so that no part of it is left."""
        for field in ("error", "message", "detail"):
            if isinstance(response, dict) and response.get(field):
                response = response[field]
        text = str(response)
        if self._key:
            text = text.replace(self._key, "***")
        text = text.strip() or "no message"
        return text.splitlines()[0][:MAX_QUOTED_CHARACTERS]

    def _request_once(self, path: str, body: dict[str, Any] | None) -> Any:
        with self.stream(path, body) as response:
            return _read_body(response)

    def _status_error(self, url: str, response: Any) -> InputError:
        status = response.status_code
        cause = f"{status}, {self.quote(_read_body(response))}"
        if status >= 500 or status in (408, 429):
            retry_after = _parse_retry_after(response.headers.get("Retry-After", ""))
            return ServerUnavailableError(f"{url} failed ({cause}). Check the server's log.", retry_after)
        advice = f"Check {self.option}, and that the server's context length holds a prompt and its reply."
        if status in (401, 403):
            advice = "Set OPENAI_API_KEY to the server's key."
        error_class = BadRequestError if status in (400, 422) else InputError
        return error_class(f"{url} rejected the request ({cause}). {advice}")


def request_seed(seed: int | None) -> int:
    """Returns a seed that every server takes. llama.cpp's seeds have 32 bits, and the largest means "random"."""
    return (seed or 0) % 2**31


def _api_root(url: str, option: str) -> str:
    """Returns `url` so that it ends in /v1. No message here repeats it, since it may hold a secret."""
    require(
        "@" not in url and "?" not in url,
        f"{option} has credentials or a query in it, which would be saved and logged. "
        "Remove them, and put the key in OPENAI_API_KEY.",
    )
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            path = parts.path.rstrip("/").removesuffix("/v1")
            return f"{parts.scheme}://{parts.netloc}{path}/v1"
    raise InputError(f"{option} is not an HTTP URL. Write it like http://localhost:8000/v1.")


def _api_key() -> str:
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    # The HTTP library would quote a header that it cannot send, and so reveal the key.
    require(key.isascii() and key.isprintable(), "OPENAI_API_KEY must be printable ASCII. Set it again.")
    return key


def _read_body(response: Any) -> Any:
    response.read()
    try:
        return response.json()
    except ValueError:
        return response.text


def _parse_retry_after(header: str) -> float:
    """Returns the seconds to wait. The header holds either seconds or a date."""
    with suppress(ValueError):
        return float(header)
    date = parsedate_tz(header)
    return mktime_tz(date) - time() if date else 0.0
