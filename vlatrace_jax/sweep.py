"""Runs a policy under many conditions, into a folder that can be resumed."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes import reporting
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import tables
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

__all__ = ["Attention", "Results", "read", "run"]

Attention = recording.Attention
Results = tables.Results


def run(
  policy: policy_lib.Policy | policy_lib.PerSuiteCheckpoint,
  suites: env.Suite | Sequence[env.Suite],
  *,
  conditions: Sequence[labels_lib.Spec],
  output_dir: files.PathLike,
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
  tasks: Sequence[int] | None = None,
  trials: int = 20,
  max_steps: int | None = None,
  seed: int = 0,
  physics: str = "auto",
  batch_size: int | None = None,
  policy_batch_size: int | None = None,
  videos: int = 0,
  flags: Mapping[str, Any] | None = None,
  edits: files.PathLike | None = None,
  guide: policy_lib.Policy | None = None,
  attention: Attention | None = None,
  labels: files.PathLike | None = None,
  report: bool = True,
  shard: str | None = None,
  renderer: str | None = None,
  controls: bool = False,
  trajectories: bool = True,
  stop_early: float | None = None,
) -> Results:
  """Runs every condition on every start, skipping what the folder holds.

  Args:
    policy: From `models.load`.
    suites: One or more, from `envs.load`.
    conditions: Labels such as `baseline`, `prefill+gen_no_image@14w3`,
      `target_black` or `edit=ketchup`. An intervention, or a list of labels and
      interventions, is a condition too.
    output_dir: The run folder.
    windows: `all` for every layer at once, and widths to try at each centre.
    heads: `all` for every head at once, and heads to try one at a time.
    tasks: Task numbers, in each suite; by default all.
    trials: Starts for each task.
    max_steps: When an episode fails; by default the suite's own limit.
    seed: Decides the policy's noise and the tabletop's starts. It leaves
      LIBERO's starts alone.
    physics: `mujoco`, `mjx`, `warp`, or `auto` for the folder's engine if it
      has one, else the fastest that runs the suites on this device.
    batch_size: Episodes that run at once.
    policy_batch_size: Episodes in one call of the policy, on each device.
    videos: How many episodes get a video.
    flags: A command line to keep in the manifest.
    edits: The list that `edit=ID` refers to; by default the built-in one.
    guide: A second checkpoint, for conditions that run one without language.
    attention: What attention to record and localize, if any.
    labels: A list of faithful and biased predicates, in place of ours.
    report: Whether to write the report, and fill `Results.tables`. Of shards
      that run at the same time, only the last to end does.
    shard: `I/N`, to run share I, from 0, of N. After
      `jax.distributed.initialize`, the processes divide it among them.
    renderer: What draws LIBERO: `gl`, or the approximate `warp`. By default the
      folder's, else `gl`.
    controls: Whether to add the matched control of each mask, steering, and
      knockout of an object or a word.
    trajectories: Whether to store each episode's actions and path.
    stop_early: A margin in points, such as 10. A condition then stops once its
      effect is decided, or its drop is shown to be under the margin.

  Returns:
    All that the folder holds, from earlier calls too.
  """
  study = study_lib.Study(
    output_dir=output_dir,
    conditions=conditions,
    windows=windows,
    heads=heads,
    controls=controls,
    tasks=tasks,
    trials=trials,
    stop_early=stop_early,
    max_steps=max_steps,
    seed=seed,
    physics=physics,
    renderer=renderer,
    edits=edits,
    labels=labels,
    attention=attention,
    videos=videos,
    trajectories=trajectories,
    batch_size=batch_size,
    policy_batch_size=policy_batch_size,
    shard=shard,
    flags=flags or {},
  )
  reporting.refuse_overwriting(study.folder, edits=edits, labels=labels)
  opened = opening.OpenedStudy(
    study,
    policy,
    suites if isinstance(suites, Sequence) else [suites],
    second_policy=guide,
  )
  return job.run(opened, report=reporting.publish if report else None)


def read(output_dir: files.PathLike) -> Results:
  """Returns what a run folder holds, even while a sweep is writing to it."""
  folder = files.user_path("output_dir", output_dir)
  # This refuses a missing folder, which would read as empty.
  folder_lib.kind_of(folder)
  return reporting.results(run_lib.Run(store.read(folder)))
