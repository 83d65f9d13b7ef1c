"""What probes, the report and screening cost. Each part yields its lines."""

from collections.abc import Iterator
import contextlib
import dataclasses
import functools
import io
import logging
import os
import pathlib
import statistics
import tempfile
import time
from typing import Any

from flax import nnx
import numpy as np
from scipy import stats

from vlatrace_jax import envs
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import open_loop
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sources
from vlatrace_jax import sweep
from vlatrace_jax.envs.libero import catalog
from vlatrace_jax.experiments import cli
from vlatrace_jax.experiments import report as report_command
from vlatrace_jax.experiments.benchmarks import flops
from vlatrace_jax.experiments.benchmarks import process
from vlatrace_jax.interventions import building
from vlatrace_jax.models import base
from vlatrace_jax.models.pi05 import network
from vlatrace_jax.models.pi05 import synthetic
from vlatrace_jax.probes.screening import screen as screen_lib
from vlatrace_jax.runtime import measuring
from vlatrace_jax.storage import store
from vlatrace_jax.system import compilation

_REPEATS, _MANY_REPEATS = 3, 9
_SERIES = ("prefill", "gen_no_text", "gen_no_image")


def attention() -> Iterator[str]:
  """Times the same tabletop sweep with and without recording."""
  yield _recording_cost(models.load(), "tabletop_long", trials=40)


def libero_attention() -> Iterator[str]:
  """Does the same in LIBERO, with a small random π0.5."""
  with tempfile.TemporaryDirectory() as name:
    sentences = catalog.all_instructions()
    synthetic.write(pathlib.Path(name), synthetic.SMALL, sentences)
    policy = models.load(name, openpi_config="pi05_libero")
    yield _recording_cost(
      policy, "libero_10", tasks=[2], trials=4, max_steps=60
    )


def ablation() -> Iterator[str]:
  """Times the policy's calls without an edit, and with a head ablated."""
  policy = models.load()
  frames = sources.frames("tabletop_goal", count=256)
  specs = [
    "baseline",
    "ablate=action.head_out@4w1h0",
    "ablate=prefix.head_out@4w1h0",
  ]
  seconds: dict[str, list[float]] = {spec: [] for spec in specs}
  for _ in range(1 + _MANY_REPEATS):
    for spec, times in seconds.items():
      actor, queries = open_loop.prepare(
        policy, frames, spec, noise=None, seed=0
      )
      started = time.perf_counter()
      actor.act(queries)
      times.append(time.perf_counter() - started)
  plain, *others = (statistics.median(times[1:]) for times in seconds.values())
  yield f"baseline: {1000 * plain / len(frames):.2f} ms a frame."
  for spec, cost in zip(specs[1:], others, strict=True):
    yield f"{spec}: {cost / plain - 1:+.0%}. The median of {_MANY_REPEATS}."


def trace() -> Iterator[str]:
  """Runs `vlatrace trace` in a fresh process with no cache."""
  episodes, seconds, peak = process.run_fresh(_trace)
  yield f"A trace of {episodes} episodes: {seconds:.0f} s, {peak / 1e9:.2f} GB."


def report() -> Iterator[str]:
  """Rebuilds the report of made-up sweeps of two sizes."""
  times = []
  for trials in (5, 50):
    with tempfile.TemporaryDirectory() as name:
      count = invent_run(pathlib.Path(name), trials)
      seconds, peak = process.run_fresh(_report, name)
      size = pathlib.Path(name, store.REPORT).stat().st_size
    times.append(seconds)
    yield (
      f"{count} episodes: {seconds:.1f} s, {peak / 1e9:.2f} GB, and a page of "
      f"{size / 1e6:.1f} MB."
    )
  yield f"Ten times the episodes take {times[1] / times[0]:.1f}x as long."


def screen() -> Iterator[str]:
  """Counts screening's arithmetic, and compares its ranking with rollouts."""
  shared, unshared = screening_flops()
  yield (
    f"36 generation knockouts of full-size π0.5: {shared / 1e12:.2f} TFLOP "
    f"shared, {unshared / 1e12:.1f} one at a time: {unshared / shared:.1f}x."
  )
  suite = envs.load("tabletop_goal")
  given: dict[str, Any] = {"conditions": _SERIES, "windows": [1, 3]}
  for name in ("pi05-tiny", "openvla-tiny"):
    policy = models.load(name)
    with _quietly() as folder:
      ranking = screen_lib.run(
        policy, suite, output_dir=folder / "screen", heads=["all"], **given
      )
      labels = ["baseline", *ranking["condition"]]
      sweep.run(
        policy,
        suite,
        conditions=labels,
        trials=6,
        output_dir=folder,
        report=False,
      )
      both = ranking.merge(sweep.read(folder).tables["paired"])
    for method in screen_lib.METHODS:
      rho = stats.spearmanr(both[f"open_loop_{method}"], both["drop"]).statistic
      yield f"{name}, {method}: Spearman {rho:.2f} over {len(both)} knockouts."


