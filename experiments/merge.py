"""Joins the run folders of shards that had no file system in common.

Every episode counts once, and the folders stay as they are. Run it again to add
what they have gained since.
"""

from __future__ import annotations

import pathlib
import sys
from typing import TYPE_CHECKING

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import sweeping
from vlatrace_jax.system import files

if TYPE_CHECKING:
  from vlatrace_jax import sweep


def run(*folders: files.PathLike, output_dir: files.PathLike) -> sweep.Results:
  """Does what `vlatrace merge` does, and returns all that the folder holds."""
  from vlatrace_jax.probes import folders as reporting
  from vlatrace_jax.runs import tables
  from vlatrace_jax.storage import merging
  from vlatrace_jax.storage import store

  sources = [files.user_path("A folder", it) for it in folders]
  if not sources:
    raise errors.UserError(
      "Name the run folders: vlatrace merge runs/a runs/b --output_dir=runs/all"
    )
  for source in sources:
    if reporting.kind(source) != "run":
      raise errors.UserError(f"{source} holds no episodes to merge.")
  target = files.user_path("--output_dir", output_dir)
  records = [store.read(source) for source in sources]
  earlier = [store.read(source / reporting.EARLIER) for source in sources]
  with store.writing(target) as writer:
    merging.merge(records, writer)
    tables.publish(tables.results(writer))
    if any(record.entries for record in earlier):
      with store.writing(target / reporting.EARLIER) as inner:
        merging.merge(earlier, inner)
        tables.publish(tables.results(inner))
    studies = [folder / reporting.CKA for folder in (target, *sources)]
    if study := next(filter(pathlib.Path.is_dir, studies), None):
      merging.copy_missing(study, studies[0])
    return reporting.publish(writer)


def _define(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "output_dir",
    None,
    "A new run folder, or one to add to.",
    flag_values=values,
  )


def _main(values: flags.FlagValues, *folders: str) -> int:
  command.require(values, "output_dir")
  results = run(*folders, output_dir=values.output_dir)
  return sweeping.finish(results, "knockouts")


COMMAND = command.Command("merge", __doc__, _define, _main, "FOLDER...")

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
