"""Counterfactual Action Guidance (Fang et al., 2026), as `guidance=1.5`.

The policy runs twice, with the instruction and without it, and the difference
between the two is scaled by a weight.
"""

from collections.abc import Sequence
import dataclasses
import re
from typing import Self

import jax

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import controls

_WEIGHT = re.compile(r"-?\d{1,3}(\.\d*)?|-?\.\d+")
_BOTH_OR_NEITHER = (
  "--guide_checkpoint and a condition with guidance_va=WEIGHT need each other. "
  "Give both, or neither."
)


@dataclasses.dataclass(frozen=True)
class Guidance(base.Intervention):
  """Mixes the passes with and without language.

  Attributes:
    weight: 1 is the plain policy, and 0 the pass without language.
    uses_second_policy: Whether that pass is run by a checkpoint of its own,
      which the paper calls a vision-action model.
    second_digest: The digest of that checkpoint, once it is bound.
  """

  kind = "guidance"
  syntax = ("guidance=WEIGHT", "guidance_va=WEIGHT")
  once_per_condition = True

  weight: float
  uses_second_policy: bool = False
  second_digest: str = ""

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """See `Intervention`."""
    word, _, weight = term.partition("=")
    if word not in ("guidance", "guidance_va"):
      return None
    if not _WEIGHT.fullmatch(weight):
      raise errors.UserError(
        f"In {term!r}, {word}= needs a weight such as 1.5 after it."
      )
    return cls(float(weight), uses_second_policy=word == "guidance_va")

  @property
  def needs(self) -> frozenset[base.Need]:
    """See `Intervention`."""
    needs = {base.Need.SECOND_PASS, base.Need.EMPTY_INSTRUCTION}
    if self.uses_second_policy:
      needs.add(base.Need.SECOND_POLICY)
    return frozenset(needs)

  def check_beside(self, others: Sequence[base.Intervention]) -> None:
    """See `Intervention`."""
    if any(isinstance(other, controls.VisionOnly) for other in others):
      raise errors.UserError(
        "guidance has no instruction to follow. Leave out vision_only."
      )

  @classmethod
  def check_resources(
    cls, used: Sequence[base.Intervention], resources: base.Resources
  ) -> None:
    """Refuses a second checkpoint that is missing, or that nothing uses."""
    wanted = any(base.Need.SECOND_POLICY in other.needs for other in used)
    if wanted != (resources.second_policy is not None):
      raise errors.UserError(_BOTH_OR_NEITHER)

  def bind(self, stack: knockout_lib.Stack, resources: base.Resources) -> Self:
    """Refuses a second checkpoint whose actions cannot be mixed in."""
    if not self.uses_second_policy:
      return self
    second = resources.second_policy
    if second is None or not resources.policies:
      raise errors.UserError(_BOTH_OR_NEITHER)
    if isinstance(second, policy_lib.PerSuiteCheckpoint):
      raise errors.UserError("--guide_checkpoint must be a single checkpoint.")
    for suite, policy in resources.policies.items():
      for_suite = policy_lib.for_suite(second, suite)
      _check_alike(policy.description, for_suite.description)
    return dataclasses.replace(self, second_digest=for_suite.digest)

  def identity(self) -> tuple[float, str]:
    """See `Intervention`."""
    # Adding zero makes one number of 0.0 and -0.0.
    return float(self.weight) + 0.0, self.second_digest

  def second_pass(
    self,
    frame: observations.Frame,
    hooks: sites.Hooks,
    capabilities: policy_lib.Capabilities,
  ) -> base.SecondPass:
    """Returns the same pass without language."""
    return base.SecondPass(
      frame=frame.replace(instruction=None),
      hooks=hooks,
      weight=self.weight,
      uses_second_policy=self.uses_second_policy,
      joint=_mix_logits if capabilities.is_autoregressive else None,
    )


def _mix_logits(
  policy: policy_lib.Policy,
  first: base.Pass,
  second: base.Pass,
  noise: jax.Array,
  weight: jax.Array,
) -> tuple[jax.Array, policy_lib.Record]:
  """Decodes both passes on shared tokens, since bins cannot be mixed."""
  if any(site in sites.ACTION for site in first.hooks.capture):
    raise errors.UserError(
      "Under guidance, this policy decodes two passes together, and their "
      "action sites cannot be captured. Capture prefix sites only."
    )
  if any(
    edit.site in sites.ACTION and edit.value_keys is not None
    for edit in first.hooks.edits
  ):
    raise errors.UserError(
      "Under guidance, this policy decodes two passes with different keys "
      "together, so action.attention cannot be patched. Use action.head_out."
    )
  context, record = policy_lib.encode(policy, *first)
  if first.hooks.taps.attention:
    # What is recorded is the instructed pass's attention, on its own tokens.
    _, decoded = policy_lib.decode(
      policy, first.weights, context, noise, first.hooks
    )
    record = record | decoded
  second_context, _ = policy_lib.encode(policy, *second)
  chunk = policy_lib.decode_guided(
    policy,
    weights=(first.weights, second.weights),
    contexts=(context, second_context),
    hooks=first.hooks,
    strength=weight,
  )
  return chunk, record


def _check_alike(
  first: policy_lib.Description, second: policy_lib.Description
) -> None:
  def settings(description: policy_lib.Description) -> dict[str, object]:
    return {
      "family": description.family,
      **description.settings,
      **description.suite_settings,
    }

  changes = errors.changed_flags(settings(first), settings(second))
  if not changes and first.stack != second.stack:
    changes = "its layers differ"
  if changes:
    raise errors.UserError(
      "Guidance mixes normalized actions, so --guide_checkpoint must have the "
      f"sizes, recipe and statistics of --checkpoint. In it, {changes}."
    )
