"""A disk that fills up under a journal."""

import contextlib
import errno
import os
from unittest import mock


def refuse(*_):
  raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@contextlib.contextmanager
def filling_up(after):
  """Takes some more bytes of appends, and then fails them as a disk would."""
  room, write = after, os.write

  def write_what_fits(file, content):
    nonlocal room
    if not isinstance(content, memoryview):  # Not `files.append`.
      return write(file, content)
    if not room:
      refuse()
    written = write(file, content[:room])
    room -= written
    return written

  with mock.patch.object(os, "write", write_what_fits):
    yield
