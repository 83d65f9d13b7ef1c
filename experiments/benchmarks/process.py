"""Runs a measurement in a process of its own, and reads that one's memory."""

from concurrent import futures
import multiprocessing
import pathlib
from typing import Any

from vlatrace_jax import errors

_STATUS = pathlib.Path("/proc/self/status")


def run_fresh(function: Any, *arguments: Any) -> Any:
  """Returns what a function returns in a new interpreter."""
  if not _STATUS.exists():
    raise errors.UserError("This benchmark reads memory from Linux's /proc.")
  with futures.ProcessPoolExecutor(
    1, multiprocessing.get_context("spawn")
  ) as pool:
    try:
      return pool.submit(function, *arguments).result()
    except futures.BrokenExecutor:
      raise errors.UserError(
        "The benchmark was killed. `vlatrace benchmark --help` says how much "
        "memory it needs."
      ) from None


def peak_bytes() -> int:
  """Returns this process's most resident memory so far."""
  # Not `ru_maxrss`, which a child inherits from its parent.
  return 1024 * int(_STATUS.read_text().partition("VmHWM:")[2].split()[0])
