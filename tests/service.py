"""An HTTP service on loopback that counts requests, is slow, limits its rate and fails. It also speaks OpenAI's API."""

import contextlib
import json
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from helpers import wait_until


class Service(ThreadingHTTPServer):
    """`GET /7` answers 49. A test sets the attributes, which take the number and which request for it this is."""

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.seconds = lambda x: 0.02
        self.refusal = lambda x, attempt: None
        """A status, and headers."""
        self.limit = None
        """Requests in any second. Beyond it, the answer is 429."""
        self.holds_until_in_flight = 0
        self.requests, self.answered, self.arrivals, self.limited = Counter(), [], [], 0
        """`answered` has the number and the time of each that got a 200."""
        self.in_flight = self.most_in_flight = 0
        self.lock, self._admitted = threading.Lock(), deque()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"

    @property
    def paid(self):
        return Counter(x for x, _ in list(self.answered))

    def handle_error(self, *_):
        """Clients get killed."""

    def serve(self, x):
        with self.lock:
            now = time.monotonic()
            self.requests[x] += 1
            self.arrivals.append(now)
            while self._admitted and self._admitted[0] < now - 1:
                self._admitted.popleft()
            if self.limit and len(self._admitted) >= self.limit:
                self.limited += 1
                return 429, {"Retry-After": "1"}
            self._admitted.append(now)
            refusal = self.refusal(x, self.requests[x])
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        wait_until(lambda: self.most_in_flight >= self.holds_until_in_flight)
        time.sleep(self.seconds(x))
        with self.lock:
            self.in_flight -= 1
            if not refusal:
                self.answered.append((x, time.monotonic()))
        return refusal or (200, {})


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        x = int(self.path[1:])
        self.reply(*self.server.serve(x), x * x)

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        answer = str(int(prompt) ** 2) if prompt.isdigit() else ("negative", "positive")["good" in prompt]
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
        self.reply(*self.server.serve(int(prompt) if prompt.isdigit() else prompt), {"choices": [choice]})

    def reply(self, status, headers, value):
        body = json.dumps(value if status == 200 else {"error": {"message": "not now"}}).encode()
        self.send_response(status)
        for name, text in {
            **headers,
            "Content-Type": "application/json",
            "Content-Length": len(body),
        }.items():
            self.send_header(name, str(text))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    with Service() as service:
        threading.Thread(target=service.serve_forever, args=[0.01]).start()
        try:
            yield service
        finally:
            service.shutdown()
