"""The episodes that a sweep asks for, and whether a folder can take them."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import functools
from typing import Any

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import editing
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import manifest as manifest_lib
from vlatrace_jax.storage import store


@dataclasses.dataclass(frozen=True)
class Part:
  """One suite's share of a sweep.

  Attributes:
    suite: The suite.
    tasks: Which of its tasks.
    trials: How many starts of each, from the first.
    max_steps: After how many actions an episode fails.
  """

  suite: env.Suite
  tasks: tuple[int, ...]
  trials: int
  max_steps: int

  @classmethod
  def of(
    cls,
    suite: env.Suite,
    tasks: Sequence[int] | None,
    trials: int,
    max_steps: int | None,
  ) -> "Part":
    """Checks a request. None stands for all tasks, and the suite's limit."""
    errors.check_count("trials", trials)
    if max_steps is None:
      max_steps = suite.max_steps
    errors.check_count("max_steps", max_steps)
    chosen = env.choose_tasks(suite, tasks)
    for task in chosen:
      if trials > (most := suite.trials(task)):
        raise errors.UserError(
          f"trials={trials} is more than the {most} starts that {suite.name} "
          f"has for task {task}. Use {most} or fewer."
        )
    return cls(suite, chosen, int(trials), int(max_steps))

  def caveats(self, task: int) -> list[str]:
    """Returns why a task's results cannot be compared with published ones."""
    cut = manifest_lib.step_caveats(self.max_steps, self.suite.max_steps)
    return [*self.suite.caveats(task), *cut]


