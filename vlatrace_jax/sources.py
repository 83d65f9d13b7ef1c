"""`frames`: observations to run a policy on, from a suite, list or dataset."""

import collections
from collections.abc import Sequence
import contextlib
import itertools
import os
import pathlib

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import robot
from vlatrace_jax.datasets import dataset
from vlatrace_jax.plugins import factories
from vlatrace_jax.plugins import suites
from vlatrace_jax.probes.representations import sample_files
from vlatrace_jax.probes.representations import samples
from vlatrace_jax.system import files
from vlatrace_jax.system import hub

_LIST_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson")
_MOST_SLOTS = 8


def frames(
  source: files.PathLike | env.Suite,
  count: int | None = None,
  seed: int = 0,
  *,
  cameras: Sequence[str] | None = None,
  image_dir: files.PathLike | None = None,
) -> Sequence[observations.Frame]:
  """Returns observations for `run`.

  Args:
    source: A suite or its name, which gives the first frames of episodes, from
      each task in turn. Or a CSV or JSONL list of images and texts, which gives
      frames with a `main` image and no state, in the file's order. Or a LeRobot
      dataset's folder or hub id, whose frames are drawn evenly.
    count: How many. By default one for each task, or the whole list or dataset.
    seed: Decides which. A larger count only adds to those of a smaller one.
    cameras: Those to render or read. By default a suite's `main` and `wrist`,
      or all of a dataset's.
    image_dir: Where a list's relative paths start. By default its own folder.

  Returns:
    A list of frames. A whole dataset is a sequence that reads each frame when
    it is indexed.
  """
  if count is not None:
    errors.check_count("count", count)
  errors.check_count("seed", seed, least=0, most=2**32 - 1)
  if isinstance(cameras, str) or (cameras is not None and not cameras):
    raise errors.UserError(
      f'cameras={cameras!r} must be a list of names, such as ["main"].'
    )
  if (
    isinstance(source, str | os.PathLike)
    and pathlib.Path(source).suffix.lower() in _LIST_SUFFIXES
  ):
    if cameras is not None and list(cameras) != ["main"]:
      raise errors.UserError(
        "A sample list has only the camera main. Leave out `cameras`."
      )
    return _from_list(source, count, seed, image_dir)
  if image_dir is not None:
    raise errors.UserError("image_dir is for a sample list. Leave it out.")
  if isinstance(source, str | os.PathLike):
    if _is_dataset(source):
      recorded = dataset.Dataset(source)
      recorded = recorded.with_cameras(cameras or recorded.robot.cameras)
      if count is None:
        return recorded
      return recorded.read(recorded.choose(count, seed))
    source = envs.load(source)
  cameras = cameras or robot.SINGLE_ARM.cameras
  return _from_suite(suites.complete(source), count, seed, cameras)


def _is_dataset(source: files.PathLike) -> bool:
  """Tells a dataset from a suite, which may be a folder of task files."""
  path = pathlib.Path(source).expanduser()
  if factories.is_factory(source) or path.suffix.lower() == ".bddl":
    return False
  if hub.is_id(source) or (path / "meta").is_dir():
    return True
  # A bare name may be a built-in suite's, whatever folders are here.
  is_path = len(path.parts) > 1
  return is_path and path.is_dir() and not any(path.rglob("*.bddl"))


def _from_suite(
  suite: env.Suite, count: int | None, seed: int, cameras: Sequence[str]
) -> list[observations.Frame]:
  if isinstance(suite, env.SeededSuite):
    suite = suite.with_seed(seed)
  starts = _choose_starts(suite, count, seed)
  tasks = sorted({task for task, _ in starts})
  suite.check_ready(tasks, cameras)
  # A few frames are not worth compiling an accelerator's physics for.
  is_ours = not isinstance(suite, suites.UserSuite)
  physics = suite.choose_physics("mujoco" if is_ours else "auto")
  found = {}
  for group in suite.group_by_scene(tasks):
    wanted = [(task, trial) for task, trial in starts if task in group]
    slots = min(len(wanted), _MOST_SLOTS)
    environment = suite.open(group, physics=physics, slots=slots)
    with contextlib.closing(environment):
      for first in range(0, len(wanted), environment.slots):
        batch = wanted[first : first + environment.slots]
        for slot, (task, trial) in enumerate(batch):
          environment.reset(slot, task, trial)
        observed = environment.observe(range(len(batch)), cameras)
        for slot, (task, trial) in enumerate(batch):
          # Copied, since an environment may reuse its buffers.
          images = np.array(observed.images[slot])
          found[task, trial] = observations.Frame(
            suite.tasks[task].instruction,
            images=dict(zip(cameras, images, strict=True)),
            state=np.array(observed.state[slot]),
            episode=trial * len(suite.tasks) + task,
            step=0,
          )
  return [found[start] for start in starts]


def _choose_starts(
  suite: env.Suite, count: int | None, seed: int
) -> list[tuple[int, int]]:
  """Returns pairs of a task and a trial, from each task in turn."""
  tasks = env.choose_tasks(suite, None)
  sizes = {task: suite.trials(task) for task in tasks}
  count = errors.check_count(
    f"For {suite.name}, count", count or len(tasks), most=sum(sizes.values())
  )
  # Where starts are fixed, the seed chooses the trial that each task begins at.
  first_trial = dict.fromkeys(tasks, 0)
  if seed and not isinstance(suite, env.SeededSuite):
    rng = np.random.default_rng(seed)
    first_trial = {task: int(rng.integers(sizes[task] or 1)) for task in tasks}
  in_turn = (
    (task, (first_trial[task] + turn) % sizes[task])
    for turn in range(max(sizes.values()))
    for task in tasks
    if turn < sizes[task]
  )
  return list(itertools.islice(in_turn, count))


def _from_list(
  source: files.PathLike,
  count: int | None,
  seed: int,
  image_dir: files.PathLike | None,
) -> list[observations.Frame]:
  file = files.user_path("source", source)
  folder = None
  if image_dir is not None:
    folder = files.user_path("image_dir", image_dir)
  # This template leaves each text as it is, without CKA's neutral prompt.
  rows = sample_files.read_list(file, samples.Choice(template="{}"), folder)
  count = errors.check_count(
    f"For {file.name}, count", count or len(rows), most=len(rows)
  )
  chosen = set(np.random.default_rng(seed).permutation(len(rows))[:count])
  episodes: dict[str | int, int] = {}
  lengths: collections.Counter[int] = collections.Counter()
  found = []
  for index, row in enumerate(rows):
    # Without a column of groups, every row is an episode of its own.
    episode = episodes.setdefault(row.group or index, len(episodes))
    if index in chosen:
      found.append(
        observations.Frame(
          row.prompt,
          images={"main": row.image()},
          episode=episode,
          step=lengths[episode],
        )
      )
    lengths[episode] += 1
  return found
