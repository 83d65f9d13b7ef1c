"""The time of a tabletop sweep, and the memory of a large or a long one."""

from concurrent import futures
import logging
import pathlib
import tempfile
import time
from typing import NamedTuple

import jax
import psutil

from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.envs.tabletop import catalog
from vlatrace_jax.experiments.benchmarks import process
from vlatrace_jax.storage import store

# With 20 trials of 20 tasks, they make 2,000 episodes.
CONDITIONS = (
  "baseline",
  "prefill",
  "gen_no_text",
  "gen_no_image",
  "prefill+gen_no_image",
)
SLOTS, SOAK_EPISODES = 4096, 20_000


class Sweep(NamedTuple):
  """What a sweep cost. Compiling and writing the run folder are included."""

  episodes: int
  steps: int
  physics: str
  seconds: float
  peak_bytes: int


class Sample(NamedTuple):
  """The memory in use once some episodes had ended."""

  episodes: int
  host_bytes: int
  device_bytes: int


class Soak(NamedTuple):
  """Memory over one long sweep. On a CPU, the device's is the host's."""

  samples: list[Sample]
  peak_host_bytes: int
  peak_device_bytes: int
  max_steps: int
  seconds: float


def time_sweep(trials: int = 20) -> Sweep:
  """Sweeps `pi05-tiny` over the four suites, with every default."""
  started = time.perf_counter()
  with tempfile.TemporaryDirectory() as folder:
    results = sweep.run(
      models.load(),
      [envs.load(name) for name in catalog.FINE_TUNING],
      conditions=CONDITIONS,
      trials=trials,
      output_dir=folder,
    )
    physics = store.read_settings(pathlib.Path(folder))["physics"]
  return Sweep(
    len(results.episodes),
    int(results.episodes["steps"].sum()),
    physics,
    time.perf_counter() - started,
    process.peak_bytes(),
  )


def soak(slots: int = SLOTS, episodes: int = SOAK_EPISODES) -> Soak:
  """Runs many episodes of `pi05-tiny` in one `mjx` environment."""
  logging.getLogger("vlatrace_jax").setLevel(logging.ERROR)
  suite, policy = envs.load("tabletop_goal"), models.load()
  # Whole episodes would take a CPU most of an hour.
  on_cpu = jax.default_backend() == "cpu"
  max_steps = policy.description.replan_steps if on_cpu else suite.max_steps
  samples, started = [], time.perf_counter()
  with (
    tempfile.TemporaryDirectory() as folder,
    futures.ThreadPoolExecutor(1) as pool,
  ):
    running = pool.submit(
      sweep.run,
      policy,
      suite,
      conditions=["baseline"],
      trials=episodes // len(suite.tasks),
      max_steps=max_steps,
      physics="mjx",
      batch_size=slots,
      output_dir=folder,
    )
    journal = pathlib.Path(folder) / store.JOURNAL
    while not running.done():
      futures.wait([running], timeout=1)
      if journal.exists():
        with journal.open("rb") as lines:
          ended = sum(1 for _ in lines)
        resident = psutil.Process().memory_info().rss
        samples.append(Sample(ended, resident, _on_device("bytes_in_use")))
    running.result()
  return Soak(
    samples,
    process.peak_bytes(),
    _on_device("peak_bytes_in_use"),
    max_steps,
    time.perf_counter() - started,
  )


def _on_device(figure: str) -> int:
  return (jax.local_devices()[0].memory_stats() or {}).get(figure, 0)
