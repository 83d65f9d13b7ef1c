"""Keeps compiled programs between runs, and counts compilations."""

import contextlib
import functools
import importlib
import logging
import pathlib
import zlib

import jax

from vlatrace_jax import errors
from vlatrace_jax.system import files

# Programs that are older than this file have been found whole.
_LAST_CHECK = ".vlatrace-checked"
# JAX ends a name with a SHA-256. The folder may hold other files of the user's.
_PROGRAMS = f"*-{'[0-9a-f]' * 64}-cache"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
# JAX reports this for each program, even one that it reads from the cache.
_COMPILE_EVENT = "/jax/core/compile/backend_compile_duration"

_log = logging.getLogger(__name__)
_compilations = 0


def keep_programs() -> None:
  """Turns on JAX's persistent cache, unless the user has placed it already."""
  if placed := jax.config.values["jax_compilation_cache_dir"]:
    _drop_damaged_programs(pathlib.Path(placed))
    return
  folder = files.cache_dir() / "programs"
  try:
    files.make_folder("VLATRACE_CACHE", folder)
  except (errors.UserError, OSError) as error:
    _log.warning("Programs will not be kept: %s", error)
    return
  _drop_damaged_programs(folder)
  jax.config.update("jax_compilation_cache_dir", str(folder))
  jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def count() -> int:
  """Returns a number that grows whenever JAX compiles or loads a program."""
  _start_counting()
  return _compilations


@functools.cache
def _start_counting() -> None:
  def note(event: str, duration_secs: float, **_: str | int) -> None:
    global _compilations
    _compilations += event == _COMPILE_EVENT

  jax.monitoring.register_event_duration_secs_listener(note)


def _drop_damaged_programs(folder: pathlib.Path) -> None:
  """Deletes what a kill or a full disk cut short, which JAX never replaces."""
  if not folder.is_dir():  # It is new, or in a bucket.
    return
  last_check = folder / _LAST_CHECK
  # In a cache that cannot be changed, JAX warns of each damaged program itself.
  with contextlib.suppress(OSError), files.replacing(last_check) as this_check:
    this_check.touch()  # The file system's clock may not be this machine's.
    since = last_check.stat().st_mtime_ns if last_check.exists() else 0
    for file in folder.glob(_PROGRAMS):
      if file.stat().st_ctime_ns >= since and not _is_whole(file.read_bytes()):
        file.unlink(missing_ok=True)
        _log.warning("%s was damaged, and will be compiled again.", file)


def _is_whole(content: bytes) -> bool:
  """Returns whether a program can be decompressed, as JAX would do it."""
  if not content.startswith(_ZSTD_MAGIC):
    try:
      return bool(zlib.decompress(content))
    except zlib.error:
      return False
  for name in ("compression.zstd", "zstandard"):
    with contextlib.suppress(ImportError):
      zstd = importlib.import_module(name)
      try:
        return bool(zstd.decompress(content))
      except zstd.ZstdError:
        return False
  return True  # Another installation wrote it, and this one never reads it.
