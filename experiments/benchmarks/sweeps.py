"""What batching gains in a tabletop sweep, and how a sweep grows."""

from collections.abc import Iterator, Sequence
import contextlib
import logging
import pathlib
import tempfile
import time
from typing import Any, NamedTuple

import jax

from vlatrace_jax import envs
from vlatrace_jax import models
from vlatrace_jax import sweep
from vlatrace_jax.experiments.benchmarks import process
from vlatrace_jax.experiments.benchmarks import stages
from vlatrace_jax.interventions import building
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories

# The knockouts that `vlatrace trace` sweeps by default.
SUITE, TRIALS, WINDOWS = "tabletop_goal", 8, ("all", 3)
NAMES = ("baseline", "prefill", "gen_no_text", "gen_no_image")

_COMPILING = "/jax/core/compile/backend_compile_duration"


class Cost(NamedTuple):
  """What a fresh process with no cache spent on some sweeps."""

  outcomes: dict[tuple, str]
  seconds: float
  compiling_seconds: float
  peak_bytes: int


def batched(
  trials: int = TRIALS, names: Sequence[str] = NAMES
) -> Iterator[str]:
  """Sets a layer sweep beside one job for each condition, without batches."""
  stack = models.load().description.stack
  distinct = {
    condition.digest: condition.label
    for condition in building.expand(names, stack, WINDOWS, ["all"])
  }
  labels = list(distinct.values())
  yield (
    f"{len(labels)} knockouts of pi05-tiny on {SUITE}, {trials} trials of each "
    "task. Time, compiling included:"
  )
  ours = process.run_fresh(measure, [labels], {"trials": trials})
  unbatched = {"trials": trials, "batch_size": 1, "policy_batch_size": 1}
  serial = process.run_fresh(measure, [[label] for label in labels], unbatched)
  equal = len(ours.outcomes.items() & serial.outcomes.items())
  for name, cost in [("one at a time", serial), ("batched", ours)]:
    yield (
      f"{name:<14}{cost.seconds:>5.0f} s, {cost.compiling_seconds:.0f} of them "
      "in the compiler"
    )
  yield (
    f"{serial.seconds / ours.seconds:.1f}x. {equal} of {len(ours.outcomes)} "
    "outcomes are equal."
  )
  yield process.run_fresh(_profile, labels)


def scaling(trials: int = 20) -> Iterator[str]:
  """Runs a sweep, and one of ten times the episodes."""
  few, many = (
    process.run_fresh(measure, [NAMES[:2]], {"trials": count})
    for count in (trials, 10 * trials)
  )
  for cost in (few, many):
    yield (
      f"{len(cost.outcomes)} episodes: {cost.seconds:.0f} s, "
      f"{cost.compiling_seconds:.0f} of them in the compiler, and "
      f"{cost.peak_bytes / 1e9:.2f} GB."
    )
  yield (
    f"Ten times the episodes take {many.seconds / few.seconds:.1f}x the time "
    f"and {many.peak_bytes / few.peak_bytes:.2f}x the memory."
  )


def repeats(trials: int = 1) -> Iterator[str]:
  """Counts the calls whose frame another condition has had already."""
  logging.getLogger("vlatrace_jax").setLevel(logging.ERROR)
  for name in ("pi05-tiny", "openvla-tiny"):
    policy = models.load(name)
    with tempfile.TemporaryDirectory() as temporary:
      folder = pathlib.Path(temporary)
      sweep.run(
        policy,
        envs.load(SUITE),
        conditions=NAMES,
        windows=WINDOWS,
        trials=trials,
        output_dir=folder,
        report=False,
      )
      share = repeated_share(folder, policy.description.replan_steps)
    yield f"{name}: {share:.1%} of a layer sweep's calls repeat a frame."


def repeated_share(folder: pathlib.Path, replan_steps: int) -> float:
  """Takes two frames to be equal if the same actions led to them."""
  histories = []
  for key in store.read(folder).entries:
    stored = trajectories.read(folder, key)
    assert stored is not None
    histories += [
      (key.task, key.trial, stored.actions[:step].astype(float).tobytes())
      for step in range(0, len(stored.actions), replan_steps)
    ]
  return 1 - len(set(histories)) / len(histories)


def measure(jobs: Sequence[Sequence[str]], options: dict[str, Any]) -> Cost:
  """Sweeps each list of labels in turn, compiling anew for each."""
  jax.config.update("jax_enable_compilation_cache", False)
  logging.getLogger("vlatrace_jax").setLevel(logging.ERROR)
  compiling = []

  def note(event: str, duration_secs: float, **_: Any) -> None:
    compiling.append(duration_secs * (event == _COMPILING))

  jax.monitoring.register_event_duration_secs_listener(note)
  policy, suite = models.load(), envs.load(SUITE)
  outcomes: dict[tuple, str] = {}
  started = time.perf_counter()
  for labels in jobs:
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder:
      results = sweep.run(
        policy,
        suite,
        conditions=labels,
        output_dir=folder,
        report=False,
        **options,
      )
    episodes = results.episodes.set_index(["condition", "task", "trial"])
    outcomes |= episodes["outcome"].to_dict()
  seconds = time.perf_counter() - started
  return Cost(outcomes, seconds, sum(compiling), process.peak_bytes())


def _profile(labels: Sequence[str]) -> str:
  policy, suite = models.load(), envs.load(SUITE)
  parsed = [building.parse(label, policy.description.stack) for label in labels]
  tasks = range(len(suite.tasks))
  with contextlib.closing(suite.open(tasks, physics="auto")) as environment:
    episodes = [
      rollout.Episode(parsed[slot % len(parsed)], slot % len(tasks), slot)
      for slot in range(environment.slots)
    ]
    actor = acting.Actor(policy)
    return stages.profile(
      actor, suite, environment, episodes, suite.max_steps
    ).describe()
