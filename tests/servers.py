"""Stand-ins on the loopback interface for files, Cloud Storage and the hub."""

import base64
import contextlib
import hashlib
from http import server
import json
import re
import threading
from urllib import parse

_COMMIT = "c" * 40
_PAGE_SIZE = 20


class StandIn(server.ThreadingHTTPServer):
  """Serves `files` by path, as a file server, a bucket and Hugging Face would.

  The bucket `bucket` holds all of them. Any other bucket, and a hub repository,
  holds those under `gs://BUCKET/` or `OWNER/NAME/`.

  Attributes:
    asked: The path of each request.
    sent: `(name, first byte)` of each download.
    most_bytes: After how many a download's connection drops.
    status: An error to answer everything with.
    errors: `(status, headers)` to answer the next requests with, in turn.
  """

  def __init__(self, files):
    super().__init__(("127.0.0.1", 0), _Handler)
    self.files, self.sent = files, []
    self.asked, self.errors = [], []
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
    path = parse.unquote(address.path)[1:]
    self.server.asked.append(path)
    if self.server.errors:
      status, headers = self.server.errors.pop(0)
      self._reply(status, b"", headers=headers)
    elif self.server.status:
      self._reply(self.server.status, b"")
    elif match := re.fullmatch(r"storage/v1/b/([^/]+)/o/?(.*)", path):
      self._bucket(match[1], match[2], query)
    elif match := re.match(
      r"api/(?:models|datasets)/([^/]+/[^/]+)/?(\w*)", path
    ):
      self._repository(match[1], match[2])
    elif match := re.fullmatch(
      r"(?:datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)", path
    ):
      self._file(f"{match[1]}/{match[2]}")
    else:
      self._file(path)

  do_HEAD = do_GET

  def _under(self, prefix):
    return {
      name.removeprefix(prefix): content
      for name, content in self.server.files.items()
      if name.startswith(prefix)
    }

  def _bucket(self, bucket, name, query):
    prefix = "" if bucket == "bucket" else f"gs://{bucket}/"
    objects = self._under(prefix)
    if not name:
      self._json(_page(objects, query))
    elif name in objects and "alt" not in query:
      self._json(_describe(name, objects[name]))
    else:
      self._file(prefix + name)

  def _repository(self, repository, request):
    held = self._under(f"{repository}/")
    if not held:
      self._reply(404, b"", headers={"X-Error-Code": "RepoNotFound"})
    elif request == "tree":
      self._json(
        [
          {"type": "file", "path": name, "size": len(data), "oid": _sha(data)}
          for name, data in held.items()
        ]
      )
    else:
      siblings = [{"rfilename": name} for name in held]
      self._json({"id": repository, "sha": _COMMIT, "siblings": siblings})

  def _file(self, name):
    headers = {"X-Repo-Commit": _COMMIT}
    if name not in self.server.files:
      self._reply(404, b"", headers=headers | {"X-Error-Code": "EntryNotFound"})
      return
    first = int(self.headers.get("Range", "bytes=0-")[6:-1])
    if self.command == "GET":
      self.server.sent.append((name, first))
    content = self.server.files[name]
    self._reply(
      206 if first else 200,
      content[first:],
      most_bytes=self.server.most_bytes,
      headers=headers | {"ETag": f'"{_sha(content)}"'},
    )

  def _json(self, answer):
    self._reply(200, json.dumps(answer).encode())

  def _reply(self, status, content, most_bytes=None, headers=None):
    self.send_response(status)
    self.send_header("Content-Length", str(len(content)))
    for name, value in (headers or {}).items():
      self.send_header(name, value)
    self.end_headers()
    if self.command == "GET":
      self.wfile.write(content[:most_bytes])

  def log_message(self, *_):
    pass


def _page(objects, query):
  prefix, entries = query.get("prefix", ""), set()
  for name in objects:
    if name.startswith(prefix):
      head, slash, _ = name[len(prefix) :].partition("/")
      entries.add(prefix + head + slash if "delimiter" in query else name)
  start = int(query.get("pageToken", 0))
  shown = sorted(entries)[start : start + _PAGE_SIZE]
  page = {
    "items": [
      _describe(name, objects[name]) for name in shown if name in objects
    ],
    "prefixes": [name for name in shown if name.endswith("/")],
  }
  if start + _PAGE_SIZE < len(entries):
    page["nextPageToken"] = str(start + _PAGE_SIZE)
  return page


def _describe(name, content):
  md5 = base64.b64encode(hashlib.md5(content).digest()).decode()
  return {"name": name, "size": str(len(content)), "md5Hash": md5}


def _sha(content):
  return hashlib.sha1(content).hexdigest()
