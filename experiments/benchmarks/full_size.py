"""Memory and arithmetic of π0.5 at its real size, with random weights."""

import logging
import pathlib
import shutil
import tempfile
import time
from typing import NamedTuple

import jax
import numpy as np

from vlatrace_jax import acting
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.experiments.benchmarks import process
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import synthetic
from vlatrace_jax.system import files

_DISK_BYTES = 14e9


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


def measure(dtype: str, config: network.Config = network.FULL_SIZE) -> Cost:
  """Writes a float32 checkpoint, and loads it in a fresh process."""
  files.make_folder("VLATRACE_CACHE", files.cache_dir())
  # Not in /tmp, which is often memory itself.
  with tempfile.TemporaryDirectory(dir=files.cache_dir()) as name:
    step = pathlib.Path(name)
    if (
      config == network.FULL_SIZE and shutil.disk_usage(step).free < _DISK_BYTES
    ):
      raise errors.UserError(
        f"The full_size benchmark needs 14 GB free in {files.cache_dir()}. "
        "VLATRACE_CACHE moves that folder."
      )
    process.run_fresh(synthetic.write, step, config, catalog.all_instructions())
    return process.run_fresh(load_and_act, step, dtype)


def load_and_act(step: pathlib.Path, dtype: str) -> Cost:
  """Measures a checkpoint in this process."""
  # The small tokenizer draws a warning, though it is right for these weights.
  logging.getLogger("vlatrace_jax.models").setLevel(logging.ERROR)
  started = time.perf_counter()
  policy = models.load(step, openpi_config="pi05_libero", dtype=dtype)
  weights = policy.weights
  load_seconds = time.perf_counter() - started
  query = acting.Query(
    max(catalog.all_instructions(), key=len),
    np.random.RandomState(0).randint(0, 256, (2, 256, 256, 3), np.uint8),
    np.zeros(8),
    knockout.named("gen_no_image", policy.description.stack, layers=[0]),
    acting.moment(0, "", 0, 0, 0),
  )
  actor = acting.Actor(policy, 1)
  actor.act([query])
  started = time.perf_counter()
  (actions,) = actor.act([query])
  call_seconds = time.perf_counter() - started
  if not np.isfinite(actions).all():
    raise FloatingPointError("The benchmark's actions are not finite.")
  inputs = policy.prepare(query.instruction, query.images, query.state)
  batch = jax.tree.map(
    lambda x: x[None], (inputs, query.knockout, query.moment)
  )
  arithmetic = flops.count(actor.program, weights, *batch)
  return Cost(process.peak_bytes(), arithmetic, load_seconds, call_seconds)