def screening_flops() -> tuple[int, int]:
  """Counts both ways to the baseline and two knockouts at each of 18 layers."""
  config = network.FULL_SIZE
  stack = knockout.Stack(
    config.language.depth, config.language.heads, frozenset()
  )
  policy: Any = base.Policy(base.Weights(lambda: (None, "")))
  policy.description = dataclasses.replace(
    models.load().description,
    stack=stack,
    noise_shape=(10, config.action_width),
  )
  weights = nnx.eval_shape(lambda: network.Network(config, rngs=nnx.Rngs(0)))
  ids = np.ones(32, np.int32)
  inputs = policy_lib.Inputs(np.zeros((2, 224, 224, 3), np.uint8), ids, ids)
  count = 1 + 2 * stack.depth
  batch = (
    knockout.Knockout(np.stack([knockout.none(stack).blocked] * count)),
    np.zeros((count, *policy.description.noise_shape), np.float32),
  )
  screener = measuring.Screener(policy)

  def shared(weights: Any, inputs: Any, *batch: Any) -> Any:
    return screener.generate(
      (weights, screener.prefix(weights, inputs)), *batch
    )

  one = (knockout.none(stack), batch[1][0])
  alone = flops.count(screener.act, (weights, inputs), *one)
  return flops.count(shared, weights, inputs, *batch), count * alone


def invent_run(folder: pathlib.Path, trials: int) -> int:
  """Writes a folder like the paper's layer sweep of four suites."""
  stack = dataclasses.replace(models.load().description.stack, depth=25)
  swept = building.expand(["baseline", *_SERIES], stack, [1, 3])
  suites, rng = (
    [f"suite_{letter}" for letter in "abcd"],
    np.random.default_rng(0),
  )
  common: dict[str, Any] = {
    "steps": 100,
    "device": "cpu",
    "error": "",
    "run": 0,
  }
  common |= {"start": "0" * 12, "reached": ["goal"], "touched": {"bowl": 40}}
  with store.writing(folder) as writer:
    manifest = writer.manifest
    manifest.conditions = {
      condition.label: condition.digest for condition in swept
    }
    about: dict[str, Any] = {
      "task_count": 10,
      "published_rate": None,
      "caveats": {},
    }
    manifest.suites = dict.fromkeys(suites, about)
    manifest.runs = [
      {"conditions": list(manifest.conditions), "trials": trials}
      | {"tasks": {suite: list(range(10)) for suite in suites}}
      | {"origins": {}, "renderer": {}, "versions": {}, "flags": {}}
    ]
    writer.save_manifest()
    for digest in manifest.conditions.values():
      chance = rng.uniform(0.3, 0.95)
      writer.add(
        store.Entry(
          knockout=digest,
          suite=suite,
          task=task,
          trial=trial,
          outcome="success" if rng.random() < chance else "failure",
          hand_x=rng.random(),
          hand_y=rng.random(),
          hand_z=rng.random(),
          **common,
        )
        for suite in suites
        for task in range(10)
        for trial in range(trials)
      )
    return len(writer.entries)


@contextlib.contextmanager
def _quietly() -> Iterator[pathlib.Path]:
  logging.getLogger("vlatrace_jax").setLevel(logging.ERROR)
  with tempfile.TemporaryDirectory() as name:
    yield pathlib.Path(name)


def _recording_cost(policy: Any, suite: str, **given: Any) -> str:
  compilation.keep_programs()
  run = functools.partial(
    sweep.run, policy, envs.load(suite), conditions=["baseline"], report=False
  )
  seconds: dict[Any, list[float]] = {None: [], sweep.Attention(views=0): []}
  for _ in range(1 + _REPEATS):
    for request, times in seconds.items():
      with _quietly() as folder:
        started = time.perf_counter()
        run(output_dir=folder, attention=request, **given)
        times.append(time.perf_counter() - started)
  plain, recorded = (statistics.median(times[1:]) for times in seconds.values())
  return (
    f"{suite}: {plain:.1f} s plain and {recorded:.1f} s recorded, "
    f"{recorded / plain - 1:+.0%}. The median of {_REPEATS}, after a warm-up."
  )


def _trace() -> tuple[int, float, int]:
  started = time.perf_counter()
  with tempfile.TemporaryDirectory() as name:
    os.environ["VLATRACE_CACHE"] = os.path.join(name, "cache")
    folder = pathlib.Path(name, "trace")
    with contextlib.redirect_stdout(io.StringIO()):
      status = cli.main(["trace", f"--output_dir={folder}"])
    if status:
      raise ChildProcessError("The trace failed.")
    seconds, peak = time.perf_counter() - started, process.peak_bytes()
    return len(store.read(folder).entries), seconds, peak


def _report(folder: str) -> tuple[float, int]:
  started = time.perf_counter()
  report_command.run(folder)
  return time.perf_counter() - started, process.peak_bytes()
