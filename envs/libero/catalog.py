"""LIBERO's suites: task order, instructions and step limits."""

import functools
import json
import pathlib
import re

from vlatrace_jax import env
from vlatrace_jax import errors

DATA = pathlib.Path(__file__).parent / "data"

# The limits of openpi's and OpenVLA's evaluations, after the warm-up.
MAX_STEPS = {
  "libero_spatial": 220,
  "libero_object": 280,
  "libero_goal": 300,
  "libero_10": 520,
  "libero_90": 400,
}
CF_MAX_STEPS = {
  "libero_cf_spatial": 220,
  "libero_cf_spatial_focused": 220,
  "libero_cf_object": 280,
  "libero_cf_long": 500,
  "libero_cf_ood": 220,
}
_FORKED = ("spatial", "object", "goal", "10")
# LIBERO-PRO's suites, each with the suite that it changes, and how.
PRO = {
  f"libero_pro_{base}_{change}": (f"libero_{base}", change)
  for base in _FORKED
  for change in ("lan", "swap", "task", "object")
} | {
  f"libero_pro_object_{change}": ("libero_object", change)
  for change in (f"temp_{axis}0.{size}" for axis in "xy" for size in "12345")
}
# LIBERO-Plus's suites, each with the suite that it varies.
PLUS = {f"libero_plus_{base}": f"libero_{base}" for base in _FORKED}
ALL_SUITES = (*MAX_STEPS, *CF_MAX_STEPS, *PRO, *PLUS)


def instruction(task_name: str) -> str:
  """Returns a task's prompt.

  Policies are trained on the file's name. The language field inside the file
  often says something else.

  Args:
    task_name: The task file's name, without its ending.
  """
  return re.sub(r"^[A-Z_]+SCENE\d+_", "", task_name).replace("_", " ")


@functools.cache
def tasks(suite: str) -> tuple[env.Task, ...]:
  """Returns a suite's tasks, in the benchmark's order."""
  if suite not in MAX_STEPS:
    raise errors.unknown("suite", suite, MAX_STEPS)
  names = json.loads((DATA / "tasks.json").read_text())[suite]
  return tuple(env.Task(name, instruction(name)) for name in names)


def all_instructions() -> list[str]:
  """Returns the prompts of all 130 tasks."""
  return [task.instruction for suite in MAX_STEPS for task in tasks(suite)]
