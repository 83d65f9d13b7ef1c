"""`Intervention`: what every kind of change to an episode implements.

A kind is a frozen dataclass that overrides `identity`, and the methods for the
places where it acts. From the task to the actions, those are `on_task`,
`on_instruction`, `on_frame`, `on_forward`, `on_call` and `second_pass`. Listing
it in `kinds.KINDS` lets labels name it.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
import dataclasses
import enum
import re
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import jax
import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import layouts
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import alignment
from vlatrace_jax.interventions import notation
from vlatrace_jax.interventions import timing as timing_lib
from vlatrace_jax.system import files


class Need(enum.Enum):
  """What an intervention requires. The values are for error messages."""

  INSTANCE_MASKS = "instance masks from a simulator"
  EDITABLE_TASK = "one of our own environments, whose tasks can be edited"
  EMPTY_INSTRUCTION = "a policy that takes an empty instruction"
  SECOND_PASS = "a second forward pass"
  SECOND_POLICY = "a second checkpoint"
  EPISODE_STEP = "the step of the episode"
  GRASPS = "a rollout in one of our own environments, which detect a grasp"


class Place(NamedTuple):
  """The layers and heads that follow `@` in a label.

  Attributes:
    center: The middle layer of a window, if it is one.
    width: That window's width.
    heads: Some heads, or none for all of them.
    listed: Its layers, if it is no window. With neither, it has all layers.
  """

  center: int | None = None
  width: int = 1
  heads: tuple[int, ...] = ()
  listed: tuple[int, ...] = ()

  @property
  def suffix(self) -> str:
    """How a label says it."""
    layers = notation.write_numbers(self.listed) or "all"
    if self.center is not None:
      layers = f"{self.center}w{self.width}"
    text = layers + "".join(f"h{head}" for head in self.heads)
    return "" if text == "all" else f"@{text}"

  def layers(self, depth: int) -> Sequence[int]:
    """Returns its layers in a transformer, or refuses those outside it."""
    if self.center is not None:
      return knockout_lib.window(self.center, self.width, depth)
    for layer in self.listed:
      errors.check_count("layer", layer, least=0, most=depth - 1)
    return self.listed or range(depth)


@dataclasses.dataclass(frozen=True)
class Resources:
  """What a run has, for its interventions to draw on.

  Attributes:
    policies: The policy of each suite, by the suite's name.
    tasks: Each simulated suite, with the numbers of the tasks that are run.
    edits: A user's list of edits, in place of the built-in one.
    second_policy: Another checkpoint, for second passes.
    frames: Those that are run, if they are known beforehand.
    max_steps: The longest that an episode is rolled out for.
    seed: That of a sweep, for what `on_task` draws.
    served_tasks: Like `tasks`, for an `editing.ServedSuite`, of whose scenes
      nothing is known.
  """

  policies: Mapping[str, policy_lib.Policy] = dataclasses.field(
    default_factory=dict
  )
  tasks: Sequence[tuple[env.Suite, Sequence[int]]] = ()
  edits: files.PathLike | None = None
  second_policy: policy_lib.Policy | None = None
  frames: Sequence[observations.Frame] = ()
  max_steps: int | None = None
  seed: int | None = None
  served_tasks: Sequence[tuple[Any, Sequence[int]]] = ()

  @property
  def description(self) -> policy_lib.Description:
    """That of the first policy. All of a run's policies have the same sizes."""
    if not self.policies:
      raise errors.UserError("This condition cannot be built without a policy.")
    return next(iter(self.policies.values())).description


NO_RESOURCES = Resources()


class Start(NamedTuple):
  """Names an episode, whatever its condition."""

  suite: str
  task: int
  trial: int


class Scene(NamedTuple):
  """What is known of a frame beside what the policy sees.

  All but the seed is filled in only for `Need.INSTANCE_MASKS`.

  Attributes:
    seed: Whole numbers that name the frame, alike under every condition. Draw
      anything random from `np.random.default_rng(scene.seed)`.
    instances: What each value of a mask stands for.
    targets: The instances that the task is about.
    masks: Indices into `instances`, `[cameras, height, width]`, in the order of
      the frame's images.
    objects: What the instances look like, in one of our own environments.
  """

  seed: Any = None
  instances: tuple[str, ...] = ()
  targets: tuple[str, ...] = ()
  masks: np.ndarray | None = None
  objects: task_lib.SceneObjects | None = None

  def episode_rng(self) -> np.random.Generator:
    """Returns a generator that gives the same at every call of an episode."""
    return np.random.default_rng(self.seed[:-1])  # The last counts the calls.


