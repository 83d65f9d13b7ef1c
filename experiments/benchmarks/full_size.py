"""Memory and arithmetic of a family at its real size, with random weights."""

from collections.abc import Callable
import functools
import logging
import pathlib
import shutil
import tempfile
import time
from typing import Any, NamedTuple

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.experiments.benchmarks import process
from vlatrace_jax.interventions import building
from vlatrace_jax.models.openvla import synthetic as openvla
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import synthetic
from vlatrace_jax.models.xvla import synthetic as xvla
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.system import files

# What writes each family's checkpoint, its sizes, and its bytes on disk.
FAMILIES: dict[str, tuple[Callable[..., None], Any, float]] = {
  "pi05": (synthetic.write, network.FULL_SIZE, 14e9),
  "openvla": (
    functools.partial(openvla.write, unnorm_key="random"),
    openvla.FULL_SIZE,
    16e9,
  ),
  "xvla": (xvla.write, xvla.FULL_SIZE, 2e9),
}


class Cost(NamedTuple):
  """What one process spends to load a checkpoint and act.

  Attributes:
    peak_bytes: Its most resident host memory, loading included.
    flops: The matrix arithmetic of a call, for LIBERO's longest instruction.
    load_seconds: The time to read the weights.
    call_seconds: The time for one compiled call.
  """

  peak_bytes: int
  flops: int
  load_seconds: float
  call_seconds: float


def measure(family: str, dtype: str, config: Any = None) -> Cost:
  """Writes a checkpoint, by default at full size, and loads it afresh."""
  write, full_size, disk_bytes = FAMILIES[family]
  files.make_folder("VLATRACE_CACHE", files.cache_dir())
  # Not in /tmp, which is often memory itself.
  with tempfile.TemporaryDirectory(dir=files.cache_dir()) as name:
    folder = pathlib.Path(name)
    if config is None and shutil.disk_usage(folder).free < disk_bytes:
      raise errors.UserError(
        f"The full_size benchmark needs {disk_bytes / 1e9:.0f} GB free in "
        f"{files.cache_dir()}. VLATRACE_CACHE moves that folder."
      )
    sentences = catalog.all_instructions()
    process.run_fresh(write, folder, config or full_size, sentences)
    options = {"openpi_config": "pi05_libero"} if family == "pi05" else {}
    return process.run_fresh(load_and_act, folder, options | {"dtype": dtype})


def load_and_act(folder: pathlib.Path, options: dict[str, Any]) -> Cost:
  """Measures a checkpoint in this process."""
  # The small tokenizer draws a warning, though it is right for these weights.
  logging.getLogger("vlatrace_jax.models").setLevel(logging.ERROR)
  started = time.perf_counter()
  policy = models.load(folder, **options)
  weights = policy.weights
  load_seconds = time.perf_counter() - started
  shape = (len(policy.description.cameras), 256, 256, 3)
  frame = observations.Frame.from_stacked(
    instruction=max(catalog.all_instructions(), key=len),
    cameras=policy.description.cameras,
    images=np.random.RandomState(0).randint(0, 256, shape, np.uint8),
    state=np.zeros(8),
  )
  query = querying.Query(
    frame=frame,
    condition=building.parse("gen_no_image@0", policy.description.stack),
    noise_seed=querying.noise_seed(0, "", 0, 0, 0),
  )
  actor = acting.Actor(policy, 1)
  actor.act([query])
  started = time.perf_counter()
  (actions,) = actor.act([query])
  call_seconds = time.perf_counter() - started
  if not np.isfinite(actions).all():
    raise FloatingPointError("The benchmark's actions are not finite.")
  batch = jax.tree.map(lambda leaf: leaf[None], actor.row(query))
  arithmetic = flops.count(actor.program, weights, *batch)
  return Cost(process.peak_bytes(), arithmetic, load_seconds, call_seconds)
