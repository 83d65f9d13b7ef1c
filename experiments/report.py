"""Rebuilds the report of run folders, finished or not, without a model.

Given several, it sets them side by side.
"""

import contextlib
import pathlib
import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.system import files

_DEFAULT_OUTPUT_DIR = "runs/report"


def run(
  *folders: files.PathLike,
  output_dir: files.PathLike | None = None,
  labels: files.PathLike | None = None,
) -> tuple[pathlib.Path, list[str]]:
  """Does what `vlatrace report` does, and returns the page and its findings."""
  from vlatrace_jax.probes import reporting
  from vlatrace_jax.report import folder as report_folder
  from vlatrace_jax.report import page
  from vlatrace_jax.storage import folder as folder_lib

  sources = [files.user_path("A folder", folder) for folder in folders]
  if not sources:
    raise errors.UserError("Name a run folder: vlatrace report runs/trace")
  for source in sources:
    folder_lib.kind_of(source)
  target = files.user_path("output_dir", output_dir or _DEFAULT_OUTPUT_DIR)
  labels_file = None if labels is None else files.user_path("labels", labels)
  with contextlib.ExitStack() as held:
    in_place = len(sources) == 1 and (output_dir is None or target in sources)
    if in_place:
      try:
        held.enter_context(files.locked("output_dir", sources[0]))
        target = sources[0]
      except errors.UserError:  # A sweep is writing there, or it is read-only.
        if output_dir is not None:
          raise
        in_place = False
    written_in = target
    if not in_place:
      held.enter_context(report_folder.claimed(target))
      written_in = held.enter_context(report_folder.replacing(target))
    return target / page.NAME, reporting.rebuild(
      sources, written_in, labels_file
    )


def _define(values: flags.FlagValues) -> None:
  flags.DEFINE_string(
    "output_dir",
    None,
    "Where to write. By default in the folder itself; for several, or one that "
    f"is being written to, in {_DEFAULT_OUTPUT_DIR}.",
    flag_values=values,
  )
  flags.DEFINE_string(
    "labels",
    None,
    "Your own faithful and biased predicates, as for `vlatrace "
    "counterfactual`.",
    flag_values=values,
  )


def _main(values: flags.FlagValues, *folders: str) -> int:
  file, findings = run(*folders, **values.flag_values_dict())
  print(*findings, f"Report: {file}", sep="\n")
  return 0


COMMAND = command.Command("report", __doc__, _define, _main, "FOLDER...")

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
