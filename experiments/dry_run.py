"""`--dry_run`: prints what some sweeps would cost, and what they could find."""

from collections.abc import Sequence

import tqdm

from vlatrace_jax import tracing
from vlatrace_jax.experiments import command
from vlatrace_jax.runs import estimating
from vlatrace_jax.runs import power


def print_estimate(steps: Sequence[tracing.Step]) -> None:
  """Prints each probe's episodes, then memory, time and the smallest drop."""
  work = estimating.Work()
  command.print_table(_count(steps, work))

  print("Timing some episodes...", flush=True)
  first = next(step for step in steps if step.sweeps)
  speed = estimating.measure_speed(
    first.plans[-1], first.opened.study.batch_size
  )
  memory = f"Memory: about {speed.host_bytes / 1e9:.1f} GB on the host"
  if speed.device_bytes:
    memory += f", and {speed.device_bytes / 1e9:.1f} GB on the accelerator"
  print(f"{memory}.")

  baseline = max(
    filter(None, [work.stored_baseline(first.sweeps[-1]), speed.baseline]),
    key=lambda seen: seen.episodes,
    default=estimating.Baseline(),
  )
  print(_time(work, speed.seconds_per_step, baseline))
  if drops := work.smallest_drops(baseline):
    print(
      f"Smallest drop that is detected {power.POWER:.0%} of the time: "
      f"{'; '.join(_detected(*item) for item in drops.items())}."
    )
  source = "is assumed, since no batch of its episodes ended while timing"
  if baseline.episodes:
    source = f"is estimated from {baseline.episodes} episodes"
  print(
    f"These take the baseline to succeed {baseline.rate:.0%} of the time, "
    f"after {baseline.length:.0%} of the step limit. That {source}."
  )


def _count(
  steps: Sequence[tracing.Step], work: estimating.Work
) -> list[list[str]]:
  """Adds the steps to `work`, and returns a table of their episodes."""
  rows = [["probe", "episodes", "to run", "steps at most"]]
  for step in steps:
    episodes_before, steps_before = work.new_episodes, work.max_steps
    others = step.other_rollouts()
    work.add_baselines(others)
    if asked := len(others) + sum(map(work.add, step.sweeps, step.plans)):
      new = (work.new_episodes - episodes_before, work.max_steps - steps_before)
      rows.append([step.name, str(asked), *map(str, new)])
  return [*rows, ["all", "", str(work.new_episodes), str(work.max_steps)]]


def _time(
  work: estimating.Work, seconds_per_step: float, baseline: estimating.Baseline
) -> str:
  episodes, steps = work.likely(baseline)
  likely, worst = (
    tqdm.tqdm.format_interval(count * seconds_per_step)
    for count in (steps, work.max_steps)
  )
  return (
    f"Time: about {likely} is likely, for {episodes} episodes, if half of the "
    f"conditions change nothing and half always fail. At worst {worst}, if all "
    f"{work.new_episodes} run to their limit. A step takes "
    f"{1000 * seconds_per_step:.2f} ms; compiling and open-loop probes come on "
    "top."
  )


def _detected(pairs: int, points: int | None) -> str:
  size = "none, however large," if points is None else f"{points} points"
  return f"{size} with {pairs} pair{'s' * (pairs > 1)} of episodes"
