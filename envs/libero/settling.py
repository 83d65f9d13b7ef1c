"""Records the starts that the original LIBERO reaches after its warm-up."""

from collections.abc import Sequence
import logging
import pathlib

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.envs.libero import starts
from vlatrace_jax.envs.libero import suite as suite_lib
from vlatrace_jax.envs.libero.original import launcher
from vlatrace_jax.system import files

_log = logging.getLogger(__name__)


def record(
  suite: suite_lib.Suite,
  *,
  tasks: Sequence[int] | None = None,
  trials: int | None = None,
  output_dir: files.PathLike | None = None,
  original_python: files.PathLike | None = None,
) -> list[pathlib.Path]:
  """Records a suite at its `env_seed`, skipping tasks that are done.

  Args:
    suite: The suite.
    tasks: Which tasks; by default all.
    trials: How many starts for each; by default all that LIBERO has.
    output_dir: Where to record; by default in the cache, where sweeps look.
    original_python: An interpreter that runs the original. By default one is
      installed in the cache.

  Returns:
    The file of each task that has starts of its own.
  """
  folder = starts.cache_folder()
  if output_dir is not None:
    folder = files.user_path("--output_dir", output_dir)
  wanted = {}
  for task in env.choose_tasks(suite, tasks):
    if suite.reuses_starts(task):
      continue
    rows = suite.initial_states(task)
    if trials is not None:
      errors.check_count("trials", trials, most=len(rows))
    wanted[task] = rows[:trials]
    if altered := suite.altered_files(task):
      raise errors.UserError(
        f"{next(iter(altered))} differs from the released file, so its starts "
        "would not be the published ones. Run `vlatrace download libero`."
      )
  files.make_folder("--output_dir", folder)
  python, written = None, []
  for task, rows in wanted.items():
    name = suite.tasks[task].name
    file = starts.path(folder, suite.name, suite.env_seed, task)
    written.append(file)
    label = f"{suite.name} task {task} ({len(written)} of {len(wanted)})"
    stored = (
      starts.read(file, name, suite.env_seed).starts if file.exists() else ()
    )
    if len(stored) >= len(rows):
      _log.info("%s: %d starts are already in %s", label, len(stored), file)
      continue
    python = python or launcher.find_python(original_python)
    arrays = launcher.settle(python, suite, task, rows)
    starts.write(file, name, suite.env_seed, arrays)
    _log.info("%s: recorded %d starts in %s", label, len(rows), file)
  return written
