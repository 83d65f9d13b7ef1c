"""How much of the difference between two conditions' actions a site carries.

A patch moves the recipient's actions by `moved`, and the donor's differ from
them by `difference`. Its share is the sum over frames of their product, divided
by the sum of the squared difference: 0 for no effect, and 1 for all of it.
"""

from collections.abc import Sequence
import itertools
import logging
import pathlib
import time
from typing import NamedTuple

import numpy as np
import pandas

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites as sites_lib
from vlatrace_jax import stats
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import conditions
from vlatrace_jax.interventions import labels
from vlatrace_jax.interventions import patching
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import querying
from vlatrace_jax.storage import artifacts
from vlatrace_jax.system import files

ALL = "all"  # In a table, for every role or every head at once.
# A smaller share may be rounding, however alike it is in every episode.
LEAST_SHARE = 0.01

_USUAL_ROLES = ("image", "instruction", "structure", "proprio")
_LEAST_DIFFERENCE = 1e-4  # In normalized units. Less is rounding.
_QUERIES_AT_ONCE = 64
_SECONDS_BETWEEN_SAVES = 30

_log = logging.getLogger(__name__)


class Place(NamedTuple):
  """What one patch replaces. Its role and its head may be `ALL`."""

  site: str
  role: str
  head: str
  layer: int


def places(
  stack: knockout_lib.Stack,
  sites: Sequence[str],
  roles: Sequence[str] | None,
  *,
  each_head: bool,
) -> list[Place]:
  """Lists a map's cells: the prefix by role, and heads one by one if asked."""
  found = []
  for site in dict.fromkeys(sites):
    transformer, names, heads = stack, [ALL], [ALL]
    if site in sites_lib.PREFIX:
      transformer = stack.encoder or stack
      present = stack.roles_in("prefix")
      names = list(dict.fromkeys(roles or ())) or [
        role
        for role in _USUAL_ROLES
        if knockout_lib.roles_named(role, transformer) & present
      ]
    if each_head and sites_lib.has_heads(site):
      heads += map(str, range(transformer.heads))
    cells = itertools.product(names, heads, range(transformer.depth))
    found += [Place(site, *cell) for cell in cells]
  return found


class Mapper:
  """Patches from one condition into another.

  Attributes:
    recipient: The condition that is run.
    donor: The one that activations come from.
    specs: How a sweep is asked for the recipient with each patch.
    patched: Those conditions.
  """

  def __init__(
    self,
    recipient: labels.Spec,
    donor: labels.Spec,
    cells: Sequence[Place],
    resources: base.Resources,
  ):
    """Builds the conditions, and refuses those that cannot be run."""
    stack = resources.description.stack
    self.recipient = building.parse(recipient, stack, resources)
    self.donor = building.parse(donor, stack, resources)
    if self.recipient.digest == self.donor.digest:
      raise errors.UserError(
        f"{self.recipient.label} and {self.donor.label} do the same, so there "
        "is no difference to map. Name two different conditions."
      )
    others = [one for one in labels.members(recipient) if one != "baseline"]
    self.specs = {cell: [*others, _patch(cell, donor)] for cell in cells}
    self.patched = {
      cell: building.parse(spec, stack, resources)
      for cell, spec in self.specs.items()
    }

  def measure(
    self,
    actor: acting.Actor,
    queries: Sequence[querying.Query],
    episodes: np.ndarray,
    file: pathlib.Path,
  ) -> pandas.DataFrame | None:
    """Returns the rows of `patching.csv`, or None if the actions are the same.

    Args:
      actor: Runs the policy.
      queries: One for each frame, with the recipient's instruction.
      episodes: The number of each frame's episode, from 0.
      file: Keeps each patch's products by digest, so that a rerun resumes.
    """
    as_donor = [
      query.replace(
        frame=query.frame.replace(
          instruction=query.donor_instruction or query.frame.instruction
        )
      )
      for query in queries
    ]
    own = _actions(actor, queries, self.recipient)
    difference = _actions(actor, as_donor, self.donor) - own
    if np.abs(difference).max() < _LEAST_DIFFERENCE:
      return None
    products = artifacts.read_arrays(file) if file.exists() else {}
    missing = [
      one for one in self.patched.values() if one.digest not in products
    ]
    _log.info("Patching %d places in %d frames.", len(missing), len(queries))
    saved_at = time.monotonic()
    for done, condition in enumerate(missing, start=1):
      moved = _actions(actor, queries, condition) - own
      products[condition.digest] = (moved * difference).sum(axis=1)
      is_due = time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
      if is_due or done == len(missing):
        files.write_arrays(file, products)
        saved_at = time.monotonic()
        _log.info("%d/%d places", done, len(missing))
    by_frame = [products[one.digest] for one in self.patched.values()]
    table = pandas.DataFrame(list(self.patched))
    table["condition"] = [one.label for one in self.patched.values()]
    squares = np.square(difference).sum(axis=1)
    return table.assign(**shares(np.stack(by_frame, axis=1), squares, episodes))


def shares(
  products: np.ndarray, squares: np.ndarray, episodes: np.ndarray
) -> dict[str, np.ndarray]:
  """Pools `[frames, patches]` and `[frames]`, with intervals over episodes."""
  membership = np.eye(episodes.max() + 1)[episodes].T
  totals = membership @ products
  whole = np.broadcast_to((membership @ squares)[:, None], totals.shape)
  share = totals.sum(axis=0) / whole.sum(axis=0)
  low, high = stats.ratio_interval(totals, whole)
  p_holm = stats.holm(
    np.nan_to_num(stats.ratio_p(totals, whole), nan=1).tolist()
  )
  return {
    "share": share,
    "share_low": low,
    "share_high": high,
    "p_holm": p_holm,
    "decided": (p_holm < stats.ALPHA) & (np.abs(share) >= LEAST_SHARE),
  }


def _patch(cell: Place, donor: labels.Spec) -> base.Intervention:
  return patching.patch(
    cell.site,
    donor,
    layers=cell.layer,
    heads=None if cell.head == ALL else int(cell.head),
    roles=None if cell.role == ALL else cell.role,
  )


def _actions(
  actor: acting.Actor,
  queries: Sequence[querying.Query],
  condition: conditions.Condition,
) -> np.ndarray:
  """Returns the normalized actions that would be executed, a row a frame."""
  description, chunks = actor.description, []
  for first in range(0, len(queries), _QUERIES_AT_ONCE):
    some = queries[first : first + _QUERIES_AT_ONCE]
    chunks.append(
      actor.normalized_actions(
        [one.replace(condition=condition) for one in some]
      )
    )
  executed = np.concatenate(chunks, dtype=float)[
    :, : description.replan_steps, : description.action_values
  ]
  if not np.isfinite(executed).all():
    raise errors.UserError(
      f"Under {condition.label} the policy gave NaN or infinity. Try "
      f"{errors.option('dtype')}=float32."
    )
  return executed.reshape(len(queries), -1)
