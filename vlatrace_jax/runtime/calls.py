"""What interventions may ask about one call of the policy, on the host."""

import collections
from collections.abc import Callable, Iterable, Sequence
import dataclasses
import logging
from typing import Any

import numpy as np

from vlatrace_jax import layouts
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens
from vlatrace_jax.interventions import alignment
from vlatrace_jax.interventions import base

# Runs the baseline on frames, and yields each one's inputs and one site.
Capture = Callable[
  [Sequence[observations.Frame], str],
  Iterable[tuple[policy_lib.Inputs, np.ndarray]],
]

_MOST_MEANS = 2 * len(sites.ALL)


class Shared:
  """What all the calls of one policy share.

  Attributes:
    policy: The policy.
    layout: Says which token is where.
    left_out: What `Call.report` was told, by the condition's label.
  """

  def __init__(self, policy: Any, layout: layouts.Layouts, capture: Capture):
    self.policy = policy
    self.left_out: dict[str, set[str]] = collections.defaultdict(set)
    self.layout, self._capture = layout, capture
    self._means: dict[tuple[str, str], base.RoleMeans] = {}
    self._warned: set[str] = set()

  def tokens(self, inputs: policy_lib.Inputs) -> alignment.Tokens:
    """Returns the roles and the words of some inputs."""

    def words(role: int) -> list[str]:
      ids = inputs.token_ids[inputs.text_roles == role]
      return self.policy.token_strings(ids)

    return alignment.Tokens(self.layout(inputs), words)

  def role_means(self, site: str, frames: base.FrameSet) -> base.RoleMeans:
    """Returns a site's mean for each role, which is computed once."""
    if (key := (site, frames.digest)) not in self._means:
      if len(self._means) == _MOST_MEANS:
        del self._means[next(iter(self._means))]
      self._means[key] = self._average(site, frames.frames)
    return self._means[key]

  def report(self, label: str, sentence: str) -> None:
    """Keeps a sentence for the run's report, and warns once."""
    self.left_out[label].add(sentence)
    if sentence not in self._warned:
      self._warned.add(sentence)
      logging.getLogger(__name__).warning("%s", sentence)

  def warn_again(self) -> None:
    """Begins another run, which repeats the warnings of earlier ones."""
    self._warned.clear()

  def _average(
    self, site: str, frames: Sequence[observations.Frame]
  ) -> base.RoleMeans:
    axis = -sites.layer_rank(site)
    sums: dict[int, Any] = collections.defaultdict(float)
    counts: collections.Counter[int] = collections.Counter()
    for inputs, activation in self._capture(frames, site):
      roles = self.layout(inputs).tokens_at(site)
      for role in np.unique(roles).tolist():
        own = activation.compress(roles == role, axis)
        sums[role] += own.sum(axis, dtype=np.float64)
        counts[role] += own.shape[axis]
    present = sorted(counts)
    means = np.stack([sums[role] / counts[role] for role in present], axis)
    places = np.full(len(tokens.Role), alignment.UNMATCHED, np.int32)
    places[present] = range(len(present))
    return base.RoleMeans(means.astype(np.float32), places)


@dataclasses.dataclass(frozen=True)
class Call:
  """Implements `base.Call`.

  Attributes:
    shared: That of the policy.
    label: That of the condition.
    index: The frame's place in a list of them.
    scene: What else is known of the frame.
    inputs: What the policy is given.
    donor_inputs: What the donor's pass is given, if there is one.
  """

  shared: Shared
  label: str
  index: int | None
  scene: base.Scene
  inputs: policy_lib.Inputs
  donor_inputs: policy_lib.Inputs | None

  @property
  def description(self) -> policy_lib.Description:
    """See `base.Call`."""
    return self.shared.policy.description

  def tokens(self) -> alignment.Tokens:
    """See `base.Call`."""
    return self.shared.tokens(self.inputs)

  def words(self) -> layouts.Words:
    """See `base.Call`."""
    return self.shared.layout.words(self.inputs)

  def donor_tokens(self) -> alignment.Tokens:
    """See `base.Call`."""
    assert self.donor_inputs is not None, "The condition has no donor."
    return self.shared.tokens(self.donor_inputs)

  def role_means(self, site: str, frames: base.FrameSet) -> base.RoleMeans:
    """See `base.Call`."""
    return self.shared.role_means(site, frames)

  def report(self, sentence: str) -> None:
    """See `base.Call`."""
    self.shared.report(self.label, sentence)
