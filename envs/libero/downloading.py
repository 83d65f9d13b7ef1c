"""Fetches LIBERO's and robosuite's files from their makers, into the cache."""

from concurrent import futures
import hashlib
import json
import logging
import os
import pathlib
import subprocess
import sys
import threading
from urllib import parse
from urllib import request
import zipfile
import zlib

import filelock
import requests

from vlatrace_jax import errors
from vlatrace_jax.envs.libero import sources
from vlatrace_jax.system import files
from vlatrace_jax.system import transfer

_REPOSITORY = "Lifelong-Robot-Learning/LIBERO"
_ARCHIVE_URL = (
  f"https://github.com/{_REPOSITORY}/archive/{sources.LIBERO_COMMIT}.zip"
)
_FILES_URL = (
  f"https://raw.githubusercontent.com/{_REPOSITORY}/{sources.LIBERO_COMMIT}"
)
# GitHub limits anonymous requests, so only a small repair asks for each file.
_MOST_SINGLE_FILES = 20
_WHEEL_SHA256 = (
  "62587cd5888d9d3d813f3ffcc7017f6f77efa618952527a0b9bb139ffd0a3741"
)
_CONNECTIONS = 4

_log = logging.getLogger(__name__)


def download(
  libero_url: str | None = None, robosuite_url: str | None = None
) -> list[pathlib.Path]:
  """Fetches whichever pinned files the cache lacks, or holds altered.

  Args:
    libero_url: A mirror of the repository's files, or of its `.zip` archive. By
      default GitHub.
    robosuite_url: The address or path of robosuite's wheel; by default wherever
      pip is set up to find it.

  Returns:
    The two folders.
  """
  if libero_url is not None and not _is_web_address(libero_url):
    raise errors.UserError(
      f"{errors.option('libero_url')}={libero_url} is no http(s) address. A "
      "checkout needs no download; pass it to the other commands as "
      "--libero_root."
    )
  projects = (sources.LIBERO, sources.ROBOSUITE)
  files.make_folder("VLATRACE_CACHE", files.cache_dir())
  with filelock.FileLock(files.cache_dir() / "download.lock"):
    _fetch_libero(libero_url)
    _fetch_robosuite(robosuite_url)
  for project in projects:
    if os.environ.get(variable := f"{project.name.upper()}_ROOT"):
      _log.warning("%s is set; unset it to use the downloaded copy.", variable)
  return [project.download_folder for project in projects]


def _missing_or_altered(project: sources.Project) -> list[str]:
  missing, altered = project.audit(project.download_folder)
  return missing + altered


def _fetch_libero(mirror: str | None) -> None:
  if not (wanted := _missing_or_altered(sources.LIBERO)):
    return
  if mirror is None and len(wanted) > _MOST_SINGLE_FILES:
    _fetch_libero_archive(_ARCHIVE_URL, wanted)
  elif mirror and parse.urlsplit(mirror).path.endswith(".zip"):
    _fetch_libero_archive(mirror, wanted)
  else:
    _fetch_libero_files((mirror or _FILES_URL).rstrip("/"), wanted)


