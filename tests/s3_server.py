"""moto's S3 server on loopback, behind a layer that logs requests and fails those that it is told to."""

import json
import logging
import re
import subprocess
import sys
import threading
import urllib.request

SECRET = "wJalr-not-a-real-secret-K7MDENG"
KEY_ID = "AKIANOTAREALKEYID0000"


class S3Server:
    def __init__(self):
        self._process = subprocess.Popen(
            [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self.endpoint = f"http://127.0.0.1:{int(self._process.stdout.readline())}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
        }

    def _tell(self, command, **arguments):
        request = urllib.request.Request(f"{self.endpoint}/_{command}", json.dumps(arguments).encode())
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
            return json.load(answer)

    def put(self, bucket, objects):
        self._tell("put", bucket=bucket, objects={key: data.hex() for key, data in objects.items()})

    def objects(self, bucket):
        return {key: bytes.fromhex(data) for key, data in self._tell("objects", bucket=bucket).items()}

    def fail(self, pattern=None, how="SlowDown", every=1, after=0):
        """Requests whose `METHOD /path?query` matches. Returns how many the last such order failed."""
        return self._tell("fail", pattern=pattern, how=how, every=every, after=after)

    def take_log(self):
        """Each request's `METHOD /path?query`, with the bytes sent back."""
        return self._tell("take_log")

    def close(self):
        self._process.stdin.close()
        self._process.wait()


class Faulty:
    def __init__(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.moto_server.werkzeug_app import create_backend_app
        from moto.s3.models import s3_backends

        self._app = create_backend_app("s3")
        self._store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._lock = threading.Lock()
        self._log, self._failed = [], 0
        self.fail(None, "", 1, 0)

    def put(self, bucket, objects):
        if bucket not in self._store.buckets:
            self._store.create_bucket(bucket, "us-east-1")
        for key, data in objects.items():
            self._store.put_object(bucket, key, bytes.fromhex(data))

    def objects(self, bucket):
        return {name: key.value.hex() for name, key in self._store.get_bucket(bucket).keys.items()}

    def fail(self, pattern, how, every, after):
        self._pattern, self._how, self._every, self._matches = pattern, how, every, -after
        failed, self._failed = self._failed, 0
        return failed

    def take_log(self):
        log, self._log = self._log, []
        return log

    def _fault_for(self, line):
        if self._pattern and re.search(self._pattern, line):
            self._matches += 1
            if self._matches > 0 and self._matches % self._every == 0:
                self._failed += 1
                return self._how
        return None

    def __call__(self, environ, start_response):
        from werkzeug import Request, Response

        request = Request(environ)
        line = f"{request.method} {request.full_path}"
        with self._lock:
            if request.path.startswith("/_"):
                response = Response(
                    json.dumps(getattr(self, request.path[2:])(**json.loads(request.get_data())))
                )
            elif (fault := self._fault_for(line)) in (None, "cut"):
                response = Response.from_app(self._app, environ, buffered=True)
                self._log.append((line, len(response.data)))
                if fault:
                    response.response = [response.data[: len(response.data) // 2]]
            else:
                request.get_data()
                body = f"<Error><Code>{fault}</Code><Message>{fault} for {KEY_ID}</Message></Error>"
                response = Response(body, 403 if fault == "AccessDenied" else 503)
        return response(environ, start_response)


if __name__ == "__main__":
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
    server = make_server("127.0.0.1", 0, Faulty(), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()
