"""What it costs to sample frames from datasets of different sizes."""

from collections.abc import Iterator, Sequence
import time

from vlatrace_jax import sources
from vlatrace_jax.datasets import dataset
from vlatrace_jax.experiments.benchmarks import process

COUNT = 200


def lines(addresses: Sequence[str]) -> Iterator[str]:
  """Samples each in a fresh process, and compares it with the first."""
  costs = [process.run_fresh(_sample, address) for address in addresses]
  _, first_seconds, first_peak = costs[0]
  for address, (size, seconds, peak) in zip(addresses, costs, strict=True):
    yield (
      f"{COUNT} of the {size} frames of {address}: {seconds:.1f} s "
      f"({seconds / first_seconds:.2f}x), {peak / 1e9:.2f} GB "
      f"({peak / first_peak:.2f}x)."
    )


def _sample(address: str) -> tuple[int, float, int]:
  started = time.perf_counter()
  sources.frames(address, count=COUNT)
  seconds, peak = time.perf_counter() - started, process.peak_bytes()
  return len(dataset.Dataset(address, option="data")), seconds, peak
