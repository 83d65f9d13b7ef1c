"""X-VLA outside LIBERO, as its authors serve it: 20 values in, and 20 out.

The benchmark's adapter converts both, since each lays rotations and grippers
out in its own way.
"""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import patches
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import tokens
from vlatrace_jax.models import benchmarks
from vlatrace_jax.models.xvla import network
from vlatrace_jax.models.xvla import policy

Role = tokens.Role

_CAMERAS = ("main", "wrist", "second_wrist")


class _Usual(NamedTuple):
  cameras: int
  domain_id: int
  replan_steps: int


_USUAL = {
  benchmarks.CALVIN: _Usual(2, 2, 20),
  benchmarks.BRIDGE: _Usual(1, 0, 30),
  benchmarks.ROBOTWIN: _Usual(3, 6, 30),
}


class Policy(policy.Policy):
  """Get one from `for_suite` of the policy that `models.load` returns."""

  def __init__(self, of_libero: policy.Policy, suite: str):
    vars(self).update(vars(of_libero))
    self._stretches = True  # lerobot's copies were trained by the authors too.
    described, usual = of_libero.description, _USUAL[suite]
    if self._config.views < usual.cameras:
      raise errors.UserError(
        f"{suite} has {usual.cameras} cameras, and this X-VLA takes "
        f"{self._config.views} views. Raise {errors.option('view_count')}."
      )
    if (domain := described.settings["domain_id"]) != usual.domain_id:
      logging.getLogger(__name__).warning(
        "X-VLA runs in domain %d, and the released models know %s as domain "
        "%d. Check %s.",
        domain,
        suite,
        usual.domain_id,
        errors.option("domain_id"),
      )
    replan = described.replan_steps
    if "replan_steps" not in self._chosen:
      replan = min(replan, usual.replan_steps)
    # These benchmarks' adapters always feed it the pose that it commanded.
    settings = {**described.settings, "replan_steps": replan}
    if not settings.pop("proprio", None) and "proprio" in self._chosen:
      raise errors.UserError(
        f"On {suite}, X-VLA is always fed the pose that it commanded. Leave "
        f"out {errors.option('proprio')}."
      )
    self.changed_defaults = {}
    assert described.patches is not None
    self.description = dataclasses.replace(
      described,
      cameras=_CAMERAS[: usual.cameras],
      stack=policy.actor_stack(
        self._config, usual.cameras, described.stack.encoder
      ),
      replan_steps=replan,
      settings=settings,
      suite_settings={"resize": "bicubic"},
      patches=patches.Geometry(described.patches.grid, leading=1),
      action_values=None if suite == benchmarks.ROBOTWIN else 10,
    )

  def prepare(
    self, instruction: str, images: np.ndarray, state: np.ndarray
  ) -> policy_lib.Inputs:
    """Resizes and tokenizes one observation. No picture is turned."""
    images = policy_lib.check_images(images, self.description)
    state = policy_lib.check_state(state, network.ACTION_WIDTH)
    inputs = self._inputs(instruction, images)
    return inputs._replace(state=self._network_state(state))

  def encode(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    knockout: knockout_lib.Knockout,
    **others: Any,
  ) -> tuple[Any, policy_lib.Record]:
    """See `base.Policy.encode`."""
    context, record = super().encode(weights, inputs, knockout, **others)
    return context._replace(roles=self._context_roles(inputs)), record

  def to_env(self, actions: np.ndarray, state: np.ndarray) -> np.ndarray:
    """Returns both arms' position, two columns of a rotation, and gripper."""
    return self.scalings.unnormalize_actions(np.asarray(actions, float))

  def _context_roles(self, inputs: policy_lib.Inputs) -> jax.Array:
    count = self._florence.view_tokens(self._size)
    views = np.arange(1, self._config.views).repeat(count)
    real = views < len(self.description.cameras)
    encoded = super()._context_roles(inputs)[: -len(views)]
    return jnp.append(
      encoded, np.where(real, Role.WRIST_IMAGE, Role.EMPTY_IMAGE)
    )
