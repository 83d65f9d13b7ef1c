"""Downloads that resume when cut off, and publish only checked files."""

from collections.abc import Callable
import logging
import pathlib
import time

import requests

from vlatrace_jax import errors

TIMEOUT = (15, 60)  # Seconds to connect, and between bytes.

_FRUITLESS_TRIES = 4
_FIRST_PAUSE = 0.5
_BUSY = (408, 429, 500, 502, 503, 504)


def download(
  session: requests.Session,
  url: str,
  target: pathlib.Path,
  *,
  size: int | None,
  is_right: Callable[[pathlib.Path], bool],
) -> None:
  """Fetches a file, continuing from what an earlier attempt left.

  Args:
    session: Holds connections and credentials.
    url: Where from.
    target: Where to. The caller must be its only writer.
    size: Its length in bytes, if known.
    is_right: Tests a whole download against its checksum.
  """
  partial = target.with_name(f".{target.name}.partial")
  partial.parent.mkdir(parents=True, exist_ok=True)
  partial.touch()
  # Bytes from an earlier run may be of another version, so try once afresh.
  for _ in range(2 if partial.stat().st_size else 1):
    _complete(session, url, partial, size)
    if size in (None, partial.stat().st_size) and is_right(partial):
      partial.replace(target)
      return
    partial.write_bytes(b"")
  partial.unlink()
  raise errors.UserError(
    f"What came from {without_secrets(url)} fails its checksum, and was "
    "discarded. A proxy may be answering in its place; try another network."
  )


def without_secrets(url: str) -> str:
  """Returns an address without its password or query, for messages."""
  scheme, _, rest = url.partition("?")[0].partition("://")
  place, slash, path = rest.partition("/")
  return f"{scheme}://{place.rpartition('@')[2]}{slash}{path}"


def _complete(
  session: requests.Session, url: str, partial: pathlib.Path, size: int | None
) -> None:
  fruitless, furthest = 0, partial.stat().st_size
  while size is None or partial.stat().st_size < size:
    try:
      _append(session, url, partial)
      return
    except requests.RequestException as error:
      have = partial.stat().st_size
      fruitless = 0 if have > furthest else fruitless + 1
      furthest = max(furthest, have)
      status = getattr(error.response, "status_code", None)
      refused = isinstance(error, requests.HTTPError) and status not in _BUSY
      if refused or fruitless >= _FRUITLESS_TRIES:
        reason = f"HTTP {status}" if status else type(error).__name__
        raise errors.UserError(
          f"Could not download {without_secrets(url)} ({reason}). Check the "
          "network and run the same command again; it continues from here."
        ) from None
      logging.getLogger(__name__).debug("Retrying after %s", error)
      time.sleep(_FIRST_PAUSE * (2**fruitless - 1))


def _append(session: requests.Session, url: str, partial: pathlib.Path) -> None:
  have = partial.stat().st_size
  # A range would count compressed bytes.
  headers = {"Accept-Encoding": "identity"}
  if have:
    headers["Range"] = f"bytes={have}-"
  with session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
    if reply.status_code == requests.codes.range_not_satisfiable:
      return
    reply.raise_for_status()
    resumed = reply.status_code == requests.codes.partial_content
    with partial.open("ab" if resumed else "wb") as stream:
      for block in reply.iter_content(2**16):
        stream.write(block)
