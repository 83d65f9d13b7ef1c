"""The episodes that a sweep asks for, and whether a folder can take them."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import functools
from typing import Any

from vlatrace_jax import conditions as conditions_lib
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy
from vlatrace_jax import rollout
from vlatrace_jax.behaviour import editing
from vlatrace_jax.runs import store

USUAL_RENDERER = "gl"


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
    found = list(self.suite.caveats(task))
    if self.max_steps != self.suite.max_steps:
      found.append(
        f"episodes end after {self.max_steps} steps instead of "
        f"{self.suite.max_steps}"
      )
    return found


@dataclasses.dataclass(frozen=True)
class Plan:
  """A sweep.

  Attributes:
    parts: Its suites.
    conditions: Its conditions.
    policies: The one that plays each suite.
    pattern: Their checkpoints' name, if each suite has its own.
    own_settings: What else alters an episode, by the flag that sets it.
    digests: The digest of each label's condition.
    edits: The tasks that its edits apply to.
    attention: What is recorded, as `recording.Attention.resolve` has it.
  """

  parts: Sequence[Part]
  conditions: Sequence[conditions_lib.Condition]
  policies: Mapping[str, policy.Policy]
  pattern: str | None
  own_settings: Mapping[str, Any]
  digests: Mapping[str, str]
  edits: editing.Catalog
  attention: Mapping[str, Any]

  def __post_init__(self) -> None:
    first = self._described
    for name, other in self.policies.items():
      changes = errors.changed_flags(
        self._shared(first), self._shared(other.description)
      )
      if changes or other.description.stack != first.stack:
        raise errors.UserError(
          f"The checkpoint for {name} is not like the first of {self.pattern} "
          f"({changes or 'its layers differ'}). Give it a run of its own."
        )

  @property
  def settings(self) -> dict[str, Any]:
    """All that alters an episode in every suite, by the flag that sets it."""
    return self._shared(self._described) | dict(self.own_settings)

  @property
  def origins(self) -> dict[str, str]:
    """Where the model's files came from."""
    if self.pattern is None:
      return dict(self._described.origins)
    return {"checkpoint": self.pattern} | {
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
    described = self.policies[part.suite.name].description
    shared = self._shared(described)
    return {
      "max_steps": part.max_steps,
      "env_seed": part.suite.env_seed,
      **{k: v for k, v in described.settings.items() if k not in shared},
      **described.suite_settings,
    }

  @property
  def _described(self) -> policy.Description:
    return self.policies[self.parts[0].suite.name].description

  def _shared(self, described: policy.Description) -> dict[str, Any]:
    own = () if self.pattern is None else ("tokenizer", "norm_stats")
    settings = {"family": described.family, **described.settings}
    return {name: it for name, it in settings.items() if name not in own}

  @functools.cached_property
  def distinct(self) -> dict[str, conditions_lib.Condition]:
    """The first condition with each effect, by its digest."""
    first: dict[str, conditions_lib.Condition] = {}
    for condition in self.conditions:
      first.setdefault(self.digests[condition.label], condition)
    return first

  def keys(self) -> Iterator[store.Key]:
    """Yields every episode once, a condition at a time within each suite."""
    for part in self.parts:
      name = part.suite.name
      for digest, condition in self.distinct.items():
        for task in part.tasks:
          if not condition.edit or (name, task) in self.edits[condition.edit]:
            for trial in range(part.trials):
              yield store.Key(digest, name, task, trial)

  def episode(self, key: store.Key) -> rollout.Episode:
    """Returns what is played for a key."""
    condition = self.distinct[key.knockout]
    edited = self.edits[condition.edit][key[1:3]] if condition.edit else None
    brief = edited.brief if edited else None
    return rollout.Episode(condition, key.task, key.trial, brief=brief)

  def open(
    self, part: Part, tasks: Sequence[int], slots: int | None
  ) -> env.Env:
    """Builds the world of some tasks, for all their edits too."""
    edited = [
      (task, it.brief)
      for each in self.edits.values()
      for (suite, task), it in each.items()
      if suite == part.suite.name and task in tasks
    ]
    given: dict[str, Any] = {"edited": edited} if edited else {}
    physics = self.own_settings["physics"]
    return part.suite.open(tasks, physics=physics, slots=slots, **given)

  def check_playable(self) -> None:
    """Refuses what a suite would be found to lack in mid-sweep."""
    for part in self.parts:
      part.suite.check_ready(part.tasks, self._described.cameras)
    suites = {part.suite.name: part.suite for part in self.parts}
    for key in self.keys():
      episode = self.episode(key) if key.trial == 0 else None
      if episode and (self.attention or episode.condition.mask):
        env.targets(suites[key.suite], key.task, episode.brief)

  def check_fits(self, record: store.Record) -> None:
    """Refuses whatever would alter an episode that a folder holds."""
    in_company = record.in_company
    if not record.entries and not in_company:
      return
    manifest = record.manifest
    usual = {"renderer": USUAL_RENDERER}  # It is not stored.
    record.refuse_changes(usual | manifest.settings, usual | self.settings)
    for label, digest in self.digests.items():
      if manifest.conditions.get(label, digest) != digest:
        raise errors.UserError(
          f"{label} is not what it was in {record.folder}. Use the same "
          "--checkpoint, --edits and --guide_checkpoint, or choose another "
          "--output_dir."
        )
    for part in self.parts:
      suite = part.suite
      starts = {
        (entry.task, entry.trial): entry.start
        for entry in record.entries.values()
        if entry.suite == suite.name
      }
      if starts or (in_company and suite.name in manifest.suites):
        record.refuse_changes(
          manifest.suites[suite.name],
          self.suite_settings(part),
          f" of {suite.name}",
        )
      for (task, trial), start in starts.items():
        asked = task in part.tasks and trial < suite.trials(task)
        if asked and start != suite.fingerprint(task, trial):
          raise errors.UserError(
            f"Trial {trial} of {suite.name} task {task} would not start as it "
            f"did in {record.folder}: its scene or its recorded starts "
            "(--starts_dir) have changed. Choose another --output_dir."
          )

  def enter(self, record: store.Record, run: Mapping[str, Any]) -> None:
    """Adds the plan to the manifest of a folder that it fits."""
    digest, in_company = self.checkpoint_digest, record.in_company
    if record.entries or in_company:
      record.refuse_changes(
        {"checkpoint": record.manifest.checkpoint_digest},
        {"checkpoint": digest},
      )
    else:  # Nothing came of earlier plans.
      record.manifest = store.Manifest(checkpoint_digest=digest)
    manifest = record.manifest
    manifest.settings = dict(self.settings)
    manifest.conditions |= self.digests
    manifest.attention = dict(self.attention) or manifest.attention
    for digest, condition in self.distinct.items():
      for (name, task), it in self.edits.get(condition.edit or "", {}).items():
        tasks = manifest.edits.setdefault(digest, {}).setdefault(name, {})
        tasks[str(task)] = _edit_as_stored(it)
    for part in self.parts:
      name = part.suite.name
      played = {key.task for key in record.entries if key.suite == name}
      if in_company:  # The others may be about to play any task.
        played = set(range(len(part.suite.tasks)))
      caveats = {
        caveat: played.intersection(tasks)
        for caveat, tasks in manifest.suites.get(name, {})
        .get("caveats", {})
        .items()
      }
      for task in part.tasks:
        for caveat in self.caveats(part, task):
          caveats.setdefault(caveat, set()).add(task)
      manifest.suites[name] = {
        **manifest.suites.get(name, {}),
        **self.suite_settings(part),
        "task_count": len(part.suite.tasks),
        "task_names": [task.name for task in part.suite.tasks],
        "tasks": manifest.suites.get(name, {}).get("tasks", {})
        | {str(task): _task_as_stored(part.suite, task) for task in part.tasks},
        "published_rate": self.policies[name].description.published_rates.get(
          name
        ),
        "caveats": {
          text: sorted(tasks) for text, tasks in caveats.items() if tasks
        },
      }
    manifest.runs.append(
      {
        **run,
        "conditions": list(self.digests),
        "tasks": {part.suite.name: list(part.tasks) for part in self.parts},
        "trials": self.parts[0].trials,
      }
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
      with writer.turn():
        for name in (part.suite.name for part in parts):
          stored = writer.manifest.suites[name]
          if any(key.suite == name for key in writer.entries) or (
            "checkpoint" in stored and writer.in_company
          ):
            writer.refuse_changes(stored, wanted, f" of {name}")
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


def _edit_as_stored(edited: editing.Edited) -> dict[str, Any]:
  return {
    "instruction": edited.brief.instruction,
    "goals": {it.name: it.predicates for it in edited.brief.goals},
    "changes": [dataclasses.asdict(it) for it in edited.brief.changes],
    "remark": edited.remark,
  }
