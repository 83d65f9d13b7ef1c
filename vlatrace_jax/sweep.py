"""Runs a policy under many conditions, into a folder that can be resumed."""

from collections.abc import Callable, Mapping, Sequence
import contextlib
import logging
from typing import Any

import jax
import numpy as np

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.interventions import labels as interventions_labels
from vlatrace_jax.probes import folders
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import job as job_lib
from vlatrace_jax.runs import labels as labels_lib
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import tables
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import shards
from vlatrace_jax.storage import store
from vlatrace_jax.storage import videos as videos_lib
from vlatrace_jax.system import files

__all__ = ["Attention", "Results", "read", "run"]

Attention = recording.Attention
Results = folders.Results

_log = logging.getLogger(__name__)


def run(
  policy: policy_lib.Policy | policy_lib.PerSuiteCheckpoint,
  suites: env.Suite | Sequence[env.Suite],
  *,
  conditions: Sequence[interventions_labels.Spec],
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
) -> Results:
  """Plays every condition on every start, skipping what the folder holds.

  Args:
    policy: From `models.load`.
    suites: One or more, from `envs.load`.
    conditions: Labels such as `baseline`, `prefill+gen_no_image@14w3`,
      `target_black`, `edit=ketchup` or `guidance=1.5`.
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
    videos: How many episodes to film.
    flags: A command line to keep in the manifest.
    edits: The list that `edit=ID` refers to; by default the built-in one.
    guide: The checkpoint that `guidance_va=WEIGHT` runs without language.
    attention: What attention to record and localize, if any.
    labels: A list of faithful and biased predicates, in place of ours.
    report: Whether to write the report, and fill `Results.tables`. Of shards
      that run at the same time, only the last to end does.
    shard: `I/N`, to play share I, from 0, of N. After
      `jax.distributed.initialize`, the processes divide it among them.
    renderer: What draws LIBERO: `gl`, or the approximate `warp`. By default the
      folder's, else `gl`.

  Returns:
    All that the folder holds, from earlier calls too.
  """
  check_counts(
    seed=seed,
    batch_size=batch_size,
    policy_batch_size=policy_batch_size,
    videos=videos,
  )
  share = shards.Shard.parse(shard).of_this_process()
  folder = files.user_path("--output_dir", output_dir)
  ours = [folder / f"{name}.csv" for name in store.TABLES]
  for flag, given in [("--edits", edits), ("--labels", labels)]:
    if given is not None and files.user_path(flag, given) in ours:
      raise errors.UserError(
        f"{flag}={given} would be overwritten by a table of results. Rename it."
      )
  stored = stored_settings(folder)
  policy = policy_lib.resuming(policy, stored)
  guide = policy_lib.resuming(guide, stored)
  if physics == "auto":
    physics = stored.get("physics", physics)
  request = planning.Request(
    *(conditions, windows, heads, tasks, trials, max_steps),
    *(seed, physics, edits, guide, attention),
    renderer or stored.get("renderer"),
  )
  plan, actors = planning.prepare(policy, suites, request, policy_batch_size)
  first = actors[plan.parts[0].suite.name]
  publish = folders.publish if report else _unreported

  with shards.writing(folder, share) as writer:
    with writer.lock():
      plan.check_fits(writer)
    job = job_lib.Job(plan, writer, videos, share)
    _announce(plan, job, first.description, share)
    _ = plan.checkpoint_digest  # Other shards need not wait for the weights.
    with writer.lock():
      writer.join()
      if share.total > 1:  # Another may have begun since.
        plan.check_fits(writer)
      plan.enter(
        writer,
        flags=dict(flags or {}),
        shard=str(share),
        policy_batch_size=first.batch_size,
      )
      writer.manifest.labels = {}
      if labels is not None:
        file = files.user_path("--labels", labels)
        writer.manifest.labels = labels_lib.read(file, writer.manifest.suites)
      writer.save_manifest()
      number = len(writer.manifest.runs) - 1
    try:
      job.run(actors, batch_size, number, publish)
    except BaseException:
      with contextlib.suppress(Exception):  # The first fault is the one to see.
        _leave(writer, publish)
      raise
    return _leave(writer, publish)


