import gc
import logging
import os
import pathlib

import jax
import pytest

from tests import libero_files
from tests import toy
from vlatrace_jax.system import compilation
from vlatrace_jax.system import variables

# Half of Linux's default `vm.max_map_count`, at which XLA ends the process.
_MOST_MEMORY_MAPS = 32_000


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


@pytest.fixture(scope="module", autouse=True)
def _unload_programs_when_many():
  """Makes room, since each compiled program holds up to hundreds of maps."""
  yield
  maps = pathlib.Path("/proc/self/maps")
  if maps.exists() and maps.read_bytes().count(b"\n") > _MOST_MEMORY_MAPS:
    jax.clear_caches()
    gc.collect()


@pytest.fixture(autouse=True)
def _undo_what_commands_set():
  with variables.restored():
    yield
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
