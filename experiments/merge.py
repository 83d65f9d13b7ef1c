"""Joins the run folders of shards that had no file system in common.

Every episode counts once, and the folders stay as they are. Run it again to add
what they have gained since.
"""

from __future__ import annotations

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
  from vlatrace_jax.probes import reporting

  sources = [files.user_path("A folder", folder) for folder in folders]
  if not sources:
    raise errors.UserError(
      "Name the run folders: vlatrace merge runs/a runs/b --output_dir=runs/all"
    )
  return reporting.merge_runs(
    sources, files.user_path("output_dir", output_dir)
  )


def _define(values: flags.FlagValues) -> None:
  text = "A new run folder, or one to add to."
  command.define(values, {"output_dir": command.Flag(str, text)})


def _main(values: flags.FlagValues, *folders: str) -> int:
  command.require(values, "output_dir")
  results = run(*folders, output_dir=values.output_dir)
  return sweeping.print_results(results, ["success", "knockouts"])


COMMAND = command.Command("merge", __doc__, _define, _main, "FOLDER...")

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
