"""Serves a mock of W&B on localhost, which answers enough for a login and a run."""

import gzip
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VIEWER = {"id": "1", "entity": "me", "username": "me", "email": "me@example.com", "flags": "{}", "teams": {"edges": []}}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        self.server.requests.append((self.path, self.headers.get("Authorization"), body))
        answer = {"data": graphql(json.loads(body))} if self.path == "/graphql" else {}
        text = json.dumps(answer).encode()
        self.send_response(200 if self.path.startswith("/") else 403)  # as a proxy it passes nothing on
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_PUT = do_CONNECT = do_POST

    def log_message(self, *_):
        pass


def graphql(request):
    query = request["query"]
    variables = request.get("variables") or {}
    if "upsertBucket" in query:
        project = {"id": "1", "name": variables.get("project") or "tests", "entity": {"id": "1", "name": "me"}}
        bucket = {"id": "1", "name": variables.get("name"), "displayName": "run", "project": project}
        return {"upsertBucket": {"bucket": bucket, "inserted": True}}
    if "createRunFiles" in query:
        return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
    if "viewer" in query:
        return {"viewer": VIEWER}
    return {}


@contextmanager
def serve_wandb():
    """Yields a server with its `url`, and its `requests` so far as (path, credentials, body)."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests = []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
