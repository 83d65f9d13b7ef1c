"""Finds the samples that all of a study's banks hold, by id."""

from collections.abc import Mapping, Sequence
import dataclasses
import pathlib

from vlatrace_jax import errors
from vlatrace_jax.cka import resampling
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.probes.representations import samples as samples_lib

_MIN_SAMPLES = 4


@dataclasses.dataclass(frozen=True)
class SharedSamples:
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
) -> SharedSamples:
  """Matches banks.

  Args:
    name: The sample set's.
    samples: Those asked for, or none for all that the banks hold.
    files: Each checkpoint's bank, by its label.

  Returns:
    What they share.
  """
  digests = {sample.id: sample.digest for sample in samples}
  groups = {sample.id: sample.group for sample in samples}
  prompts = {sample.id: sample.prompt for sample in samples}
  held, by_position = {}, []
  for label, file in files.items():
    bank = banks.read(file)
    held[label] = set(bank.ids)
    by_position += [label] if bank.is_by_position else []
    for sample_id, digest in bank.of_each("sample_digests").items():
      if digests.setdefault(sample_id, digest) != digest:
        # Another image or prompt has its id now.
        held[label].remove(sample_id)
    groups = bank.of_each("groups") | groups
    prompts = bank.of_each("prompts") | prompts
  wanted = {sample.id for sample in samples} or set.union(*held.values())
  if by_position and any(held_ids != wanted for held_ids in held.values()):
    raise errors.UserError(
      f"The bank {by_position[0]} has no sample_ids, so it can be compared "
      "only with banks that have none either, and as many rows. Add "
      "sample_ids to its metadata."
    )
  ids = sorted(wanted.intersection(*held.values()))
  lacking = ", ".join(
    f"{label} lacks {len(wanted - held_ids)}"
    for label, held_ids in held.items()
    if wanted - held_ids
  )
  if len(ids) < _MIN_SAMPLES:
    problem = f"CKA needs {_MIN_SAMPLES} or more, and {name} has {len(ids)}"
    if lacking:
      problem += (
        f" that every bank holds with the same id and content ({lacking}). "
        "Use the samples and prompts that the banks were made with"
      )
    raise errors.UserError(f"Too few samples: {problem}.")
  notes = []
  if len(by_position) > 1:
    notes.append(
      f"{name}: the banks have no sample_ids, so their rows are taken to be "
      "the same samples in the same order."
    )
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
      "too narrow; name the banks' manifest as "
      f"{errors.option('samples')}."
    )
  count = len({groups[sample_id] for sample_id in ids})
  if count < resampling.FEWEST_FOR_AN_INTERVAL:
    notes.append(
      f"{name} has {count} groups of samples. A permutation floor needs "
      f"{resampling.FEWEST_FOR_A_FLOOR} and an interval "
      f"{resampling.FEWEST_FOR_AN_INTERVAL}, so its values may be chance. Add "
      "more tasks or prompts."
    )
  return SharedSamples(
    ids=ids,
    groups=[groups[sample_id] for sample_id in ids],
    prompts=[prompts[sample_id] for sample_id in ids]
    if prompts.keys() >= set(ids)
    else [],
    notes=notes,
  )
