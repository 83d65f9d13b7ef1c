"""Does the work on a batch's images on every core, off the calling thread.

Pillow, NumPy and XLA release the GIL while they work on an image.
"""

from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, TypeVar

from vlatrace_jax.system import host

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_OUR_PACKAGES = ("vlatrace_jax.models.", "vlatrace_jax.interventions.")
_CORES = host.cores()
_pool = futures.ThreadPoolExecutor(_CORES, thread_name_prefix="images")


def is_thread_safe(thing: Any) -> bool:
  """Returns whether workers may call a policy or an intervention.

  A user's code may keep state, so it stays on the thread that the user started.

  Args:
    thing: It is safe if its class is ours, and it keeps that class's `prepare`.
  """
  is_ours = type(thing).__module__.startswith(_OUR_PACKAGES)
  return is_ours and "prepare" not in vars(thing)


def map_in_order(
  function: Callable[[_Item], _Result], items: Sequence[_Item]
) -> list[_Result]:
  """Returns each item's result, or raises the first item's error."""
  if len(items) < 2:
    return list(map(function, items))
  # One share for each core, since every hand-over needs the GIL.
  size = -(-len(items) // _CORES)
  shares = [items[first : first + size] for first in range(0, len(items), size)]
  results = _pool.map(lambda share: list(map(function, share)), shares)
  return [result for share in results for result in share]
