"""Downloads that resume when cut off, and publish only checked files."""

from collections.abc import Callable
import logging
import pathlib
import time

import requests
import urllib3

from vlatrace_jax import errors

TIMEOUT = (15, 60)  # Seconds to connect, and between bytes.

_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
# A busy server recovers within minutes. A missing network does not, so the user
# should hear of it soon.
_TRIES_WHEN_BUSY, _TRIES_WHEN_UNREACHABLE = 8, 4
_FIRST_PAUSE = 1.0  # Seconds. It doubles with each failure.
_LONGEST_PAUSE = 600

_log = logging.getLogger(__name__)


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
  # Bytes from an earlier run may be of another version of the file. If they
  # spoil the checksum, a second attempt starts from nothing.
  attempts = 2 if partial.stat().st_size else 1
  for _ in range(attempts):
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
  authority, slash, path = rest.partition("/")
  return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


def is_busy(error: requests.RequestException) -> bool:
  """Returns whether a server is overloaded or is limiting our requests."""
  reply = error.response
  return reply is not None and (
    # GitHub also limits requests with a 403 that says when to come back.
    reply.status_code in _BUSY_STATUSES or "Retry-After" in reply.headers
  )


def wait_to_retry(
  error: requests.RequestException, failures: int, what: str
) -> bool:
  """Sleeps before another try, or returns False if none is worth making.

  Args:
    error: How the last try failed.
    failures: How many tries in a row have brought nothing.
    what: What was asked for, for the log.
  """
  if is_busy(error):
    most_tries = _TRIES_WHEN_BUSY
  elif isinstance(error, requests.HTTPError):
    return False
  else:
    most_tries = _TRIES_WHEN_UNREACHABLE
  backoff = _FIRST_PAUSE * 2 ** (failures - 1) if failures else 0
  pause = max(backoff, _retry_after(error))
  if failures >= most_tries or pause > _LONGEST_PAUSE:
    return False
  if pause:
    _log.info("%s: %s. Trying again in %.0f s.", what, cause(error), pause)
    time.sleep(pause)
  return True


def cause(error: requests.RequestException) -> str:
  """Names a failure, without the address, which may hold a password."""
  if error.response is None:
    return type(error).__name__
  return f"HTTP {error.response.status_code}"


def busy_advice(error: requests.RequestException) -> str:
  """Says when to come back to a busy server."""
  minutes = round(_retry_after(error) / 60)
  when = f"in {minutes} minutes" if minutes > 1 else "later"
  return f"The server is busy or limits requests. Run the command again {when}"


def _retry_after(error: requests.RequestException) -> float:
  """Returns the seconds that a server asked us to wait, or 0."""
  if error.response is None or "Retry-After" not in error.response.headers:
    return 0
  try:
    header = error.response.headers["Retry-After"]
    return urllib3.Retry().parse_retry_after(header)
  except urllib3.exceptions.InvalidHeader:
    return 0


def _complete(
  session: requests.Session, url: str, partial: pathlib.Path, size: int | None
) -> None:
  """Fetches the rest of a file. Only tries that add no bytes count as lost."""
  failures, most_bytes = 0, partial.stat().st_size
  while size is None or partial.stat().st_size < size:
    try:
      _append(session, url, partial)
      return
    except requests.RequestException as error:
      received = partial.stat().st_size
      failures = 0 if received > most_bytes else failures + 1
      most_bytes = max(most_bytes, received)
      if not wait_to_retry(error, failures, without_secrets(url)):
        advice = "Check the address and the network, and run the command again"
        if is_busy(error):
          advice = busy_advice(error)
        raise errors.UserError(
          f"Could not download {without_secrets(url)} ({cause(error)}). "
          f"{advice}; it continues from here."
        ) from None


def _append(session: requests.Session, url: str, partial: pathlib.Path) -> None:
  received = partial.stat().st_size
  # With compression, a range would count the compressed bytes.
  headers = {"Accept-Encoding": "identity"}
  if received:
    headers["Range"] = f"bytes={received}-"
  with session.get(url, headers=headers, stream=True, timeout=TIMEOUT) as reply:
    if reply.status_code == requests.codes.range_not_satisfiable:
      return
    reply.raise_for_status()
    resumed = reply.status_code == requests.codes.partial_content
    with partial.open("ab" if resumed else "wb") as stream:
      for block in reply.iter_content(2**16):
        stream.write(block)
