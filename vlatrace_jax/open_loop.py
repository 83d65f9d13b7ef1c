"""`run`: a policy's actions and activations on given frames."""

import collections
from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import tokens as tokens_lib
from vlatrace_jax.conformance import gate
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions
from vlatrace_jax.interventions import labels
from vlatrace_jax.plugins import policies
from vlatrace_jax.runtime import acting

Role = tokens_lib.Role

_NEEDS_A_SWEEP = (
  base.Need.INSTANCE_MASKS,
  base.Need.EDITABLE_TASK,
  base.Need.SECOND_POLICY,
)
# Captures stay on the device until they are fetched, so few batches are queued.
_BATCHES_AT_ONCE = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Output:
  """What `run` returns. Every array has a first axis of frames.

  Where prompts differ in length, the shorter ones are padded at their end: the
  role there is `PADDING`, and the activations mean nothing. Roles and tokens
  are None for a user's own policy.

  Attributes:
    condition: The label of what was done.
    actions: The whole chunk in the robot's units, `[frames, horizon, values]`.
    activations: The captures, by site. `sites` gives their axes.
    roles: The `tokens.Role` of each token of the prefix, `[frames, tokens]`.
    tokens: The text of each, or a name such as `<main_image 12>`.
    action_roles: The role of each token of the `action` stack.
    key_roles: The role of each key of `action.attention`.
  """

  condition: str
  actions: np.ndarray
  activations: Mapping[str, np.ndarray]
  roles: np.ndarray | None = None
  tokens: np.ndarray | None = None
  action_roles: np.ndarray | None = None
  key_roles: np.ndarray | None = None

  def __repr__(self) -> str:
    arrays = {"actions": self.actions, **self.activations}
    shapes = [f"{name} {list(array.shape)}" for name, array in arrays.items()]
    return f"<Output of {self.condition!r}: {', '.join(shapes)}>"


def run(
  policy: policy_lib.Policy,
  frames: Sequence[observations.Frame],
  condition: labels.Spec = "baseline",
  *,
  capture: Sequence[str] = (),
  noise: Any = None,
  seed: int = 0,
) -> Output:
  """Runs a policy once on each frame, with no simulator.

  Args:
    policy: From `models.load`.
    frames: From `frames`, or made with `Frame`.
    condition: A label such as `gen_no_image@3w1`, an intervention, or a list of
      them, which act together.
    capture: Sites to record, such as `prefix.resid_pre`.
    noise: What denoising starts from, `[frames, *description.noise_shape]`.
    seed: Without `noise`, a frame's noise depends only on this and on the
      frame's place in the list.

  Returns:
    The actions and the captures.
  """
  frames = _check_frames(frames)
  errors.check_count("seed", seed, least=0, most=2**32 - 1)
  actor = _actor_for(policy)
  described = actor.description
  capture = [capture] if isinstance(capture, str) else list(capture or ())
  sites.check(capture, described.sites)
  noise = _check_noise(noise, (len(frames), *described.noise_shape))
  if condition is None or (isinstance(condition, Sequence) and not condition):
    condition = "baseline"
  labels.refuse_needs([condition], _NEEDS_A_SWEEP, "run on frames alone")
  resources = base.Resources(policies={"frames": actor.policy})
  parsed = conditions.parse(condition, described.stack, resources)
  gate.require(actor.policy, [parsed], lambda: frames)

  queries = [
    acting.Query(
      frame=frame,
      condition=parsed,
      noise_seed=acting.noise_seed(
        seed, suite="", task=0, trial=index, replan=0
      ),
      noise=None if noise is None else noise[index],
      capture=tuple(sorted(set(capture))),
    )
    for index, frame in enumerate(frames)
  ]
  outputs: list[acting.Output] = []
  try:
    size = _BATCHES_AT_ONCE * actor.batch_size * len(actor.devices)
    for first in range(0, len(queries), size):
      outputs += actor.run(queries[first : first + size])
  finally:
    actor.release()  # So that `policy.release` frees all of the weights.

  actions = np.stack([output.actions for output in outputs])
  if not described.sites:
    return Output(parsed.label, actions, activations={})
  layouts = [_layout(actor.policy, output.inputs) for output in outputs]
  lengths = [len(layout.roles) for layout in layouts]
  activations = {
    site: _stack_captures(
      site, [output.activations.pop(site) for output in outputs], lengths
    )
    for site in dict.fromkeys(capture)
  }
  return Output(
    condition=parsed.label,
    actions=actions,
    activations=activations,
    roles=_stack([layout.roles for layout in layouts], lengths, [0]),
    tokens=_stack([layout.tokens for layout in layouts], lengths, [0]),
    action_roles=np.stack([layout.action_roles for layout in layouts]),
    key_roles=_stack([layout.key_roles for layout in layouts], lengths, [0]),
  )


