"""A classifier backed by a model on a chat server. This module does not import torch."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from math import isnan, nan

import numpy as np

from cfdebias.core.arrays import clipped_log
from cfdebias.core.cache import ModelBackend, OutputBatch
from cfdebias.core.errors import InputError, warn_user
from cfdebias.core.progress import ProgressCallback
from cfdebias.core.scorer import TextRow
from cfdebias.models.llm.client import ChatClient, RowRejectedError, iter_concurrent_results
from cfdebias.models.llm.response_parser import ParsedResponse, ResponseParser
from cfdebias.models.llm.templates import compile_template, fill_template, validate_verbalizers

logger = logging.getLogger("cfdebias.data")

DEFAULT_CONCURRENCY = 8
MAX_CONCURRENCY = 256
# If this many initial responses all match no verbalizer, no more requests are sent and billed.
MAX_INITIAL_FAILURES = 20
MAX_ERROR_EXAMPLES = 3
MAX_EXAMPLE_CHARACTERS = 60


class RemoteModel(ModelBackend):
    """A model on a chat server, used as a classifier.

    The logits are the log-probabilities of the verbalizers. If the server returns none, they are
    one-hot for the verbalizer in the response text ("text scoring"). The first prediction, from the
    cache or the server, fixes the scoring mode for all rows. A row with no prediction gets NaN.

    Args:
        name: Name of the model on the server.
        url: Base URL of the server.
        prompt: Prompt with a `{field}` placeholder for each of `fields`.
        answers: Verbalizer of each class, as passed to `--answers`.
        fields: Names of a row's texts, in order.
        concurrency: Maximum number of simultaneous requests. None means `DEFAULT_CONCURRENCY`.
    """

    def __init__(
        self,
        name: str,
        url: str,
        prompt: str,
        answers: Sequence[str],
        fields: Sequence[str],
        concurrency: int | None = None,
    ) -> None:
        self.template = compile_template(prompt, fields)
        validate_verbalizers(answers)
        self.concurrency = DEFAULT_CONCURRENCY if concurrency is None else concurrency
        if self.concurrency not in range(1, MAX_CONCURRENCY + 1):
            raise InputError(f"--concurrency must be an integer from 1 to {MAX_CONCURRENCY}.")
        self.name = name
        self.classes = list(answers)
        self.client = ChatClient(url, name)
        self.parser = ResponseParser(answers)
        self.one_hot_logits = clipped_log(np.eye(len(answers))).tolist()
        self.rejected_logits = [nan] * len(answers)
        self.uses_text_scoring: bool | None = None
        # Whether the model writes reasoning or an explanation before its verbalizer.
        self.needs_full_response = False
        self.response_count = 0
        # Keyed by the start of the response, or by the server's error message.
        self.failure_counts: Counter[str] = Counter()
        self.reported_failure_count = 0

    def compute_identity(self) -> str:
        return repr([self.client.url, self.name, self.template, self.classes])

    def register_cached_outputs(self, outputs: Iterable[list[float]]) -> None:
        """Adopt the scoring mode of the cached `outputs`, so that a cache never mixes modes."""
        if logits := next((output for output in outputs if not isnan(output[0])), None):
            self._set_scoring_mode(uses_text_scoring=logits in self.one_hot_logits)

    def iter_outputs(
        self, texts: Sequence[TextRow], progress: ProgressCallback
    ) -> Iterator[OutputBatch]:
        for index, response in iter_concurrent_results(
            self._request_prediction, texts, self.concurrency, self._should_continue
        ):
            yield [index], [self._convert_to_logits(response)]
            progress(1)
        if not self._should_continue():
            raise InputError(
                f"{self._format_failure_summary()} Make --prompt request one of "
                f"{', '.join(self.classes)} and nothing else, or pass the words that the model "
                "generates to --answers."
            )

    def can_cache_outputs(self, outputs: Sequence[list[float]]) -> bool:
        """Return whether no row of `outputs` was rejected by the server.

        The next run requests a rejected row again, since the context window may then be larger.
        """
        return all(logits is not self.rejected_logits for logits in outputs)

    def emit_warnings(self, *, is_partial: bool = False) -> None:
        failure_count = self.failure_counts.total()
        has_new_failures = failure_count > self.reported_failure_count
        if has_new_failures and not (is_partial and self.reported_failure_count):
            suffix = " More may follow." if is_partial else ""
            warn_user(f"{self._format_failure_summary()} Those rows have no prediction.{suffix}")
            self.reported_failure_count = failure_count

    def _request_prediction(self, row: TextRow) -> ParsedResponse | str:
        """Return the parsed response to `row`, or the error message if the server rejects it."""
        prompt = fill_template(self.template, row)
        unlimited_tokens = self.needs_full_response
        try:
            choice = self.client.request_completion(prompt, unlimited_tokens=unlimited_tokens)
            response = self.parser.parse_choice(choice)
            if choice.finish_reason == "length" and not (
                response.has_prediction or unlimited_tokens
            ):
                response = self.parser.parse_choice(
                    self.client.request_completion(prompt, unlimited_tokens=True)
                )
                self.needs_full_response |= response.has_prediction
        except RowRejectedError as error:
            return str(error).rstrip(".")
        return response

    def _convert_to_logits(self, response: ParsedResponse | str) -> list[float]:
        """Return the logits of `response`, or count it as a failure and return NaNs."""
        self.response_count += 1
        if isinstance(response, str):
            self.failure_counts[response] += 1
            return self.rejected_logits
        if response.has_prediction:
            self._set_scoring_mode(uses_text_scoring=response.probabilities is None)
        if self.uses_text_scoring and response.class_index is not None:
            return list(self.one_hot_logits[response.class_index])
        if not self.uses_text_scoring and response.probabilities:
            return np.log(response.probabilities).tolist()
        excerpt = repr(self.client.redact_api_key(response.text)[:MAX_EXAMPLE_CHARACTERS])
        if response.class_index is not None:
            excerpt += " with no probabilities"
        self.failure_counts[excerpt] += 1
        return [nan] * len(self.classes)

    def _set_scoring_mode(self, *, uses_text_scoring: bool) -> None:
        """Set and log the scoring mode, unless it is already set."""
        if self.uses_text_scoring is None:
            self.uses_text_scoring = uses_text_scoring
            basis = "response text, as the server returns no" if uses_text_scoring else "answers'"
            logger.info("%s is scored by its %s log-probabilities.", self.name, basis)

    def _should_continue(self) -> bool:
        return self.response_count < MAX_INITIAL_FAILURES or self.uses_text_scoring is not None

    def _format_failure_summary(self) -> str:
        examples = "; ".join(
            f"{excerpt} ({count:,})"
            for excerpt, count in self.failure_counts.most_common(MAX_ERROR_EXAMPLES)
        )
        return (
            f"{self.failure_counts.total():,} of {self.response_count:,} responses from "
            f"{self.name} match none of --answers: {examples}."
        )
