"""Changes environment variables for a while, safely beside XLA's threads."""

from collections.abc import Iterator
import contextlib
import os


@contextlib.contextmanager
def restored() -> Iterator[None]:
  """Undoes the block's changes to `os.environ`, and touches nothing else.

  `mock.patch.dict` would clear the environment and rebuild it. That crashes any
  thread that is reading it, as XLA's do when they first run a program.
  """
  before = dict(os.environ)
  try:
    yield
  finally:
    for name in os.environ.keys() - before.keys():
      del os.environ[name]
    os.environ.update(before.items() - os.environ.items())
