"""Copies objects of Google Cloud Storage into the cache.

Requests are anonymous until a bucket refuses one, since looking for credentials
is slow away from Google's machines. `STORAGE_EMULATOR_HOST` is honoured.

Every answer of the API is kept beside the files, so that a complete copy can be
used when the bucket is down.
"""

import base64
from collections.abc import Callable
import functools
import hashlib
import itertools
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

# These hold releases, which do not change. A complete copy is used without a
# request, as openpi does. A user's own bucket may gain steps or be overwritten.
_RELEASE_BUCKETS = (
  "openpi-assets",
  "big_vision",
  "vertex-model-garden-paligemma-us",
)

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
    self._index = files.cache_dir() / "gs-index" / name
    self._is_release = name in _RELEASE_BUCKETS

  def children(self, folder: str) -> list[str]:
    """Returns the names of the objects and folders directly in a folder."""
    objects, folders = self._list(folder, self._is_release, delimiter="/")
    names = [item["name"] for item in objects] + folders
    return [name.rstrip("/").rpartition("/")[2] for name in names]

  def fetch_folder(self, folder: str, ending: str = "") -> pathlib.Path:
    """Copies a folder's objects that have an ending; returns the copy."""

    def list_objects(prefer_cached: bool) -> list[Any]:
      return [
        item
        for item in self._list(folder, prefer_cached)[0]
        if item["name"].endswith(ending) and not item["name"].endswith("/")
      ]

    objects = self._fetch(list_objects)
    local = self.local_path(folder)
    # Leftovers of an overwritten checkpoint must not pass for part of this one.
    wanted = {self.local_path(item["name"]) for item in objects}
    for file in local.rglob(f"*{ending}"):
      if file.is_file() and file not in wanted:
        file.unlink()
    return local

  def fetch_file(self, path: str) -> pathlib.Path:
    """Copies one object; returns the copy."""
    suffix = f"/{parse.quote(path, safe='')}"
    self._fetch(
      lambda prefer_cached: [self._ask(suffix, path, {}, prefer_cached)]
    )
    return self.local_path(path)

  def local_path(self, path: str) -> pathlib.Path:
    """Returns where the copy of an object or a folder is, or would be."""
    if ".." in path.split("/") or path.startswith("/"):
      raise errors.UserError(
        f"gs://{self.name}/{path} cannot be a file's name."
      )
    return self._cache / path

  def _list(
    self, folder: str, prefer_cached: bool, **query: str
  ) -> tuple[list[Any], list[str]]:
    objects, folders = [], []
    query["prefix"] = f"{folder}/" if folder else ""
    while True:
      page = self._ask("", folder, query, prefer_cached)
      objects += [
        item
        for item in page.get("items", [])
        if item["name"] != query["prefix"]
      ]
      folders += page.get("prefixes", [])
      if not page.get("nextPageToken"):
        return objects, folders
      query["pageToken"] = page["nextPageToken"]

  def _ask(
    self, suffix: str, path: str, query: dict[str, str], prefer_cached: bool
  ) -> Any:
    """Returns the API's answer, or its last one if the bucket is down."""
    address = f"gs://{self.name}/{path}"
    record = self._record(json.dumps([self._objects_url, suffix, query]))
    cached = json.loads(record.read_text()) if record.exists() else {}
    # An empty listing is asked for again: the folder may exist by now.
    if prefer_cached and any(map(cached.get, ("name", "items", "prefixes"))):
      return cached
    for failures in itertools.count(1):
      try:
        answer = self._request(suffix, query)
        break
      except requests.RequestException as error:
        refused = isinstance(error, requests.HTTPError)
        if record.exists() and (transfer.is_busy(error) or not refused):
          _log.warning(
            "%s cannot be reached (%s); using the cached copy.",
            address,
            transfer.cause(error),
          )
          return cached
        if not transfer.wait_to_retry(error, failures, address):
          raise self._failure(address, error) from None
    with self._lock():
      files.write_text(record, json.dumps(answer))
    return answer

  def _request(self, suffix: str, query: dict[str, str]) -> Any:
    reply = self._session.get(
      self._objects_url + suffix, params=query, timeout=transfer.TIMEOUT
    )
    if reply.status_code in (401, 403) and self._sign_in():
      return self._request(suffix, query)
    reply.raise_for_status()
    return reply.json()

  def _failure(
    self, address: str, error: requests.RequestException
  ) -> errors.UserError:
    copy_it = "copy it to this machine and pass the copy's path"
    if transfer.is_busy(error):
      advice = transfer.busy_advice(error)
    elif error.response is None:
      advice = f"Check the network, or {copy_it}"
    elif error.response.status_code not in (401, 403):
      advice = "Check the address"
    elif self._is_release:
      advice = f"Its bucket is usually public. Try again later, or {copy_it}"
    else:
      advice = (
        "Check the address, and for a private bucket run `gcloud auth "
        "application-default login`"
      )
    return errors.UserError(
      f"{address} cannot be read ({transfer.cause(error)}). {advice}."
    )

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

  def _fetch(self, list_objects: Callable[[bool], list[Any]]) -> list[Any]:
    """Brings some objects' copies up to date, and returns the objects.

    Args:
      list_objects: Describes them, given whether an earlier answer will do.
    """
    if self._is_release:
      objects = list_objects(True)
      if all(map(self._is_current, objects)):
        return objects
    objects = list_objects(False)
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
          self.local_path(name),
          size=size,
          is_right=functools.partial(_has_md5, item.get("md5Hash")),
        )
        files.write_text(self._record(name), _version(item))
        left -= size
    return objects

  def _is_current(self, item: Any) -> bool:
    local, record = self.local_path(item["name"]), self._record(item["name"])
    return (
      local.is_file()
      and local.stat().st_size == int(item["size"])
      and record.exists()
      and record.read_text() == _version(item)
    )

  def _record(self, subject: str) -> pathlib.Path:
    """Returns the file that holds an answer, or the version of a copy."""
    return self._index / hashlib.sha256(subject.encode()).hexdigest()

  def _lock(self) -> filelock.BaseFileLock:
    self._index.mkdir(parents=True, exist_ok=True)
    return filelock.FileLock(self._index / "lock")


def split(address: files.PathLike) -> tuple[Bucket, str]:
  """Returns the bucket of a `gs://` address, and the path inside it."""
  name, _, path = os.fspath(address).removeprefix("gs://").partition("/")
  if not re.fullmatch(r"[a-z0-9][a-z0-9._-]*", name):
    raise errors.UserError(
      f"{address} names no bucket. Write gs://BUCKET/PATH."
    )
  return Bucket(name), path.strip("/")


def local_file(option: str, path: files.PathLike) -> pathlib.Path:
  """Returns a file on this machine for a path or a `gs://` address."""
  if is_address(path):
    bucket, inside = split(path)
    return bucket.fetch_file(inside)
  file = files.user_path(option, path)
  if not file.is_file():
    problem = (
      "is a folder; name the file" if file.is_dir() else "does not exist"
    )
    raise errors.UserError(f"{errors.option(option)}={path} {problem}.")
  return file


def _version(item: Any) -> str:
  fields = ("generation", "md5Hash", "crc32c")
  return json.dumps([item.get(field) for field in fields])


def _has_md5(expected: str | None, file: pathlib.Path) -> bool:
  if expected is None:  # An object uploaded in parts has none.
    return True
  with file.open("rb") as stream:
    found = hashlib.file_digest(
      stream, lambda: hashlib.md5(usedforsecurity=False)
    )
  return base64.b64encode(found.digest()).decode() == expected
