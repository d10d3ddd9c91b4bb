"""A real server in a process of its own, and a plain client for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.helpers import command_line, wait_for


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Running:
    process: subprocess.Popen
    log_file: Path
    port: int = 0
    log: str = ""  # once it has ended

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, path, body=None, headers=(), method=None):
        content = body if body is None or not isinstance(body, dict | list) else json.dumps(body).encode()
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, content, dict(headers))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def __call__(self, path, **body):
        reply = self.send(path, body or None)
        assert reply.status == 200, reply.body
        return reply.json

    def refuses(self, path, body, status, *words, headers=()):
        reply = self.send(path, body, headers)
        error = reply.json["error"] if reply.status != 200 else reply.body
        message = error["message"] if isinstance(error, dict) else error
        assert reply.status == status and all(word in message for word in words), (reply.status, message)
        return reply

    def begin(self, path, body, sent=None):
        """A connection on which a request, or the start of its body, has been sent."""
        content = json.dumps(body).encode()
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(content)}\r\n\r\n"
        connection.sendall(head.encode() + content[:sent])
        return connection

    def metric(self, name):
        families = text_string_to_metric_families(self.send("/metrics").body.decode())
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)


def is_closed(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def reply_on(connection):
    with closing(connection), closing(http.client.HTTPResponse(connection)) as response:
        response.begin()
        return Reply(response.status, response.headers, response.read())


@contextmanager
def serving(flags, cwd=None, command=None, **variables):
    arguments = command_line(f"serve --port 0 --device cpu {flags}")
    with tempfile.NamedTemporaryFile() as log:
        streams = {"stdout": log, "stderr": log}
        arguments = [*command, *arguments[2:]] if command else arguments
        with subprocess.Popen(arguments, cwd=cwd, env=os.environ | variables, **streams) as process:
            running = Running(process, Path(log.name))
            try:
                wait_for(lambda: "Serving" in running.log_file.read_text() or process.poll() is not None, pause=0.02)
                assert process.poll() is None, running.log_file.read_text()
                running.port = int(re.search(r"Serving .*:(\d+)\n", running.log_file.read_text())[1])
                yield running
                process.terminate()
                assert process.wait(60) == 0
            finally:
                process.kill()
                running.log = running.log_file.read_text()