def read(output_dir: files.PathLike) -> Results:
  """Returns what a run folder holds, even while a sweep is writing to it."""
  folder = files.user_path("output_dir", output_dir)
  folders.kind(folder)
  return folders.results(run_lib.Run(store.read(folder)))


def check_counts(
  *,
  seed: int,
  batch_size: int | None,
  policy_batch_size: int | None,
  videos: int,
) -> None:
  """Refuses arguments of `run` that are wrong for any policy and suite."""
  errors.check_count("seed", seed, least=0, most=2**32 - 1)
  if batch_size is not None:
    errors.check_count("batch_size", batch_size)
  if policy_batch_size is not None:
    errors.check_count("policy_batch_size", policy_batch_size)
  if errors.check_count("videos", videos, least=0):
    videos_lib.encoder()


def stored_settings(output_dir: files.PathLike) -> Mapping[str, Any]:
  """Returns what a folder's episodes ran with, for defaults to follow."""
  folder = files.user_path("--output_dir", output_dir)
  files.check_folder("--output_dir", folder)
  return store.read_settings(folder)


def _leave(
  writer: store.Writer, publish: Callable[[store.Record], Results]
) -> Results:
  """Leaves the report to the last shard that ends."""
  with writer.lock():
    writer.leave()
    return (
      _unreported(writer) if writer.other_shards_active else publish(writer)
    )


def _unreported(record: store.Record) -> Results:
  return Results(**vars(tables.results(record)))


def _announce(
  plan: plan_lib.Plan,
  job: job_lib.Job,
  described: policy_lib.Description,
  shard: shards.Shard,
) -> None:
  origins, settings = plan.origins, plan.settings
  _log.info("Checkpoint: %s", origins.get("checkpoint", described.family))
  for what, origin in origins.items():
    if what != "checkpoint":
      _log.info("  %s: %s", what, origin)
  shown = [f"{k}={v}" for k, v in settings.items() if k not in origins]
  _log.info("  %s", " ".join(shown))
  _log.info("  devices: %d x %s", jax.local_device_count(), devices.kind())
  if (
    not np.prod(described.noise_shape)
    and settings["seed"]
    and not any(isinstance(part.suite, env.SeededSuite) for part in plan.parts)
  ):
    _log.warning(
      "--seed changes nothing here: this policy draws no noise, and these "
      "starts are fixed. Use --env_seed or more --trials for other episodes."
    )
  tasks = sum(len(part.tasks) for part in plan.parts)
  trials, knockouts = plan.parts[0].trials, len(plan.distinct)
  total = len(list(plan.keys()))
  _log.info(
    "%d episodes: %d distinct conditions (%d labels) x %s%d tasks x %d trials."
    " %s%d are stored, %d to run%s.",
    *(
      total,
      knockouts,
      len(plan.conditions),
      "up to " * (total < knockouts * tasks * trials),
    ),
    *(tasks, trials),
    f"Of the {job.episodes} in shard {shard}, " * (shard.total > 1),
    *(job.episodes - len(job.missing), len(job.missing)),
    f", {len(job.replays)} to replay" if job.replays else "",
  )
  worlds = {name.partition("_")[0] for name in described.suites}
  for part in plan.parts:
    if worlds and part.suite.name.partition("_")[0] not in worlds:
      _log.warning(
        "%s was trained for %s, and will fail in %s whatever is knocked out. "
        "Did you forget --checkpoint?",
        *(origins["checkpoint"], ", ".join(sorted(worlds)), part.suite.name),
      )
    if chosen := plan.suite_settings(part).get("unnorm_key"):
      _log.info("  %s: unnorm_key=%s", part.suite.name, chosen)
    caveats = [text for task in part.tasks for text in plan.caveats(part, task)]
    for caveat in dict.fromkeys(caveats):
      _log.warning(
        "%s will not be comparable with published results: %s.",
        part.suite.name,
        caveat,
      )
