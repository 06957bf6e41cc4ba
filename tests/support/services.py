"""`tidelog http`, as a process to send requests to."""

import json
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection

from prometheus_client.parser import text_string_to_metric_families

from support import TIDELOG

STREAM = {"Accept": "text/event-stream"}


class Service:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    @contextmanager
    def open(self, method, path, body=None, headers=None):
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=30)) as connection:
            connection.request(method, path, body, headers or {})
            yield connection.getresponse()

    def request(self, *request):
        """The status, and the body: parsed, if it is JSON."""
        with self.open(*request) as reply:
            body = reply.read()
            is_json = reply.headers["Content-Type"] == "application/json"
            return reply.status, json.loads(body) if is_json else body.decode()

    def get(self, path, headers=None):
        return self.request("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.request("POST", path, body, headers)


@contextmanager
def serving(node, *flags, descriptors=None):
    command = [TIDELOG, "http", "--listen", "127.0.0.1:0", "--dir", node.dir, *flags]
    if descriptors:
        command = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh", *command]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield Service(int(process.stderr.readline().rpartition(":")[2]))
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)


def next_block(stream):
    """The fields of a server-sent event. A comment is under "", and the end has no fields."""
    lines = iter(lambda: stream.readline().decode().rstrip("\n"), "")
    return dict(line.split(": ", 1) for line in lines)


def next_event(stream):
    while "data" not in (block := next_block(stream)):
        assert block
    return block["id"], json.loads(block["data"])["data"]


def samples(web):
    families = text_string_to_metric_families(web.get("/metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