class DeviceEdit(NamedTuple):
  """What `on_frame` does, for images that stay on the device.

  Attributes:
    function: A pure JAX function of one frame's stacked images, its instance
      masks and `arguments`, which returns images of the same shape. Frames with
      the same function are edited in one call.
    arguments: A pytree of arrays.
  """

  function: Callable[[Any, Any, Any], jax.Array]
  arguments: Any


class Pass(NamedTuple):
  """The arguments of one forward pass, inside `jit`."""

  weights: Any
  inputs: policy_lib.Inputs
  hooks: sites.Hooks


# Maps the policy, both passes, the noise and `SecondPass.weight` to a chunk of
# normalized actions, and a record of what the first pass's hooks ask for.
JointForward = Callable[
  [policy_lib.Policy, Pass, Pass, jax.Array, jax.Array],
  tuple[jax.Array, policy_lib.Record],
]


class SecondPass(NamedTuple):
  """Another forward pass with the same noise, on which the actions depend.

  Attributes:
    frame: What it is shown. If it has no images, it shares the first pass's,
      which are on the device.
    hooks: What it changes and records.
    weight: Without `joint`, the two passes run as ordinary rows of a batch, and
      their actions are mixed as `weight * first + (1 - weight) * second`.
    uses_second_policy: Whether `Resources.second_policy` runs it.
    joint: Runs both passes in one compiled program, for when one needs more of
      the other than its actions. Use the same function for every frame.
  """

  frame: observations.Frame
  hooks: sites.Hooks
  weight: float = 1.0
  uses_second_policy: bool = False
  joint: JointForward | None = None


class FrameSet(NamedTuple):
  """Some frames, and a digest of all that a policy reads of them."""

  frames: Sequence[observations.Frame]
  digest: str


class Donor(NamedTuple):
  """A pass whose activations an edit takes. It runs in the same program.

  Attributes:
    condition: What it is run under: a label, an intervention or a list of them.
    frames: Those that one is drawn from at each call. By default it gets the
      same frame, as it was before any intervention.
  """

  condition: Any
  frames: FrameSet | None = None


class RoleMeans(NamedTuple):
  """A site's mean activations.

  Attributes:
    values: Like those of one frame, with one token for each role.
    places: Which of those tokens each `tokens.Role` has. Negative for none.
  """

  values: np.ndarray
  places: np.ndarray


class Call(Protocol):
  """One call of the policy, for hooks that differ from frame to frame."""

  @property
  def description(self) -> policy_lib.Description:
    """That of the policy."""

  @property
  def index(self) -> int | None:
    """The frame's place in `Resources.frames`, if it is one of those."""

  @property
  def scene(self) -> Scene:
    """What else is known of the frame."""

  def tokens(self) -> alignment.Tokens:
    """Returns the tokens of what the policy is shown."""

  def words(self) -> layouts.Words:
    """Returns the words of the instruction that it is given."""

  def donor_tokens(self) -> alignment.Tokens:
    """Returns those of the condition's `Donor`."""

  def role_means(self, site: str, frames: FrameSet) -> RoleMeans:
    """Returns the baseline's mean at a site, over frames and like tokens."""

  def report(self, sentence: str) -> None:
    """Tells the user, once, that part of an intervention was left out."""


