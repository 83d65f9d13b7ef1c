"""Finds the samples that all of a study's banks hold, by id."""

from collections.abc import Mapping, Sequence
import dataclasses
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.cka import resampling
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import samples as samples_lib

_FEWEST = 4


@dataclasses.dataclass(frozen=True)
class Shared:
  """The samples that one set's comparisons use.

  Attributes:
    ids: Their names, sorted.
    groups: Each one's group.
    prompts: Each one's prompt, or nothing if they are not known.
    notes: What a reader must know of them.
  """

  ids: Sequence[str]
  groups: Sequence[str]
  prompts: Sequence[str]
  notes: Sequence[str]


def match(
  name: str,
  samples: Sequence[samples_lib.Sample],
  files: Mapping[str, pathlib.Path],
) -> Shared:
  """Matches banks.

  Args:
    name: The sample set's.
    samples: Those asked for, or none for all that the banks hold.
    files: Each checkpoint's bank, by its label.

  Returns:
    What they share.
  """
  digests = {it.id: it.digest for it in samples}
  groups = {it.id: it.group for it in samples}
  prompts = {it.id: it.prompt for it in samples}
  held = {}
  for label, file in files.items():
    bank = banks.read(file)
    held[label] = set(bank.ids)
    for sample, digest in bank.of_each("sample_digests").items():
      if digests.setdefault(sample, digest) != digest:
        held[label].remove(sample)  # Another picture or prompt has its id now.
    groups = bank.of_each("groups") | groups
    prompts = bank.of_each("prompts") | prompts
  wanted = {it.id for it in samples} or set.union(*held.values())
  ids = sorted(wanted.intersection(*held.values()))
  lacking = ", ".join(
    f"{label} lacks {len(wanted - it)}"
    for label, it in held.items()
    if wanted - it
  )
  if len(ids) < _FEWEST:
    raise errors.UserError(
      f"Too few samples: CKA needs {_FEWEST} or more, and {name} has {len(ids)}"
      + (
        f" that every bank holds with the same id and content ({lacking}). "
        "Use the samples and prompts that the banks were made with."
        if lacking
        else "."
      )
    )
  notes = []
  if lacking:
    notes.append(
      f"{name}: only {len(ids)} of {len(wanted)} samples are in every bank, "
      f"and are used ({lacking})."
    )
  if not groups.keys() >= set(ids):
    groups = dict(zip(ids, ids, strict=True))
    notes.append(
      f"{name}: the banks do not say which samples share a task, so all count "
      "as independent. If some do, the floors are too low and the intervals "
      "too narrow; name the banks' manifest as --samples."
    )
  count = len({groups[it] for it in ids})
  if count < resampling.FEWEST_FOR_AN_INTERVAL:
    notes.append(
      f"{name} has {count} groups of samples. A permutation floor needs "
      f"{resampling.FEWEST_FOR_A_FLOOR} and an interval "
      f"{resampling.FEWEST_FOR_AN_INTERVAL}, so its values may be chance. Add "
      "more tasks or prompts."
    )
  return Shared(
    ids,
    [groups[it] for it in ids],
    [prompts[it] for it in ids] if prompts.keys() >= set(ids) else [],
    notes,
  )