def _fetch_libero_archive(url: str, wanted: list[str]) -> None:
  """Takes files from an archive of the commit, and checks each of them.

  The archive itself has no fixed checksum, since GitHub may compress it anew.
  """
  project, file = sources.LIBERO, files.cache_dir() / "libero.zip"
  if not zipfile.is_zipfile(file):
    _log.info("LIBERO: fetching an archive of its repository.")
    with requests.Session() as session:
      transfer.download(
        session, url, file, size=None, is_right=zipfile.is_zipfile
      )
  try:
    with zipfile.ZipFile(file) as archive:
      # Everything lies in one folder, which is named after the commit.
      members = {name.partition("/")[2]: name for name in archive.namelist()}
      for path in wanted:
        with files.replacing(project.download_folder / path) as scratch:
          scratch.write_bytes(archive.read(members[f"{project.inner}/{path}"]))
          if sources.blob_id(scratch) != project.pins[path][0]:
            raise ValueError(f"{path} fails its checksum")
  except (KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
    file.unlink()
    reason = f"it lacks {error}" if isinstance(error, KeyError) else error
    raise errors.UserError(
      f"{transfer.without_secrets(url)} is not an archive of {project.release} "
      f"({reason}), and was discarded. Try again, or name a mirror as "
      f"{errors.option('libero_url')}."
    ) from None
  file.unlink()


def _fetch_libero_files(base_url: str, wanted: list[str]) -> None:
  project, local = sources.LIBERO, threading.local()

  def fetch(path: str) -> None:
    if not hasattr(local, "session"):
      local.session = requests.Session()
    blob, size = project.pins[path]
    transfer.download(
      local.session,
      f"{base_url}/{project.inner}/{parse.quote(path)}",
      project.download_folder / path,
      size=size,
      is_right=lambda file: sources.blob_id(file) == blob,
    )

  with futures.ThreadPoolExecutor(_CONNECTIONS) as pool:
    # On an error or Ctrl-C, `map` cancels what has not started.
    for done, _ in enumerate(pool.map(fetch, wanted)):
      if done % 50 == 0:
        left = sum(project.pins[path][1] for path in wanted[done:]) / 1e6
        _log.info("LIBERO: %d files, %.0f MB to go.", len(wanted) - done, left)


def _fetch_robosuite(url: str | None) -> None:
  if not (wanted := _missing_or_altered(sources.ROBOSUITE)):
    return
  url = url or _ask_pip()
  if _is_web_address(url):
    wheel = _download_wheel(url)
    _unpack(wheel, wanted)
    wheel.unlink()
  else:
    _unpack(_local_wheel(url), wanted)


def _download_wheel(url: str) -> pathlib.Path:
  wheel = files.cache_dir() / "robosuite.whl"
  if not _is_the_wheel(wheel):
    _log.info("robosuite: fetching its wheel, 194 MB.")
    with requests.Session() as session:
      transfer.download(session, url, wheel, size=None, is_right=_is_the_wheel)
  return wheel


def _local_wheel(url: str) -> pathlib.Path:
  if url.startswith("file:"):
    url = request.url2pathname(parse.urlsplit(url).path)
  wheel = files.user_path("robosuite_url", url)
  if not _is_the_wheel(wheel):
    raise errors.UserError(
      f"{wheel} is not the wheel of {sources.ROBOSUITE.release}."
    )
  return wheel


def _unpack(wheel: pathlib.Path, paths: list[str]) -> None:
  project = sources.ROBOSUITE
  with zipfile.ZipFile(wheel) as archive:
    for path in paths:
      with files.replacing(project.download_folder / path) as scratch:
        scratch.write_bytes(archive.read(f"{project.inner}/{path}"))


def _ask_pip() -> str:
  """Finds the wheel on the user's package index, without installing it."""
  wanted = f"robosuite=={sources.ROBOSUITE_VERSION}"
  options = (
    "--dry-run --no-deps --ignore-installed --only-binary=:all: -q --report=-"
  )
  done = subprocess.run(
    [sys.executable, "-m", "pip", "install", *options.split(), wanted],
    stdin=subprocess.DEVNULL,
    capture_output=True,
    text=True,
  )
  if done.returncode:
    reason = done.stderr.strip().rpartition("\n")[2]
    raise errors.UserError(
      f"pip cannot find {wanted} ({reason}). Get its wheel elsewhere, and pass "
      f"the file as {errors.option('robosuite_url')}."
    )
  return json.loads(done.stdout)["install"][0]["download_info"]["url"]


def _is_the_wheel(file: pathlib.Path) -> bool:
  if not file.is_file():
    return False
  with file.open("rb") as stream:
    return hashlib.file_digest(stream, "sha256").hexdigest() == _WHEEL_SHA256


def _is_web_address(url: str) -> bool:
  return url.startswith(("http://", "https://"))
