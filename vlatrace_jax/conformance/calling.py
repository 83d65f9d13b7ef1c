"""Calls a user's policy on single observations, and checks what comes back."""

from collections.abc import Iterator, Sequence
import contextlib
import copy
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import robot
from vlatrace_jax import tokens
from vlatrace_jax.plugins import problems

Problem = problems.Problem
Role = tokens.Role

TRACED = (
  "It is traced by `jax.jit`, for one example: use `jax.numpy`, and no Python "
  "`if` on its inputs or the knockout."
)
ATTENTION_TAP = policy_lib.Taps(attention=True)

_STARTS = 3
_DEFAULT_IMAGE_SIZE = 224


def random_frames(
  description: policy_lib.Description,
) -> list[observations.Frame]:
  """Returns frames of its robot or LIBERO's, for when there is no suite."""
  trained = description.robot or robot.SINGLE_ARM
  state_width = trained.state_width or robot.SINGLE_ARM.state_width
  rng, side = np.random.default_rng(0), description.direct_image_size
  shape = (len(description.cameras), *[side or _DEFAULT_IMAGE_SIZE] * 2, 3)
  return [
    observations.Frame.from_stacked(
      "put the bowl on the plate",
      description.cameras,
      rng.integers(0, 256, shape, np.uint8),
      rng.uniform(-0.1, 0.1, state_width),
    )
    for _ in range(_STARTS)
  ]


def first_frames(
  suite: env.Suite, tasks: Sequence[int], cameras: Sequence[str], physics: str
) -> list[observations.Frame]:
  """Returns the first observations of a few episodes in one scene."""
  group = suite.group_by_scene(tasks)[0]
  starts = [
    (task, trial)
    for trial in range(_STARTS)
    for task in group
    if trial < suite.trials(task)
  ]
  found = []
  with contextlib.closing(
    suite.open(group, physics=physics, slots=1)
  ) as environment:
    for task, trial in starts[:_STARTS]:
      with problems.blamed_on("world.reset", f"Let it start task {task}."):
        environment.reset(0, task, trial)
      seen = environment.observe([0], cameras)
      images, state = np.array(seen.images[0]), np.array(seen.state[0])
      text = suite.tasks[task].instruction
      found.append(
        observations.Frame.from_stacked(text, cameras, images, state)
      )
  return found


def with_random_images(
  frame: observations.Frame, seed: int = 0
) -> observations.Frame:
  """Returns a frame whose images are noise."""
  rng = np.random.default_rng([1, seed])
  return frame.replace(
    images={
      camera: rng.integers(0, 256, np.shape(image), np.uint8)
      for camera, image in frame.images.items()
    }
  )


def prepare(policy: Any, frame: observations.Frame) -> policy_lib.Inputs:
  """Returns a frame's inputs, or refuses those that a sweep cannot batch."""
  text = frame.instruction or ""
  images = policy_lib.images_of(frame, policy.description)
  fix = (
    f"Let it take the text {text!r}, images of "
    f"{problems.describe(images)} and a state of "
    f"{problems.describe(frame.state)}."
  )
  with problems.blamed_on("policy.prepare", fix):
    inputs = policy.prepare(text, images, copy.copy(frame.state))
  problems.refuse(_input_faults(inputs))
  return inputs


def role_counts(policy: Any, inputs: policy_lib.Inputs) -> np.ndarray:
  """Counts each role's tokens, up to 2. Roles outside the prompt get 2."""
  description = policy.description
  counts = np.bincount(np.asarray(inputs.text_roles), minlength=len(Role))
  absent = {*tokens.TEXT, *description.stack.text, Role.PADDING}
  if set(description.cameras) <= tokens.OF_CAMERA.keys():
    absent |= set(tokens.NUMBERED_CAMERAS)
    absent |= {
      role
      for camera, role in tokens.OF_CAMERA.items()
      if camera not in description.cameras
    }
  counts[[role for role in Role if role not in absent and not counts[role]]] = 2
  return np.minimum(counts, 2)


def noise(description: policy_lib.Description, seed: int = 0) -> np.ndarray:
  """Returns the noise of one call."""
  rng = np.random.default_rng([2, seed])
  return rng.standard_normal(description.noise_shape, np.float32)


def are_close(first: Any, second: Any, weights: Any) -> bool:
  """Returns whether two programs' actions differ by no more than rounding."""
  coarse = jax.default_backend() != "cpu" or any(
    getattr(leaf, "itemsize", 4) == 2 for leaf in jax.tree.leaves(weights)
  )
  first, second = (
    np.asarray(actions, np.float32) for actions in (first, second)
  )
  most = (5e-2 if coarse else 1e-4) * np.abs(np.nan_to_num(first)).max()
  return first.shape == second.shape and np.allclose(
    first, second, rtol=0, atol=most, equal_nan=True
  )


