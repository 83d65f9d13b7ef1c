"""`run`: a policy's actions and activations on given frames."""

from collections.abc import Mapping, Sequence
import dataclasses
from typing import Any

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import layouts
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import gate
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import labels
from vlatrace_jax.plugins import policies
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import captures as captures_lib
from vlatrace_jax.runtime import capturing
from vlatrace_jax.runtime import querying

_NEEDS_A_SWEEP = (
  base.Need.INSTANCE_MASKS,
  base.Need.EDITABLE_TASK,
  base.Need.SECOND_POLICY,
  base.Need.GRASPS,
)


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
    captures: What was asked of each site, which may be only a part of it.
  """

  condition: str
  actions: np.ndarray
  activations: Mapping[str, np.ndarray]
  roles: np.ndarray | None = None
  tokens: np.ndarray | None = None
  action_roles: np.ndarray | None = None
  key_roles: np.ndarray | None = None
  captures: Mapping[str, captures_lib.Capture] = dataclasses.field(
    default_factory=dict
  )

  def __repr__(self) -> str:
    arrays = {"actions": self.actions, **self.activations}
    shapes = [f"{name} {list(array.shape)}" for name, array in arrays.items()]
    return f"<Output of {self.condition!r}: {', '.join(shapes)}>"


def run(
  policy: policy_lib.Policy,
  frames: Sequence[observations.Frame],
  condition: labels.Spec = "baseline",
  *,
  capture: Sequence[str | captures_lib.Capture] = (),
  noise: Any = None,
  seed: int = 0,
) -> Output:
  """Runs a policy once on each frame, with no simulator.

  Args:
    policy: From `models.load`.
    frames: From `frames`, or made with `Frame`.
    condition: A label such as `gen_no_image@3w1`, an intervention, or a list of
      them, which act together.
    capture: Sites to record, such as `prefix.resid_pre`. A `Capture` asks for
      part of one, or for its mean.
    noise: What denoising starts from, `[frames, *description.noise_shape]`.
    seed: Without `noise`, a frame's noise depends only on this and on the
      frame's place in the list.

  Returns:
    The actions and the captures.
  """
  actor, queries = prepare(policy, frames, condition, noise=noise, seed=seed)
  return answer(actor, queries, capture)


def prepare(
  policy: policy_lib.Policy,
  frames: Sequence[observations.Frame],
  condition: labels.Spec,
  *,
  noise: Any,
  seed: int,
) -> tuple[acting.Actor, list[querying.Query]]:
  """Checks the arguments of `run`, and returns a query for each frame."""
  frames = _check_frames(frames)
  errors.check_count("seed", seed, least=0, most=2**32 - 1)
  actor = _actor_for(policy)
  described = actor.description
  noise = _check_noise(noise, (len(frames), *described.noise_shape))
  if condition is None or (isinstance(condition, Sequence) and not condition):
    condition = "baseline"
  labels.refuse_needs([condition], _NEEDS_A_SWEEP, "run on frames alone")
  resources = base.Resources(policies={"frames": actor.policy}, frames=frames)
  parsed = building.parse(condition, described.stack, resources)
  gate.require(actor.policy, [parsed], lambda: frames)

  queries = [
    querying.Query(
      frame=frame,
      condition=parsed,
      noise_seed=querying.noise_seed(
        seed, suite="", task=0, trial=index, replan=0
      ),
      noise=None if noise is None else noise[index],
      index=index,
    )
    for index, frame in enumerate(frames)
  ]
  return actor, queries


def answer(
  actor: acting.Actor,
  queries: Sequence[querying.Query],
  capture: Sequence[str | captures_lib.Capture],
) -> Output:
  """Runs what `prepare` returned."""
  described, label = actor.description, queries[0].condition.label
  reducer = captures_lib.Reducer(capture, described, actor.layout)
  try:
    outputs, activations = capturing.run(actor, queries, reducer)
  finally:
    actor.release()  # So that `policy.release` frees all of the weights.

  actions = np.stack([output.actions for output in outputs])
  if not described.sites:
    return Output(label, actions, activations={})
  found = [actor.layout(output.inputs) for output in outputs]
  names = [
    layouts.token_names(actor.policy, output.inputs, layout.roles)
    for output, layout in zip(outputs, found, strict=True)
  ]
  return Output(
    condition=label,
    actions=actions,
    activations=activations,
    roles=_stack([layout.roles for layout in found], found),
    tokens=_stack(names, found),
    action_roles=np.stack([layout.action_roles for layout in found]),
    key_roles=_stack([layout.key_roles for layout in found], found),
    captures={
      site: reduction.capture for site, reduction in reducer.by_site.items()
    },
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


def _stack(
  arrays: Sequence[np.ndarray], of_frames: Sequence[layouts.Layout]
) -> np.ndarray:
  """Stacks the frames' roles or texts, padding each shorter prefix."""
  longest = max(len(layout.roles) for layout in of_frames)
  return np.stack(
    [
      captures_lib.pad_prefix(array, len(layout.roles), longest)
      for array, layout in zip(arrays, of_frames, strict=True)
    ]
  )