@dataclasses.dataclass(frozen=True)
class Plan:
  """A sweep.

  Attributes:
    parts: Its suites.
    conditions: Its conditions.
    policies: The one that plays each suite.
    pattern: Their checkpoints' name, if each suite has its own.
    own_settings: What else alters an episode, by the flag that sets it.
    attention: What is recorded, as `recording.Attention.resolve` has it.
  """

  parts: Sequence[Part]
  conditions: Sequence[conditions_lib.Condition]
  policies: Mapping[str, policy.Policy]
  pattern: str | None
  own_settings: Mapping[str, Any]
  attention: Mapping[str, Any]

  def __post_init__(self) -> None:
    first = self._described
    for name, other in self.policies.items():
      changes = errors.changed_flags(
        self._split(first)[0], self._split(other.description)[0]
      )
      if changes or other.description.stack != first.stack:
        raise errors.UserError(
          f"The checkpoint for {name} is not like the first of {self.pattern} "
          f"({changes or 'its layers differ'}). Give it a run of its own."
        )

  @property
  def settings(self) -> dict[str, Any]:
    """All that alters an episode in every suite, by the flag that sets it."""
    return self._split(self._described)[0] | dict(self.own_settings)

  @property
  def origins(self) -> dict[str, str]:
    """Where the model's files came from."""
    if self.pattern is None:
      return dict(self._described.origins)
    shared = {
      name: origin
      for name, origin in self._described.origins.items()
      if name in (policy.KEPT_DEFAULTS, policy.RATES_SOURCE)
    }
    return {"checkpoint": self.pattern, **shared} | {
      f"checkpoint for {name}": it.description.origins["checkpoint"]
      for name, it in self.policies.items()
    }

  @functools.cached_property
  def checkpoint_digest(self) -> str:
    """What the manifest says of the weights, which are read for it."""
    if self.pattern is not None:
      return store.ONE_FOR_EACH_SUITE
    return self.policies[self.parts[0].suite.name].digest

  def caveats(self, part: Part, task: int) -> list[str]:
    """Returns those of a task, and of the engine that plays it."""
    of_engine: Any = getattr(part.suite, "engine_caveats", lambda _: [])
    return [*part.caveats(task), *of_engine(self.own_settings["physics"])]

  def suite_settings(self, part: Part) -> dict[str, Any]:
    """Returns all else that alters the episodes of one suite."""
    _, own = self._split(self.policies[part.suite.name].description)
    return {"max_steps": part.max_steps, "env_seed": part.suite.env_seed, **own}

  @property
  def _described(self) -> policy.Description:
    return self.policies[self.parts[0].suite.name].description

  def _split(self, described: policy.Description) -> tuple[dict, dict]:
    several = self.pattern is not None
    return manifest_lib.policy_settings(described, one_of_several=several)

  @functools.cached_property
  def digests(self) -> dict[str, str]:
    """The digest of each label's condition."""
    return {condition.label: condition.digest for condition in self.conditions}

  @functools.cached_property
  def distinct(self) -> dict[str, conditions_lib.Condition]:
    """The first condition with each effect, by its digest."""
    first: dict[str, conditions_lib.Condition] = {}
    for condition in self.conditions:
      first.setdefault(condition.digest, condition)
    return first

  def keys(self) -> Iterator[store.Key]:
    """Yields every episode once, a condition at a time within each suite."""
    for part in self.parts:
      name = part.suite.name
      for digest, condition in self.distinct.items():
        for task in part.tasks:
          if condition.applies_to(name, task):
            for trial in range(part.trials):
              yield store.Key(digest, name, task, trial)

  def episode(self, key: store.Key) -> rollout.Episode:
    """Returns what is played for a key."""
    condition = self.distinct[key.condition_digest]
    return rollout.Episode(condition, key.task, key.trial)

  def edited_tasks(
    self, part: Part, tasks: Sequence[int]
  ) -> list[tuple[int, task_lib.TaskSpec]]:
    """Returns each way in which the conditions change some tasks."""
    edited = []
    for condition in self.distinct.values():
      for task in tasks:
        if condition.applies_to(part.suite.name, task):
          for trial in range(part.trials):
            spec = condition.task_spec(part.suite, task, trial)
            if spec is not None and (task, spec) not in edited:
              edited.append((task, spec))
    return edited

  def open(
    self, part: Part, tasks: Sequence[int], slots: int | None
  ) -> env.Env:
    """Builds the world of some tasks, for all their edits too."""
    edited = self.edited_tasks(part, tasks)
    given: dict[str, Any] = {"edited": edited} if edited else {}
    physics = self.own_settings["physics"]
    if slots is None and hasattr(part.suite, "slots_for"):
      # Stored episodes count too, so that a resumed run has the same shapes.
      slots = part.suite.slots_for(
        len(self.distinct) * len(tasks) * part.trials
      )
    return part.suite.open(tasks, physics=physics, slots=slots, **given)

  def check_playable(self) -> None:
    """Refuses what a suite would be found to lack in mid-sweep."""
    for part in self.parts:
      part.suite.check_ready(part.tasks, self._described.cameras)
    suites = {part.suite.name: part.suite for part in self.parts}
    for key in self.keys():
      episode = self.episode(key) if key.trial == 0 else None
      if episode and (self.attention or episode.condition.needs_instance_masks):
        suite = suites[key.suite]
        env.targets(suite, key.task, episode.edited_task(suite))

  def check_fits(self, record: store.Record) -> None:
    """Refuses whatever would alter an episode that a folder holds."""
    self._intent.check_fits(record)
    parts = {part.suite.name: part for part in self.parts}
    starts = {key[1:]: entry.start for key, entry in record.entries.items()}
    for (name, task, trial), start in starts.items():
      part = parts.get(name)
      if not part or task not in part.tasks or trial >= part.suite.trials(task):
        continue
      if start != part.suite.fingerprint(task, trial):
        raise errors.UserError(
          f"Trial {trial} of {name} task {task} would not start as it did in "
          f"{record.folder}: its scene or its recorded starts (--starts_dir) "
          "have changed. Choose another --output_dir."
        )

  def enter(self, record: store.Record, **run: Any) -> None:
    """Adds the plan to the manifest of a folder that it fits."""
    self._intent.enter(record, self.checkpoint_digest, **run)
    for digest, condition in self.distinct.items():
      if stored := editing.as_stored(condition.interventions):
        edits = record.manifest.edits.setdefault(digest, {})
        for name, tasks in stored.items():
          edits.setdefault(name, {}).update(tasks)

  @functools.cached_property
  def _intent(self) -> manifest_lib.ManifestUpdate:
    suites = {}
    for part in self.parts:
      name = part.suite.name
      suites[name] = manifest_lib.Suite(
        self.suite_settings(part),
        part.suite.tasks,
        {task: _task_as_stored(part.suite, task) for task in part.tasks},
        {task: self.caveats(part, task) for task in part.tasks},
        self.policies[name].description.published_rates.get(name),
      )
    return manifest_lib.ManifestUpdate(
      *(self.settings, self.digests, suites, self.parts[0].trials),
      *(self.attention, self.origins),
    )

  @contextlib.contextmanager
  def holding_weights(
    self, writer: store.Writer, parts: Sequence[Part]
  ) -> Iterator[None]:
    """Reads and checks some suites' own checkpoint, and frees it afterwards."""
    if self.pattern is None:
      yield
      return
    model = self.policies[parts[0].suite.name]
    try:
      wanted = {"checkpoint": model.digest}
      with writer.lock():
        for name in (part.suite.name for part in parts):
          stored = writer.manifest.suites[name]
          if any(key.suite == name for key in writer.entries) or (
            "checkpoint" in stored and writer.other_shards_active
          ):
            before = {"checkpoint": stored.get("checkpoint")}
            writer.refuse_changes(before, wanted, f" of {name}")
          stored |= wanted
        writer.save_manifest()
      yield
    finally:
      model.release()


def _task_as_stored(suite: env.Suite, task: int) -> dict[str, Any]:
  stored: dict[str, Any] = {"instruction": suite.tasks[task].instruction}
  stored |= {"targets": [], "goals": {}}
  if isinstance(suite, env.ProbedSuite):
    brief, owners = suite.brief(task), suite.scenery(task).owners
    targets = [owners.get(name, name) for name in brief.targets]
    stored["targets"] = list(dict.fromkeys(filter(None, targets)))
    for goal in brief.goals if brief.first_goal_ends else ():
      subject = goal.predicates[0][1]
      stored["goals"][goal.name] = {
        "label": goal.label,
        "subject": owners.get(subject, subject),
      }
  return stored
