"""A client for OpenAI-compatible chat servers, and concurrent execution of its requests."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from itertools import islice
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import openai

from cfdebias.core.errors import InputError, summarize_error
from cfdebias.models.llm.response_parser import ChatChoice, ChatCompletion

API_KEY_VARIABLE = "OPENAI_API_KEY"
TIMEOUT_VARIABLE = "CFDEBIAS_API_SECONDS"
URL_PATTERN = re.compile(
    r"https?://(?:\w[\w.-]*|\[[\da-f:]+\])(?::\d{1,5})?(?:/[^\s?#@]*)?", re.IGNORECASE
)
DEFAULT_TIMEOUT_SECONDS = 300
MAX_RETRIES = 8
MAX_CONNECTION_ATTEMPTS = 4  # applies until the server has responded once
MAX_TIMEOUT_ATTEMPTS = 2
DEFAULT_REQUEST_PARAMS = {"temperature": 0, "logprobs": True, "top_logprobs": 20, "max_tokens": 16}
# If an error response matches the pattern, the request is repeated with these parameter values.
# None omits the parameter.
PARAMETER_FALLBACKS: list[tuple[str, dict[str, int | None]]] = [
    ("max_tokens|max_completion_tokens", {"max_tokens": None}),
    ("temperature", {"temperature": None}),
    ("top_logprobs", {"top_logprobs": 5}),
    ("logprobs", {"logprobs": None, "top_logprobs": None}),
]
ROW_ERROR_PATTERN = re.compile(
    r"context[ _](?:length|size|window)|too long|content[ _](?:filter|policy)"
)
SUGGESTIONS_BY_STATUS = {
    401: f"Set {API_KEY_VARIABLE} to the server's API key.",
    404: "Check --model, and that --api is the server's documented base URL, often ending in /v1.",
    429: "Retry later, or lower --concurrency.",
}
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")


class RowRejectedError(InputError):
    """The server rejected one row because of its length or content, and may accept other rows."""


class ChatClient:
    """A client for one model on one server. It retries failed requests and honors `Retry-After`.

    Args:
        url: Base URL of the server, such as `http://localhost:8000/v1`.
        model: Name of the model on the server.

    Raises:
        InputError: If `url`, the API key or the timeout in the environment is malformed.
    """

    def __init__(self, url: str, model: str) -> None:
        # The message does not quote the URL, which may contain an API key.
        if not URL_PATTERN.fullmatch(url):
            raise InputError(
                "--api needs a URL such as http://localhost:8000/v1, with no password or query. "
                f"Set the API key in the environment variable {API_KEY_VARIABLE}."
            )
        self.url = url.rstrip("/")
        self.model = model
        self.request_params: dict[str, Any] = dict(DEFAULT_REQUEST_PARAMS)
        self.has_responded = False
        self._api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"[!-~]*", self._api_key):
            raise InputError(
                f"{API_KEY_VARIABLE} contains a space or a character that is not printable ASCII. "
                "Set it to a valid API key."
            )
        timeout_seconds = os.environ.get(TIMEOUT_VARIABLE, str(DEFAULT_TIMEOUT_SECONDS))
        if not (timeout_seconds.isdecimal() and int(timeout_seconds)):
            raise InputError(
                f"Set {TIMEOUT_VARIABLE} to a positive integer number of seconds, such as "
                f"{DEFAULT_TIMEOUT_SECONDS}."
            )
        self.client = openai.OpenAI(
            base_url=self.url,
            api_key=self._api_key or "none",  # the library requires one even if the server does not
            timeout=openai.Timeout(int(timeout_seconds), connect=10),
            max_retries=MAX_RETRIES,
            on_retry=self._enforce_retry_limits,
        )

    def request_completion(self, prompt: str, *, unlimited_tokens: bool) -> ChatChoice:
        """Request a completion of `prompt`.

        A parameter that the server rejects is changed as in `PARAMETER_FALLBACKS`, for this request
        and all later ones.

        Args:
            prompt: Content of the user message.
            unlimited_tokens: Request the whole response instead of its first few tokens.

        Returns:
            The first choice of the completion.

        Raises:
            RowRejectedError: If the server rejects the length or content of `prompt`.
            InputError: If the request fails for any other reason.
        """
        params = self.request_params | ({"max_tokens": None} if unlimited_tokens else {})
        fallback_params: dict[str, Any] = {}
        while True:
            try:
                choice = self._post_request(prompt, params | fallback_params)
            except openai.APIStatusError as error:
                fallback_params |= self._find_fallback_params(error, params | fallback_params)
            else:
                self.request_params |= fallback_params
                return choice

    def redact_api_key(self, text: str) -> str:
        """Return `text` with the API key replaced by `[key]`."""
        return text.replace(self._api_key, "[key]") if self._api_key else text

    def _post_request(self, prompt: str, params: dict[str, Any]) -> ChatChoice:
        body = {name: value for name, value in params.items() if value is not None}
        body |= {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        try:
            response = self.client.post("/chat/completions", body=body, cast_to=bytes)
            self.has_responded = True
            return ChatCompletion.model_validate_json(response).choices[0]
        except (openai.APIConnectionError, CancelledError):
            raise InputError(
                f"No response from {self.url}. Check that the server is running at that URL. If it "
                f"is slow, lower --concurrency or set a longer timeout in {TIMEOUT_VARIABLE}."
            ) from None
        except ValueError:
            raise InputError(
                f"The response from {self.url} is not a chat completion in OpenAI's format. "
                f"{SUGGESTIONS_BY_STATUS[404]}"
            ) from None

    def _find_fallback_params(
        self, error: openai.APIStatusError, params: dict[str, Any]
    ) -> dict[str, Any]:
        """Return the change to `params` that may avoid `error`, or raise an `InputError`."""
        status = error.status_code
        body = error.body
        body_text = str(body).lower()
        is_request_error = status in (400, 403, 413, 422)
        for pattern, fallback in PARAMETER_FALLBACKS if is_request_error else ():
            is_untried = any(params[name] not in (None, value) for name, value in fallback.items())
            if is_untried and re.search(pattern, body_text):
                return fallback
        server_message = str(body.get("message", body) if isinstance(body, dict) else body)
        detail = summarize_error(Exception(self.redact_api_key(server_message)))
        message = f"{self.url} returned HTTP {status}"
        # A 401 response may quote part of the API key, which redaction would not find.
        if detail and status != 401:
            message += f": {detail!r}"
        if is_request_error and ROW_ERROR_PATTERN.search(body_text):
            raise RowRejectedError(f"{message}.") from None
        suggestion = SUGGESTIONS_BY_STATUS.get(status, "Check --model and the server's log.")
        raise InputError(f"{message}. {suggestion}") from None

    def _enforce_retry_limits(self, retry: Any) -> None:
        """Cancel `retry` early if the server is unreachable or hangs, where retries rarely help."""
        self.has_responded |= retry.status_code is not None
        is_unreachable = not self.has_responded and retry.attempt >= MAX_CONNECTION_ATTEMPTS
        if is_unreachable or (retry.reason == "timeout" and retry.attempt >= MAX_TIMEOUT_ATTEMPTS):
            raise CancelledError


def iter_concurrent_results(
    function: Callable[[ItemT], ResultT],
    items: Sequence[ItemT],
    concurrency: int,
    should_continue: Callable[[], bool],
) -> Iterator[tuple[int, ResultT]]:
    """Call `function` on each of `items` in threads, and yield the results as they complete.

    A call may cost money. So after a call fails, the results of the running calls are yielded
    before its exception is raised. And a new call starts only after a previous result has been
    consumed, so killing the process loses only the running calls.

    Args:
        function: Function of one item. It must be thread-safe.
        items: Arguments of the calls.
        concurrency: Maximum number of calls that run at once.
        should_continue: Checked first. No call starts while it returns false.

    Yields:
        The index of an item, and its result.
    """
    result_queue: SimpleQueue[tuple[int, Any]] = SimpleQueue()

    def process_item(index: int) -> None:
        try:
            result_queue.put((index, function(items[index])))
        except Exception as error:  # re-raised in the caller's thread
            result_queue.put((index, error))

    pending_indices = iter(range(len(items)))
    running_count = 0
    failure: BaseException | None = None
    while True:
        try:
            if should_continue() and not failure:
                for index in islice(pending_indices, concurrency - running_count):
                    Thread(target=process_item, args=(index,), daemon=True).start()
                    running_count += 1
            if not running_count:
                break
            index, result = result_queue.get()
        except KeyboardInterrupt as interrupt:
            # Yield the results that are already queued, and do not wait for the others.
            failure = interrupt
            running_count = result_queue.qsize()
            continue
        running_count -= 1
        if isinstance(result, Exception):
            failure = failure or result
        else:
            yield index, result
    if failure:
        raise failure
