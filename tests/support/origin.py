import itertools
import json
import socketserver
import ssl
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

from tests.support.processes import find_program


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


class Origin:
    """A scripted HTTP server. Each request runs the next of `steps`, and the last step repeats."""

    def __init__(self, *steps, tls=None):
        self.steps = list(steps)
        self.requests = []
        self.connections = 0
        self.closing = threading.Event()
        origin = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def setup(self):
                origin.connections += 1
                super().setup()

            def handle(self):
                with suppress(ConnectionError):  # A client may reset an idle connection.
                    super().handle()

            def run_step(self):
                self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
                origin.requests.append({"path": self.path, "headers": self.headers, "body": self.body})
                self.origin = origin
                with suppress(ConnectionError):
                    (origin.steps.pop(0) if len(origin.steps) > 1 else origin.steps[0])(self)

            do_GET = do_HEAD = do_PUT = do_POST = do_PATCH = do_DELETE = do_CONNECT = run_step

            def log_message(self, *arguments):
                pass

        self._server = Server(("127.0.0.1", 0), Handler)
        self.port = self._server.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
            self.url = f"https://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()


def create_tls_context(directory):
    """Return a server context with a self-signed certificate for 127.0.0.1, which is `ca.pem` in `directory`."""
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=origin -addext subjectAltName=IP:127.0.0.1"
    command = [find_program("openssl", "your system's openssl package"), *request.split()]
    subprocess.run([*command, "-keyout", "key.pem", "-out", "ca.pem"], cwd=directory, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "ca.pem", directory / "key.pem")
    return context


def reply(status=200, body=b"", headers=None):
    def step(request):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        _send_headers(request, status, {"Content-Length": len(data), **(headers or {})})
        request.wfile.write(data)

    return step


def serve(data, *, cut_after=None, ranges=True, stall=False, pause=0):
    """Serve `data` or the requested range. After `cut_after` bytes, disconnect or, with `stall`, block."""

    def step(request):
        range_header = request.headers.get("range") if ranges else None
        start, end = parse_range(range_header, len(data)) if range_header else (0, len(data))
        range_headers = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"} if range_header else {}
        _send_headers(request, 206 if range_header else 200, {"Content-Length": end - start, **range_headers})
        body = data[start:end][:cut_after]
        for chunk in [body[n : n + 1] for n in range(len(body))] if pause else [body]:
            request.wfile.write(chunk)
            request.origin.closing.wait(pause or 0.02)
        if stall:
            request.origin.closing.wait()
        request.close_connection = cut_after is not None

    return step


def parse_range(range_header, size):
    """Return the start and the exclusive end of a Range header."""
    first, _, last = range_header.removeprefix("bytes=").partition("-")
    if not last:
        return int(first), size
    return int(first), int(last) + 1


def serve_slowly(data, *, until=lambda: False, headers=None):
    """Serve `data` 500 bytes at a time until `until()` is true, and then send the remainder."""

    def step(request):
        _send_headers(request, 200, {"Content-Length": len(data), "Accept-Ranges": "bytes", **(headers or {})})
        sent_bytes = 0
        while sent_bytes < len(data) and not until() and not request.origin.closing.wait(0.005):
            request.wfile.write(data[sent_bytes : sent_bytes + 500])
            sent_bytes += 500
        request.wfile.write(data[sent_bytes:])

    return step


def create_countdown(calls):
    """Return a predicate that is false for its first `calls` calls."""
    counter = itertools.count()
    return lambda: next(counter) >= calls


def stall_response(request):
    request.origin.closing.wait()


def hang_up(request):
    request.close_connection = True


def endless(request):
    _send_headers(request, 200, {"Connection": "close"})
    while not request.origin.closing.is_set():
        request.wfile.write(bytes(65536))


def _send_headers(request, status, headers):
    request.send_response(status)
    for name, value in headers.items():
        request.send_header(name, str(value))
    request.end_headers()
