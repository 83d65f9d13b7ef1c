"""Compares checkpoints' representations: the paper's Figures 2 and 3.

Pooled states are kept, so a rerun reads only checkpoints and samples that are
new. With a training run as --checkpoint, it also plots drift by step.
"""

from __future__ import annotations

from collections.abc import Sequence
import os
import sys
from typing import TYPE_CHECKING

from absl import flags

from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import models
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.system import files

if TYPE_CHECKING:
  from vlatrace_jax.probes.representations import samples as samples_lib
  from vlatrace_jax.probes.representations import study

_TABLETOP = "tabletop"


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
) -> study.Results:
  """Does what `vlatrace cka` does. The arguments are its flags."""
  given = {name: _plain(it) for name, it in locals().items()}
  from vlatrace_jax.probes.representations import checkpoint_list
  from vlatrace_jax.probes.representations import folder as folder_lib
  from vlatrace_jax.probes.representations import samples as samples_lib
  from vlatrace_jax.probes.representations import study

  for flag in ("checkpoint", "samples", "labels"):
    if isinstance(given[flag], str) or given[flag] == []:
      raise errors.UserError(f"{flag}={given[flag]!r} is not a list of values.")
  choice = samples_lib.Choice(sample_count, seed, template)
  if batch_size is not None:
    errors.check_count("batch_size", batch_size)
  path = files.user_path("--output_dir", output_dir)
  files.check_folder("--output_dir", path)
  known = folder_lib.Folder(path).manifest["checkpoints"]
  typed = {
    "dtype": dtype,
    "tokenizer": tokenizer,
    "base_checkpoint": base_checkpoint,
  }
  members = checkpoint_list.members(checkpoint, labels, known, typed)
  if anchor is not None:
    names = [it.label for it in members]
    first = f"step {anchor}" if f"step {anchor}" in names else anchor
    if first not in names:
      raise errors.unknown("--anchor", anchor, names)
    anchor = first

  if samples is None and not all(it.is_bank for it in members):
    if not all(map(checkpoint_list.is_small, members)):
      raise errors.UserError(f"--samples is required. {_SAMPLES}")
    samples = [_TABLETOP]
  if len(samples or ()) > 1 and any(it.is_bank for it in members):
    raise errors.UserError("A bank holds one set of samples; name only that.")
  sets: dict[str, Sequence[samples_lib.Sample]] = {}
  for source in samples or ():
    name, chosen = _read(source, choice, image_dir, libero_root, robosuite_root)
    if sets.setdefault(name, chosen) is not chosen:
      raise errors.UserError(f"Two of --samples are called {name}. Rename one.")
  return study.run(
    *(path, members, sets or {"banks": []}),
    anchor=anchor or members[0].label,
    seed=seed,
    batch_size=batch_size,
    flags=given,
  )


def _plain(value: object) -> object:
  if isinstance(value, (list, tuple)):
    return [_plain(it) for it in value]
  return os.fspath(value) if isinstance(value, os.PathLike) else value


def _read(
  source: files.PathLike,
  choice: samples_lib.Choice,
  image_dir: files.PathLike | None,
  libero_root: files.PathLike | None,
  robosuite_root: files.PathLike | None,
) -> tuple[str, list[samples_lib.Sample]]:
  """Returns a source's name and its samples."""
  from vlatrace_jax.envs.libero import catalog as libero
  from vlatrace_jax.envs.tabletop import catalog as tabletop
  from vlatrace_jax.probes.representations import sample_files
  from vlatrace_jax.probes.representations import samples as samples_lib

  worlds = [_TABLETOP, *tabletop.SUITES, *libero.MAX_STEPS]
  path = files.user_path("--samples", source)
  if source in worlds:
    if path.exists():
      raise errors.UserError(
        f"--samples={source} is both a suite and a path here. Write ./{source} "
        "for the path, or run from another folder."
      )
    names = tabletop.FINE_TUNING if source == _TABLETOP else [str(source)]
    suites = [
      envs.load(it, libero_root=libero_root, robosuite_root=robosuite_root)
      for it in names
    ]
    return str(source), samples_lib.rendered(suites, choice)
  if not path.exists():
    unknown = errors.unknown("--samples", os.fspath(source), worlds)
    raise errors.UserError(f"{unknown} Or name a file or folder that exists.")
  folder = (
    None if image_dir is None else files.user_path("--image_dir", image_dir)
  )
  chosen = sample_files.read(path, choice, folder, libero.instruction)
  return files.slug(path.stem), chosen


_SAMPLES = (
  "Any of: tabletop or one of its suites; a LIBERO suite, to render; a folder "
  "of LIBERO's .hdf5 demonstrations; COCO's captions file; a CSV or JSONL list "
  "of images and texts. By default tabletop, for the small models."
)


def _define(values: flags.FlagValues) -> None:
  lists, strings, counts = (
    flags.DEFINE_list,
    flags.DEFINE_string,
    flags.DEFINE_integer,
  )
  table: list[tuple] = [
    (
      *(lists, "checkpoint", models.DEFAULT),
      "The checkpoints in order, such as C0,C1,C2, each as for `vlatrace "
      "knockout`. Also a training run's folder, or a bank. A small model's "
      "name alone stands for its three stages.",
    ),
    (lists, "labels", None, "A name for each. By default its path's end."),
    (
      *(strings, "anchor", None),
      "The label or step that a training run's drift is measured from. By "
      "default the first checkpoint.",
    ),
    (lists, "samples", None, _SAMPLES),
    (
      *(counts, "sample_count", None),
      "How many from each source. By default all of a list, else 200.",
    ),
    (
      *(strings, "template", None),
      "The prompt, with {} for each text. By default the paper's.",
    ),
    (
      *(strings, "image_dir", None),
      "Where images are. By default beside the list, or where COCO has them.",
    ),
    (counts, "seed", 0, "Decides which samples are taken, and permutations."),
    (counts, "batch_size", None, "Samples in one call of a model."),
    (strings, "output_dir", "runs/cka", "The study's folder."),
  ]
  for define, name, default, text in table:
    define(name, default, text, flag_values=values)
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
