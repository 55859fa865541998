"""A stand-in for a judge's endpoint, on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from draftgate.evaluation.judge import Judge


@pytest.fixture
def judge():
    """Makes a judge whose endpoint answers with `reply(answer)`: text, or an HTTP status."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            assert (self.path, self.headers["Authorization"]) == (
                "/v1/chat/completions",
                "Bearer key",
            )
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = server.reply(json.loads(request["messages"][-1]["content"])["answer"])
            self.send_response(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": reply}}]}).encode())

    def make(reply):
        server.reply = reply
        return Judge(f"http://127.0.0.1:{server.server_port}/v1", "judge", "key", waits=(0, 0))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield make
        server.shutdown()
