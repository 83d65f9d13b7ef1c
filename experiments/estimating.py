"""What a study would cost, from a few steps on this machine."""

from __future__ import annotations

from collections.abc import Sequence
import contextlib
import dataclasses
import pathlib
import time
from typing import TYPE_CHECKING, Any

from absl import flags
import jax
import psutil
import tqdm

from vlatrace_jax.experiments import command
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

if TYPE_CHECKING:
  from vlatrace_jax.experiments import trace

Prepared = dict[str, tuple[plan_lib.Plan, dict[str, acting.Actor]]]

_TIMED_REPLANS = 2


def plans(policy: Any, steps: Sequence[trace.Step]) -> Prepared:
  """Plans each step, which raises whatever its sweep would at the start."""
  names = [field.name for field in dataclasses.fields(planning.Request)]
  return {
    step.probe: planning.prepare(
      *(policy, step.suites),
      planning.Request(**{k: v for k, v in step.given.items() if k in names}),
      step.given["policy_batch_size"],
    )
    for step in steps
  }


def report(prepared: Prepared, values: flags.FlagValues, earlier: bool) -> None:
  """Prints each probe's new episodes, then memory and time."""
  folder: pathlib.Path = files.user_path("--output_dir", values.output_dir)
  share = shards.Shard.parse(values.shard).of_this_process()
  known = set(store.read(folder).entries)
  rows, most = [["probe", "episodes", "to run", "steps at most"]], 0
  for probe, (plan, _) in prepared.items():
    limits = {part.suite.name: part.max_steps for part in plan.parts}
    keys = list(filter(share.holds, plan.keys()))
    new = [key for key in keys if key not in known]
    known.update(new)
    times = 1 + (probe == "localize" and earlier)
    most += (steps := times * sum(limits[key.suite] for key in new))
    rows.append(
      [probe, *map(str, (times * len(keys), times * len(new), steps))]
    )
  total = sum(int(row[2]) for row in rows[1:])
  command.print_table([*rows, ["all", "", str(total), str(most)]])
  print("Timing a few steps...", flush=True)
  plan, actors = next(iter(prepared.values()))
  seconds, host = _time(
    plan, actors[plan.parts[0].suite.name], values.batch_size
  )
  device = (jax.local_devices()[0].memory_stats() or {}).get(
    "peak_bytes_in_use"
  )
  print(
    f"Memory: about {host / 1e9:.1f} GB on the host"
    + (f", and {device / 1e9:.1f} GB on the accelerator." if device else ".")
  )
  print(
    f"Time: about {tqdm.tqdm.format_interval(most * seconds)} if every episode "
    f"runs to its limit, at {1000 * seconds:.2f} ms a step. Successes end "
    "sooner; compiling and CKA come on top."
  )


def _time(
  plan: plan_lib.Plan, actor: acting.Actor, slots: int | None
) -> tuple[float, int]:
  """Returns the seconds for a step of one episode, and the host's bytes."""
  part = plan.parts[0]
  tasks = part.suite.group_by_scene(part.tasks)[0]
  key = next(plan.keys())._replace(task=tasks[0])
  me = psutil.Process()
  steps = min(_TIMED_REPLANS * actor.description.replan_steps, part.max_steps)
  with contextlib.closing(plan.open(part, tasks, slots)) as world:

    def play(count: int, limit: int) -> int:
      episodes = [plan.episode(key)] * count
      rounds = rollout.run(
        actor, part.suite, world, episodes, seed=0, max_steps=limit
      )
      return sum(ending.steps for endings, _ in rounds for ending in endings)

    play(1, 1)  # It compiles.
    started = time.perf_counter()
    taken = play(world.slots, steps)
    seconds = time.perf_counter() - started
    host = sum(it.memory_info().rss for it in [me, *me.children()])
    return seconds / max(1, taken), host