class Programs:
  """A policy's ways from weights, inputs, noise and a knockout to actions.

  Each returns the actions and `decode`'s record, and compiles on first use.

  Attributes:
    plain: As in a sweep.
    tapped: With the taps of attention and hidden states.
    with_attention: As in a sweep that records attention.
    shared: As in a screen, where `encode` is given no knockout.
    mixed: As when a `policy.TokenPolicy` mixes two passes, at a weight of 1.
  """

  def __init__(self, policy: Any):
    self._policy = policy
    both = policy_lib.Taps(hidden=True, attention=True)
    self.plain = jax.jit(self._act)
    self.tapped = jax.jit(functools.partial(self._act, taps=both))
    self.with_attention = jax.jit(
      functools.partial(self._act, taps=ATTENTION_TAP)
    )
    self.shared = jax.jit(functools.partial(self._act, share=True))
    self.mixed = jax.jit(self._mix)

  def _act(
    self,
    weights: Any,
    inputs: policy_lib.Inputs,
    noise: Any,
    knockout: knockout_lib.Knockout,
    share: bool = False,
    **taps: policy_lib.Taps,
  ) -> tuple[jax.Array, policy_lib.Record]:
    policy, description = self._policy, self._policy.description
    fix = "Let it take `taps`, a `policy.Taps`." if taps else TRACED
    early = jax.tree.map(jnp.zeros_like, knockout) if share else knockout
    with problems.blamed_on("policy.encode", fix):
      encoded = policy.encode(weights, inputs, early, **taps)
    context, _ = pair("encode", "context", encoded)
    with problems.blamed_on("policy.decode", fix):
      decoded = policy.decode(weights, context, noise, knockout, **taps)
    actions, record = pair("decode", "actions", decoded)
    if not (
      getattr(actions, "ndim", 0) == 2
      and jnp.issubdtype(actions.dtype, jnp.floating)
      and len(actions) >= description.replan_steps
    ):
      raise problems.RefusalError(
        Problem(
          "policy.decode",
          f"Its actions are {problems.describe(actions)}.",
          "Return floats, [steps, values], with at least the "
          f"{description.replan_steps} steps of `description.replan_steps`.",
        )
      )
    return actions, dict(record) if taps else {}

  def _mix(
    self, weights: Any, inputs: Any, noise: Any, knockout: Any
  ) -> tuple[jax.Array, policy_lib.Record]:
    del noise
    with problems.blamed_on("policy.decode_guided", TRACED):
      context, _ = self._policy.encode(weights, inputs, knockout)
      actions = self._policy.decode_guided(
        (weights, weights), (context, context), knockout, jnp.float32(1)
      )
    return actions, {}


def pair(method: str, first: str, returned: Any) -> tuple[Any, Any]:
  """Returns what `encode` or `decode` did, if it is a value and a record."""
  is_pair = type(returned) is tuple and len(returned) == 2
  if is_pair and isinstance(returned[1], dict):
    return returned
  fault = f"It returns {problems.describe(returned)}, not a pair with a dict."
  fix = f"Return ({first}, {{}}), with any taps in the dict."
  raise problems.RefusalError(Problem(f"policy.{method}", fault, fix))


def weights_of(policy: Any) -> Any:
  """Returns a policy's weights, if `jit` can take them."""
  with problems.blamed_on("policy.weights", "Let them be read."):
    weights = policy.weights
  if odd := _not_arrays(weights):
    fix = "Use a pytree of arrays, and keep all else in the policy itself."
    raise problems.RefusalError(
      Problem("policy.weights", f"They hold {odd[0]}.", fix)
    )
  return weights


def _not_arrays(tree: Any) -> list[str]:
  return [
    problems.describe(leaf)
    for leaf in jax.tree.leaves(tree)
    if not isinstance(leaf, jax.Array | int | float)
    and not (
      isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OUS"
    )
  ]


def _input_faults(inputs: Any) -> Iterator[Problem]:
  def problem(fault: str, fix: str) -> Problem:
    return Problem("policy.prepare", fault, fix)

  if not isinstance(inputs, policy_lib.Inputs):
    fault = f"It returns a {type(inputs).__name__}."
    yield problem(fault, "Return a `policy.Inputs`.")
    return
  if odd := _not_arrays(inputs):
    yield problem(f"Its inputs hold {odd[0]}.", "Return arrays of numbers.")
  ids, roles = inputs.token_ids, inputs.text_roles
  if not (
    getattr(roles, "ndim", 0) == 1
    and roles.dtype.kind in "iu"
    and getattr(ids, "shape", ())[:1] == roles.shape
    and np.isin(roles, list(Role)).all()
  ):
    yield problem(
      f"Its `token_ids` are {problems.describe(ids)} and its `text_roles` "
      f"{problems.describe(roles)}.",
      "Return two integer arrays, with a `tokens.Role` for each token.",
    )
