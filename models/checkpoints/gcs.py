"""Copies objects of Google Cloud Storage into the cache.

Requests are anonymous until a bucket refuses one, since looking for credentials
is slow away from Google's machines. `STORAGE_EMULATOR_HOST` is honoured.
"""

import base64
import functools
import hashlib
import json
import logging
import os
import pathlib
import re
from typing import Any
from urllib import parse

import filelock
import requests

from vlatrace_jax import errors
from vlatrace_jax.system import files
from vlatrace_jax.system import transfer

_log = logging.getLogger(__name__)


def is_address(path: files.PathLike) -> bool:
  """Returns whether a path is a `gs://` address."""
  return os.fspath(path).startswith("gs://")


class Bucket:
  """One bucket. Paths inside it have no leading or trailing slash."""

  def __init__(self, name: str):
    self.name = name
    self._emulator = os.environ.get("STORAGE_EMULATOR_HOST", "").rstrip("/")
    server = self._emulator or "storage.googleapis.com"
    if "://" not in server:
      server = f"{'http' if self._emulator else 'https'}://{server}"
    self._objects_url = f"{server}/storage/v1/b/{name}/o"
    self._session = requests.Session()
    self._signed_in = False
    self._cache = files.cache_dir() / "gs" / name
    self._notes = files.cache_dir() / "gs-index" / name

  def children(self, folder: str) -> list[str]:
    """Returns the names of the objects and folders directly in a folder."""
    objects, folders = self._list(folder, delimiter="/")
    names = [item["name"] for item in objects] + folders
    return [name.rstrip("/").rpartition("/")[2] for name in names]

  def fetch_folder(self, folder: str, ending: str = "") -> pathlib.Path:
    """Copies a folder's objects that have an ending; returns the copy."""
    objects = [
      item
      for item in self._list(folder)[0]
      if item["name"].endswith(ending) and not item["name"].endswith("/")
    ]
    self._fetch(objects)
    local = self._local(folder)
    # Leftovers of an overwritten checkpoint must not pass for part of this one.
    wanted = {self._local(item["name"]) for item in objects}
    for file in local.rglob(f"*{ending}"):
      if file.is_file() and file not in wanted:
        file.unlink()
    return local

  def fetch_file(self, path: str) -> pathlib.Path:
    """Copies one object; returns the copy."""
    self._fetch([self._ask(f"/{parse.quote(path, safe='')}", path, {})])
    return self._local(path)

  def _local(self, path: str) -> pathlib.Path:
    if ".." in path.split("/") or path.startswith("/"):
      raise errors.UserError(
        f"gs://{self.name}/{path} cannot be a file's name."
      )
    return self._cache / path

  def _list(self, folder: str, **query: str) -> tuple[list[Any], list[str]]:
    objects, folders = [], []
    query["prefix"] = f"{folder}/" if folder else ""
    while True:
      page = self._ask("", folder, query)
      objects += [
        i for i in page.get("items", []) if i["name"] != query["prefix"]
      ]
      folders += page.get("prefixes", [])
      if not page.get("nextPageToken"):
        return objects, folders
      query["pageToken"] = page["nextPageToken"]

  def _ask(self, suffix: str, path: str, query: dict[str, str]) -> Any:
    """Asks the API, or repeats its last answer if it cannot be reached."""
    address = f"gs://{self.name}/{path}"
    note = self._note(json.dumps([self._objects_url, suffix, query]))
    try:
      reply = self._session.get(
        self._objects_url + suffix, params=query, timeout=transfer.TIMEOUT
      )
      if reply.status_code in (401, 403) and self._sign_in():
        return self._ask(suffix, path, query)
      reply.raise_for_status()
      answer = reply.json()
    except (requests.ConnectionError, requests.Timeout) as error:
      if not note.exists():
        raise errors.UserError(
          f"{address} cannot be reached ({type(error).__name__}). Copy it to "
          "this machine and pass the copy's path."
        ) from None
      _log.warning("%s cannot be reached; using the cached copy.", address)
      return json.loads(note.read_text())
    except requests.RequestException as error:
      status = getattr(error.response, "status_code", "no JSON")
      raise errors.UserError(
        f"{address} cannot be read (HTTP {status}). Check the address, and for "
        "a private bucket run `gcloud auth application-default login`."
      ) from None
    with self._lock():
      files.write_text(note, json.dumps(answer))
    return answer

  def _sign_in(self) -> bool:
    if self._signed_in or self._emulator:
      return False
    from google import auth
    from google.auth.transport import requests as auth_requests

    self._signed_in = True
    scope = "https://www.googleapis.com/auth/devstorage.read_only"
    try:
      credentials, _ = auth.default(scopes=[scope])
      credentials.refresh(auth_requests.Request())
    except auth.exceptions.GoogleAuthError:
      return False
    self._session = auth_requests.AuthorizedSession(credentials)
    return True

  def _fetch(self, objects: list[Any]) -> None:
    with self._lock():
      stale = [item for item in objects if not self._is_current(item)]
      left = sum(int(item["size"]) for item in stale)
      for item in stale:
        name, size = item["name"], int(item["size"])
        if item is stale[0] or size > 10**8:
          _log.info(
            "Fetching gs://%s/%s; %.2f GB to go.", self.name, name, left / 1e9
          )
        transfer.download(
          self._session,
          f"{self._objects_url}/{parse.quote(name, safe='')}?alt=media",
          self._local(name),
          size=size,
          is_right=functools.partial(_has_md5, item.get("md5Hash")),
        )
        files.write_text(self._note(name), _version(item))
        left -= size

  def _is_current(self, item: Any) -> bool:
    local, note = self._local(item["name"]), self._note(item["name"])
    return (
      local.is_file()
      and local.stat().st_size == int(item["size"])
      and note.exists()
      and note.read_text() == _version(item)
    )

  def _note(self, subject: str) -> pathlib.Path:
    return self._notes / hashlib.sha256(subject.encode()).hexdigest()

  def _lock(self) -> filelock.BaseFileLock:
    self._notes.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(self._notes / "lock")


def split(address: files.PathLike) -> tuple[Bucket, str]:
  """Returns the bucket of a `gs://` address, and the path inside it."""
  name, _, path = os.fspath(address).removeprefix("gs://").partition("/")
  if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name):
    raise errors.UserError(
      f"{address} names no bucket. Write gs://BUCKET/PATH."
    )
  return Bucket(name), path.strip("/")


def local_file(flag: str, path: files.PathLike) -> pathlib.Path:
  """Returns a file on this machine for a path or a `gs://` address."""
  if is_address(path):
    bucket, inside = split(path)
    return bucket.fetch_file(inside)
  file = files.user_path(flag, path)
  if not file.is_file():
    problem = (
      "is a folder; name the file" if file.is_dir() else "does not exist"
    )
    raise errors.UserError(f"{flag}={path} {problem}.")
  return file


def _version(item: Any) -> str:
  return json.dumps([item.get(k) for k in ("generation", "md5Hash", "crc32c")])


def _has_md5(expected: str | None, file: pathlib.Path) -> bool:
  if expected is None:  # An object uploaded in parts has none.
    return True
  with file.open("rb") as stream:
    found = hashlib.file_digest(
      stream, lambda: hashlib.md5(usedforsecurity=False)
    )
  return base64.b64encode(found.digest()).decode() == expected
