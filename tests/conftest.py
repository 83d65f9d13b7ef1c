import logging
import os

import pytest

from tests import libero_files
from tests import toy
from vlatrace_jax.system import compilation


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
  """Keeps the user's cache out of tests, but for LIBERO's downloaded files."""
  with pytest.MonkeyPatch.context() as patch:
    for variable, folder in libero_files.ROOTS.items():
      patch.setenv(variable, str(folder))
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:  # Workers share their programs.
      root = root.parent
    patch.setenv("VLATRACE_CACHE", str(root / "cache"))
    compilation.keep_programs()  # Many tests compile the same policy.
    yield


@pytest.fixture(autouse=True)
def _undo_what_commands_set():
  variables = dict(os.environ)
  yield
  os.environ.clear()
  os.environ.update(variables)
  log = logging.getLogger("vlatrace_jax")
  log.handlers, log.propagate = [], True
  log.setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
  """A step folder of a tiny random π0.5. Copy it before changing it."""
  return toy.write_checkpoint(tmp_path_factory.mktemp("step"))


@pytest.fixture(scope="session")
def policy(checkpoint):
  return toy.load_policy(checkpoint)
