"""Stand-ins on the loopback interface for a file server and Cloud Storage."""

import base64
import contextlib
import hashlib
from http import server
import json
import threading
from urllib import parse


class StandIn(server.ThreadingHTTPServer):
  """Serves `files` by path, and under `/storage/v1/` as one bucket.

  Attributes:
    sent: `(name, first byte)` of each download.
    most_bytes: After how many a download's connection drops.
    status: An error to answer everything with.
  """

  def __init__(self, files):
    super().__init__(("127.0.0.1", 0), _Handler)
    self.files, self.sent = files, []
    self.most_bytes = self.status = None
    self.url = f"http://127.0.0.1:{self.server_port}"


@contextlib.contextmanager
def serving(files):
  with StandIn(files) as stand_in:
    threading.Thread(target=stand_in.serve_forever, args=(0.01,)).start()
    try:
      yield stand_in
    finally:
      stand_in.shutdown()


class _Handler(server.BaseHTTPRequestHandler):
  def do_GET(self):
    address = parse.urlsplit(self.path)
    query = dict(parse.parse_qsl(address.query))
    in_bucket = address.path.startswith("/storage/v1/b/bucket/o")
    name = parse.unquote(
      address.path.removeprefix("/storage/v1/b/bucket/o")[1:]
    )
    if self.server.status:
      self._reply(self.server.status, b"")
    elif in_bucket and not name:
      self._reply(200, json.dumps(self._page(query)).encode())
    elif name not in self.server.files:
      self._reply(404, b"")
    elif in_bucket and "alt" not in query:
      self._reply(200, json.dumps(self._describe(name)).encode())
    else:
      first = int(self.headers.get("Range", "bytes=0-")[6:-1])
      self.server.sent.append((name, first))
      content = self.server.files[name][first:]
      self._reply(206 if first else 200, content, self.server.most_bytes)

  def _page(self, query):
    prefix, entries = query.get("prefix", ""), set()
    for name in self.server.files:
      if name.startswith(prefix):
        head, slash, _ = name[len(prefix) :].partition("/")
        entries.add(prefix + head + slash if "delimiter" in query else name)
    start = int(query.get("pageToken", 0))
    shown = sorted(entries)[start : start + 20]
    page = {
      "items": [self._describe(n) for n in shown if not n.endswith("/")],
      "prefixes": [n for n in shown if n.endswith("/")],
    }
    return page | (
      {"nextPageToken": str(start + 20)} if start + 20 < len(entries) else {}
    )

  def _describe(self, name):
    content = self.server.files[name]
    md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
    return {"name": name, "size": str(len(content)), "md5Hash": md5}

  def _reply(self, status, content, most_bytes=None):
    self.send_response(status)
    self.send_header("Content-Length", str(len(content)))
    self.end_headers()
    self.wfile.write(content[:most_bytes])

  def log_message(self, *_):
    pass