def _check_frames(frames: Any) -> list[observations.Frame]:
  fix = "Pass a list of frames, such as `vt.frames(...)` or `[vt.Frame(...)]`."
  if isinstance(frames, str | Mapping) or not np.iterable(frames):
    raise errors.UserError(f"frames is a {type(frames).__name__}. {fix}")
  frames = list(frames)
  if not frames:
    raise errors.UserError(f"frames is empty. {fix}")
  for index, frame in enumerate(frames):
    if not isinstance(frame, observations.Frame):
      kind = type(frame).__name__
      raise errors.UserError(f"frames[{index}] is a {kind}. {fix}")
  return frames


def _check_noise(noise: Any, shape: tuple[int, ...]) -> np.ndarray | None:
  if noise is None:
    return None
  fix = f"Pass finite numbers of shape {shape}, or leave it out."
  try:
    noise = np.asarray(noise, np.float32)
  except (TypeError, ValueError):
    raise errors.UserError(f"noise is not an array. {fix}") from None
  if noise.shape != shape:
    raise errors.UserError(f"noise has shape {noise.shape}. {fix}")
  if not np.isfinite(noise).all():
    raise errors.UserError(f"noise holds NaN or infinity. {fix}")
  return noise


def _actor_for(policy: Any) -> acting.Actor:
  """Returns an actor, which for one of our policies keeps its programs."""
  if isinstance(policy, str):
    raise errors.UserError(
      f"policy is the text {policy!r}. Open it with `vt.models.load` first."
    )
  if isinstance(policy, policy_lib.PerSuiteCheckpoint):
    raise errors.UserError(
      f"{policy.pattern} stands for one checkpoint for each suite. Choose one "
      'with `policy.for_suite("SUITE")`.'
    )
  if not policies.is_built_in(policy):
    if not isinstance(policy, policies.UserPolicy):
      policy = policies.UserPolicy(policy, "", {})
    return acting.Actor(policy)
  # Kept on the policy, since a cache elsewhere would keep its weights alive.
  # A copy of a policy inherits the attribute, and needs an actor of its own.
  actor = vars(policy).get("_open_loop_actor")
  if actor is None or actor.policy is not policy:
    actor = vars(policy)["_open_loop_actor"] = acting.Actor(policy)
  # Its copies on other devices would miss an edit of the weights.
  if vars(policy).get("_open_loop_digest") != (digest := policy.digest):
    actor.release()
    vars(policy)["_open_loop_digest"] = digest
  return actor


class _Layout(NamedTuple):
  """One frame's part of the fields of `Output` that name tokens."""

  roles: np.ndarray
  tokens: np.ndarray
  action_roles: np.ndarray
  key_roles: np.ndarray


def _layout(policy: Any, inputs: policy_lib.Inputs) -> _Layout:
  roles = np.asarray(policy.encoder_roles(inputs))
  roles = roles[roles != Role.ACTION]
  key_roles = np.asarray(policy.roles(inputs))
  # An action transformer that is apart from the encoder runs all its keys.
  has_encoder = policy.description.stack.encoder is not None
  action_roles = key_roles if has_encoder else key_roles[len(roles) :]

  names, counts = [], collections.Counter[int]()
  for role in roles.tolist():
    names.append(f"<{Role(role).name.lower()} {counts[role]}>")
    counts[role] += 1
  # The prompt ends the prefix, but OpenVLA puts its first token before images,
  # and SmolVLA puts the state after it.
  around_images = [*tokens_lib.IMAGE, Role.SOFT_PROMPT]
  first = np.flatnonzero(~np.isin(roles, around_images))[0]
  end = len(roles) - int(roles[-1] == Role.PROPRIO)
  rest = range(end - len(inputs.token_ids) + 1, end)
  texts = policy.token_strings(inputs.token_ids)
  for place, text in zip([first, *rest], texts, strict=True):
    names[place] = "" if roles[place] == Role.PADDING else text
  return _Layout(
    roles=roles,
    tokens=np.array(names),
    action_roles=action_roles,
    key_roles=key_roles,
  )


def _stack_captures(
  site: str, captures: Sequence[np.ndarray], lengths: Sequence[int]
) -> np.ndarray:
  """Stacks one site's captures, padding the axes that count prefix tokens."""
  if site == "prefix.attention":
    axes = [-2, -1]
  elif site == "action.attention":
    axes = [-1]
  else:
    axes = [1] if site in sites.PREFIX else []
  return _stack(captures, lengths, axes)


def _stack(
  arrays: Sequence[np.ndarray], lengths: Sequence[int], axes: Sequence[int]
) -> np.ndarray:
  """Stacks the frames' arrays, with zeros after each shorter prefix.

  Args:
    arrays: One for each frame.
    lengths: How many tokens each frame's prefix has.
    axes: Those that begin with the prefix's tokens.

  Returns:
    One array. A zero is `Role.PADDING` among roles, and empty among texts.
  """
  longest, padded = max(lengths), []
  for array, length in zip(arrays, lengths, strict=True):
    for axis in axes if length < longest else ():
      places = [length] * (longest - length)
      array = np.insert(array, places, np.zeros((), array.dtype), axis)
    padded.append(array)
  return np.stack(padded)
