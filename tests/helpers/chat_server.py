"""A mock OpenAI-compatible chat server on loopback, for tests and benchmarks."""

import json
import math
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple


class MockResponse(NamedTuple):
    body: object
    status: int = 200
    headers: tuple = ()


def build_chat_response(content, *token_distributions, finish_reason="stop"):
    """Build a chat completion with the text `content`.

    Each of `token_distributions` maps the top tokens at one position to their probabilities. Its
    first token is the generated one. Without any, the response has no log-probabilities.
    """
    tokens = []
    for distribution in token_distributions:
        top_logprobs = [
            {"token": token, "logprob": math.log(probability)}
            for token, probability in distribution.items()
        ]
        tokens.append({**top_logprobs[0], "top_logprobs": top_logprobs})
    choice = {
        "message": {"role": "assistant", "content": content},
        "finish_reason": finish_reason,
        "logprobs": {"content": tokens} if tokens else None,
    }
    return MockResponse({"choices": [choice]})


def build_error_response(status, message, *headers):
    return MockResponse({"error": {"message": message}}, status, headers)


class ChatRequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request["prompt"] = request["messages"][0]["content"]
        request["key"] = self.headers["Authorization"]
        self.server.requests.append(request)
        response = self.server.respond(request)
        if response is None:
            self.close_connection = True
            return
        body = json.dumps(response.body).encode()
        self.send_response(response.status)
        for header in [("Content-Type", "application/json"), *response.headers]:
            self.send_header(*header)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def handle(self):
        with suppress(ConnectionError):  # the client has disconnected
            super().handle()

    def log_message(self, *_):
        pass


class MockChatServer(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def run_chat_server(respond):
    """Serve chat completions in a thread, and yield the server.

    `respond` maps a request to a `MockResponse`, or to None to drop the connection. A request is
    the JSON body, plus its `prompt` and its Authorization header as `key`. The server has a `url`,
    a list of the `requests` that it received, and a replaceable `respond`.
    """
    with MockChatServer(("127.0.0.1", 0), ChatRequestHandler) as server:
        server.respond = respond
        server.requests = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
