"""CKA at the size of OpenVLA: its speed, and the accumulator's memory."""

import pathlib
import statistics
import subprocess
import tempfile
import timeit
from typing import NamedTuple

import jax
import numpy as np

from vlatrace_jax import cka
from vlatrace_jax import errors
from vlatrace_jax.experiments.benchmarks import process

SHAPE = (32, 200, 4096)

_REPEATS = 15
# Runs in the peer's own environment, since we never import PyTorch.
_PEER = f"""
import statistics, sys, timeit
import ckatorch, numpy, torch
x, y = torch.from_numpy(numpy.load(sys.argv[1]))
def run():
  return [float(ckatorch.cka_base(a, b)) for a, b in zip(x, y)]
results = run()
seconds = timeit.repeat(run, number=1, repeat={_REPEATS})
print(statistics.median(seconds), *results)
"""


class Comparison(NamedTuple):
  """Seconds on each side, and the largest difference between their results."""

  formula: float
  ours: float
  ckatorch: float | None
  difference: float


def measure(
  shape: tuple[int, int, int] = SHAPE, peer_python: str | None = None
) -> Comparison:
  """Times each on the same values in its own arrays, but not compilation."""
  x, y = both = np.random.default_rng(0).standard_normal(
    (2, *shape), np.float32
  )
  y += x
  peer, theirs = _ckatorch(peer_python, both) if peer_python else (None, [])
  held = jax.device_put((x, y))
  results = np.asarray(cka.layerwise(*held))
  ours = timeit.repeat(
    lambda: np.asarray(cka.layerwise(*held)), number=1, repeat=_REPEATS
  )
  started = timeit.default_timer()
  expected = [_formula(a, b) for a, b in zip(x, y, strict=True)]
  formula = timeit.default_timer() - started
  difference = np.abs(results - np.array([expected, theirs or expected])).max()
  return Comparison(formula, statistics.median(ours), peer, float(difference))


def accumulate(batches: int) -> list[int]:
  """Returns the peak memory after some batches, and after ten times as many."""
  step = jax.jit(cka.Accumulator.add)
  sums, peaks = cka.Accumulator.empty(SHAPE[:1]), []
  rng = np.random.default_rng(0)
  # One batch throughout, or the allocator's luck would hide ours.
  x, y = jax.device_put(
    tuple(rng.standard_normal((2, SHAPE[0], 40, SHAPE[2]), np.float32))
  )
  for done in range(1, 10 * batches + 1):
    sums = jax.block_until_ready(step(sums, x, y))
    if done in (batches, 10 * batches):
      peaks.append(process.peak_bytes())
  return peaks


def _ckatorch(python: str, both: np.ndarray) -> tuple[float, list[float]]:
  with tempfile.TemporaryDirectory() as folder:
    np.save(file := pathlib.Path(folder, "features.npy"), both)
    done = subprocess.run(
      [python, "-c", _PEER, file], capture_output=True, text=True
    )
  if done.returncode:
    raise errors.UserError(
      f"--ckatorch_python={python} failed; `pip install ckatorch` in it. Its "
      f"last line: {done.stderr.strip().rpartition(chr(10))[2]}"
    )
  seconds, *results = map(float, done.stdout.split())
  return seconds, results


def _formula(x: np.ndarray, y: np.ndarray) -> float:
  """In float64, as in the authors' toolkit."""
  x, y = (
    features - features.mean(axis=0, dtype=np.float64) for features in (x, y)
  )
  norm = np.linalg.norm
  return float(norm(x.T @ y) ** 2 / (norm(x.T @ x) * norm(y.T @ y)))
