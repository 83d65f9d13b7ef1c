"""Compares checkpoints' representations: the paper's Figures 2 and 3.

Pooled states are kept, so a rerun reads only checkpoints and samples that are
new. With a training run as --checkpoint, it also plots drift by step.
"""

from __future__ import annotations

from collections.abc import Sequence
import sys
from typing import TYPE_CHECKING

from absl import flags

from vlatrace_jax import models
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.system import files

if TYPE_CHECKING:
  from vlatrace_jax.probes.representations import analysis

_FLAGS = {
  "checkpoint": command.Flag(
    list,
    "The checkpoints in order, such as C0,C1,C2, each as for `vlatrace "
    "knockout`. Also a training run's folder, or a bank. A small model's name "
    "alone stands for its three stages.",
    default=models.DEFAULT,
  ),
  "labels": command.Flag(list, "A name for each. By default its path's end."),
  "anchor": command.Flag(
    str,
    "The label or step that a training run's drift is measured from. By "
    "default the first checkpoint.",
  ),
  "samples": command.Flag(
    list,
    "Any of: tabletop or one of its suites; a LIBERO suite, to render; a "
    "folder of LIBERO's .hdf5 demonstrations; COCO's captions file; a CSV or "
    "JSONL list of images and texts. By default tabletop, for the small "
    "models.",
  ),
  "data": command.Flag(
    str, "A LeRobot dataset's folder or hub id, whose frames are the samples."
  ),
  "data_cameras": command.Flag(
    list, "The one camera of it that models see. By default its first."
  ),
  "sample_count": command.Flag(
    int, "How many from each source. By default all of a list, else 200."
  ),
  "frames": command.Flag(
    str,
    "Which frames of a suite. rollouts: from anywhere in the last checkpoint's "
    "episodes, the default for LIBERO. first: each episode's first, the "
    "default for the tabletop.",
  ),
  "template": command.Flag(
    str, "The prompt, with {} for each text. By default the paper's."
  ),
  "image_dir": command.Flag(
    str, "Where images are. By default beside the list, or where COCO has them."
  ),
  "seed": command.Flag(
    int, "Decides which samples are taken, and permutations.", default=0
  ),
  "controls": command.Flag(
    bool,
    "Add an untrained network of the last checkpoint's shape, as a baseline.",
    default=False,
  ),
  "batch_size": command.Flag(int, "Samples in one call of a model."),
  "output_dir": command.Flag(str, "The study's folder.", default="runs/cka"),
}


def run(
  checkpoint: Sequence[files.PathLike] = (models.DEFAULT,),
  samples: Sequence[files.PathLike] | None = None,
  *,
  output_dir: files.PathLike = "runs/cka",
  labels: Sequence[str] | None = None,
  anchor: str | None = None,
  sample_count: int | None = None,
  template: str | None = None,
  image_dir: files.PathLike | None = None,
  seed: int = 0,
  batch_size: int | None = None,
  dtype: str | None = None,
  tokenizer: files.PathLike | None = None,
  base_checkpoint: files.PathLike | None = None,
  libero_root: files.PathLike | None = None,
  robosuite_root: files.PathLike | None = None,
  frames: str | None = None,
  data: files.PathLike | None = None,
  data_cameras: Sequence[str] | None = None,
  controls: bool = False,
) -> analysis.Results:
  """Does what `vlatrace cka` does. The arguments are its flags."""
  arguments = dict(locals())

  from vlatrace_jax.probes.representations import probe

  return probe.compare(probe.Options(**arguments))


def _define(values: flags.FlagValues) -> None:
  command.define(values, _FLAGS)
  common_flags.define_policy(values, ("dtype", "tokenizer", "base_checkpoint"))
  common_flags.define_roots(values)


def _main(values: flags.FlagValues) -> int:
  from vlatrace_jax.probes.representations import sections
  from vlatrace_jax.report import page
  from vlatrace_jax.system import compilation

  compilation.keep_programs()
  results = run(**values.flag_values_dict())
  command.print_table(sections.sets(results.tables["sets"]).rows)
  name, keys = "drift", ["samples", "first", "second", "view"]
  if name not in results.tables:
    name, keys = "cross_modal", ["samples", "checkpoint", "layer"]
  if name in results.tables:
    command.print_table(sections.values(results.tables[name], keys))
  print("", *results.notes, f"Report: {results.folder / page.NAME}", sep="\n")
  return 0


COMMAND = command.Command("cka", __doc__, _define, _main)

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
