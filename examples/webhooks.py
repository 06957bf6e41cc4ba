"""A web service stores each webhook exactly once, while a pool of processes handles them.

python examples/webhooks.py 8080
curl -H 'Delivery-Id: 1' -d '{"customer": "alice"}' localhost:8080
"""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tidelog.client import connect, start_node


class Webhooks(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        # Senders retry. Their delivery id makes the retry a duplicate.
        receipt = bus.publish(
            "hooks", hook, id=self.headers["Delivery-Id"], subject=hook["customer"]
        )
        self.send_response(200 if receipt.duplicate else 201)
        self.end_headers()


def handle(event):
    print("handled", event.id, "for", event.subject)


with start_node(), connect() as bus:
    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Webhooks)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("listening on port", server.server_port, flush=True)
    bus.work("hooks", handle, consumer="handlers", processes=2)
