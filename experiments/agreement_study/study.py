"""Runs each variant on the reference's starts, into a folder that resumes."""

from collections.abc import Callable, Sequence
import functools
import logging
import pathlib
from typing import Any, NamedTuple

import pandas

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.envs.physics import engines
from vlatrace_jax.envs.rendering import renderers
from vlatrace_jax.experiments.agreement_study import comparison
from vlatrace_jax.experiments.agreement_study import trajectories
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import conditions
from vlatrace_jax.runtime import acting
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.system import files

_KIND, _FORMAT_VERSION = "agreement", 1
_REFERENCE = "reference"

_log = logging.getLogger(__name__)


class _Setup(NamedTuple):
  """How episodes are run here. The defaults are the reference."""

  physics: str = "mujoco"
  renderer: str = "gl"
  dtype: str = "float32"


_SETUPS = {
  _REFERENCE: _Setup(),
  "warp_physics": _Setup(physics="warp"),
  "mjx_physics": _Setup(physics="mjx"),
  "warp_renderer": _Setup(renderer="warp"),
  "bfloat16": _Setup(dtype="bfloat16"),
}


def run(
  load_policy: Callable[[str], Any],
  suite: suite_lib.Suite,
  *,
  variants: Sequence[str],
  tasks: Sequence[int] | None,
  trials: int,
  condition: str,
  seed: int,
  max_steps: int,
  output_dir: files.PathLike,
  original_python: files.PathLike | None = None,
) -> pandas.DataFrame:
  """Rolls out what the folder lacks, and writes the tables of what was asked.

  Args:
    load_policy: Opens the checkpoint in a precision.
    suite: One of LIBERO's.
    variants: `original`, or names of `_SETUPS`.
    tasks: Task numbers. By default those that the policy learned, or all.
    trials: Starts for each task.
    condition: A knockout's label, or `baseline`.
    seed: Decides the policy's noise.
    max_steps: When an episode fails.
    output_dir: The folder.
    original_python: An interpreter for the original, in place of ours.

  Returns:
    The content of `agreement.csv`.
  """

  @functools.cache
  def actor(dtype: str) -> acting.Actor:
    return acting.Actor(policy_lib.for_suite(load_policy(dtype), suite.name))

  policy = actor(_Setup().dtype).policy
  if tasks is None:
    tasks = policy.description.tasks.get(suite.name)
  tasks = env.choose_tasks(suite, tasks)
  parsed = building.parse(condition, policy.description.stack)
  _check(policy, suite, parsed, variants, tasks, trials)
  path = files.user_path("output_dir", output_dir)

  def roll_out(variant: str, task: int) -> trajectories.Trajectories:
    episodes = trajectories.Episodes(
      suite=suite,
      task=task,
      trials=trials,
      condition=parsed,
      seed=seed,
      max_steps=max_steps,
    )
    _log.info("%s: task %d, %d trials.", variant, task, trials)
    if variant == "original":
      python = launcher.find_python(original_python)
      return trajectories.roll_out_in_original(episodes, policy, python)
    setup = _SETUPS[variant]
    if setup.dtype != _Setup().dtype:
      # A large model fits in memory only once.
      actor(_Setup().dtype).release()
      policy.release()
    return trajectories.roll_out_here(
      episodes,
      actor(setup.dtype),
      physics=setup.physics,
      renderer=setup.renderer,
    )

  def stored(variant: str, task: int) -> trajectories.Trajectories:
    file = path / "episodes" / variant / f"task{task:02d}.npz"
    if not file.exists() or len(_read(file).outcomes) < trials:
      files.write_arrays(file, roll_out(variant, task)._asdict())
    return trajectories.Trajectories._make(
      field[:trials] for field in _read(file)
    )

  with files.locked("output_dir", path):
    _check_settings(
      path,
      {
        "checkpoint": policy.digest,
        **policy.description.settings,
        "suite": suite.name,
        "env_seed": suite.env_seed,
        "condition": condition,
        "seed": seed,
        "max_steps": max_steps,
      },
    )
    references = {task: stored(_REFERENCE, task) for task in tasks}
    pairs = pandas.concat(
      {
        (variant, task): comparison.pair(
          references[task], stored(variant, task)
        )
        for variant in variants
        for task in tasks
      },
      names=["variant", "task"],
    ).reset_index(["variant", "task"])
    summary = comparison.summarize(pairs)
    files.write_text(path / "pairs.csv", pairs.to_csv(index=False))
    files.write_text(path / "agreement.csv", summary.to_csv(index=False))
  return summary


def _check(
  policy: policy_lib.Policy,
  suite: suite_lib.Suite,
  condition: conditions.Condition,
  variants: Sequence[str],
  tasks: Sequence[int],
  trials: int,
) -> None:
  """Refuses now what would fail after the reference's episodes."""
  if not condition.is_only_knockout:
    raise errors.UserError(
      f"{condition.label} is not an attention knockout. Name one, or baseline."
    )
  if "original" in variants and policy.description.absolute_actions:
    raise errors.UserError(
      "The original is driven by moves here, and this policy gives poses. "
      "Serve it with `vlatrace serve --protocol=vla-eval` instead."
    )
  for setup in [_SETUPS[name] for name in variants if name != "original"]:
    engines.choose(setup.physics)
    renderers.choose(setup.renderer)
  suite.check_ready(tasks, policy.description.cameras)
  errors.check_count("trials", trials, most=min(map(suite.trials, tasks)))


def _check_settings(path: pathlib.Path, settings: dict[str, Any]) -> None:
  folder = folder_lib.open_folder(
    path, _KIND, _FORMAT_VERSION, fields=["settings"]
  )
  if folder.is_new:
    folder.manifest["settings"] = settings
    folder.save()
  elif changes := errors.changed_flags(folder.manifest["settings"], settings):
    raise errors.UserError(
      f"{path} was run otherwise: {changes}. Restore that, or choose another "
      f"{errors.option('output_dir')}."
    )


def _read(file: pathlib.Path) -> trajectories.Trajectories:
  try:
    return trajectories.Trajectories(**files.read_arrays(file))
  except (TypeError, ValueError) as error:
    raise errors.UserError(
      f"{file} is damaged ({error}). Delete it, and it is rolled out again."
    ) from None