class Intervention(abc.ABC):
  """One change to how an episode is run. By default it changes nothing.

  Attributes:
    kind: The name of its kind, which goes into digests and so must never
      change. By default the class's name; it is not inherited.
    syntax: How its terms are written in a label, for error messages.
    once_per_condition: Whether a condition may have only one of this kind.
    has_layers: Whether it takes a place such as `@14w3`. See `at`.
    keeps_blanks: Whether a user's name follows `=`, in which blanks count.
    timing: When it acts, if it was made in Python. A label's terms have theirs.
  """

  kind: ClassVar[str]
  syntax: ClassVar[tuple[str, ...]] = ()
  once_per_condition: ClassVar[bool] = False
  has_layers: ClassVar[bool] = False
  keeps_blanks: ClassVar[bool] = False
  timing: timing_lib.Timing = timing_lib.ALWAYS

  def __init_subclass__(cls) -> None:
    super().__init_subclass__()
    if "kind" not in vars(cls):
      cls.kind = cls.__name__

  @abc.abstractmethod
  def identity(self) -> Any:
    """Returns all that decides its effect, as JSON's types or arrays.

    It is called after `bind`. Stored episodes are reused whenever the kind and
    the identity are the same, so leave nothing out.
    """

  @property
  def needs(self) -> frozenset[Need]:
    """What it requires. It must be known before `bind`."""
    return frozenset()

  @property
  def label(self) -> str | None:
    """Its name in results, if it was not made from a label and has one."""
    return None

  def as_term(self) -> str | None:
    """Returns a term that describes it, if it can, once it is bound."""
    return None

  @property
  def has_heads(self) -> bool:
    """Whether its place may name heads."""
    return self.has_layers

  @property
  def is_open(self) -> bool:
    """Whether it was made in Python without a place, so a sweep moves it."""
    return False

  @property
  def edited_sites(self) -> tuple[str, ...]:
    """The sites that `on_call` may edit, for checks before the first call."""
    return ()

  @property
  def donor(self) -> Donor | None:
    """The pass that its edits with `from_donor` need, if any."""
    return None

  @property
  def acts_on_calls(self) -> bool:
    """Whether `on_call` is to be called."""
    return self.overrides("on_call")

  # From a label to a run.

  @classmethod
  def parse(cls, term: str) -> Self | None:
    """Reads a term of a label, or returns None if it is of another kind."""
    return None

  def at(self, place: Place) -> Self:
    """Returns a copy limited to some layers and heads, if it `has_layers`."""
    raise errors.UserError(f"{self.kind} acts in no layer.")

  def transformer(self, stack: knockout_lib.Stack) -> knockout_lib.Stack:
    """Returns the transformer whose layers and heads its place counts."""
    return stack

  def check_beside(self, others: Sequence["Intervention"]) -> None:
    """Refuses to share a condition with some others."""
    del others

  @classmethod
  def check_resources(
    cls, used: Sequence["Intervention"], resources: Resources
  ) -> None:
    """Refuses this kind's resources, given all the interventions of a run."""
    del used, resources

  def bind(self, stack: knockout_lib.Stack, resources: Resources) -> Self:
    """Returns a copy that is ready for one run, or says why it cannot be."""
    return self

  def with_donor_label(self, label: str) -> Self:
    """Returns a copy that knows its donor's label, for `as_term`."""
    return self

  def control(self) -> "Intervention | None":
    """Returns one that changes as much, but something else, if there is one."""
    return None

  # Where it acts.

  def applies_to(self, suite: str, task: int) -> bool:
    """Returns whether a task is run under it at all."""
    return True

  def on_task(self, task: task_lib.TaskSpec, start: Start) -> task_lib.TaskSpec:
    """Changes an episode's task. It must list `Need.EDITABLE_TASK`."""
    return task

  def for_episode(self, scene: Scene) -> Self:
    """Returns a copy whose `on_instruction` can draw from the scene's seed."""
    return self

  def on_instruction(self, instruction: str | None) -> str | None:
    """Changes what the policy is told. None means no language at all."""
    return instruction

  def on_frame(
    self, frame: observations.Frame, scene: Scene
  ) -> observations.Frame:
    """Returns a changed copy of an observation, on the host."""
    return frame

  def on_device(self, scene: Scene) -> DeviceEdit | None:
    """Offers a faster `on_frame` for environments that are drawn in JAX."""
    return None

  def on_forward(self, hooks: sites.Hooks) -> sites.Hooks:
    """Changes what happens inside the policy. It is called once for a run."""
    return hooks

  def on_call(self, hooks: sites.Hooks, call: Call) -> sites.Hooks:
    """Adds what differs from frame to frame, straight after `on_forward`."""
    return hooks

  def second_pass(
    self,
    frame: observations.Frame,
    hooks: sites.Hooks,
    capabilities: policy_lib.Capabilities,
  ) -> SecondPass | None:
    """Adds a pass, given the first one's. It must list `Need.SECOND_PASS`."""
    return None

  def overrides(self, method: str) -> bool:
    """Returns whether its kind defines one of the methods above."""
    return getattr(type(self), method) is not getattr(Intervention, method)


def check_name(name: Any) -> None:
  """Refuses a name that would not read as one term of a label."""
  if not isinstance(name, str) or not re.fullmatch(r"[\w.=-]+", name):
    raise errors.UserError(
      f"{name!r} cannot name an intervention. Use only letters, digits and the "
      "signs _ . = -"
    )
