"""The episodes that a sweep asks for, and whether a folder can take them."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import functools
from typing import Any, cast

from vlatrace_jax import devices
from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import task as task_lib
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import editing
from vlatrace_jax.plugins import policies as user_policies
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import suite_names
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout
from vlatrace_jax.storage import manifest as manifest_lib
from vlatrace_jax.storage import store
from vlatrace_jax.system import limits


@dataclasses.dataclass(frozen=True)
class SuitePlan:
  """One suite's share of a sweep.

  Attributes:
    suite: The suite.
    tasks: Which of its tasks.
    trials: How many starts of each, from the first.
    max_steps: After how many actions an episode fails.
    missing_tasks: Why each task that was left out for want of files was.
  """

  suite: env.Suite
  tasks: tuple[int, ...]
  trials: int
  max_steps: int
  missing_tasks: Mapping[int, str] = dataclasses.field(default_factory=dict)

  @functools.cached_property
  def capabilities(self) -> env.SuiteCapabilities:
    """Which of the optional members its suite has."""
    return env.suite_capabilities(self.suite)

  @classmethod
  def of(
    cls,
    suite: env.Suite,
    study: study_lib.Study,
    default_tasks: Sequence[int] | None = None,
  ) -> "SuitePlan":
    """Returns what a study asks of a suite, or refuses it."""
    max_steps = suite.max_steps if study.max_steps is None else study.max_steps
    named_tasks = default_tasks if study.tasks is None else study.tasks
    tasks = env.choose_tasks(suite, named_tasks)
    missing_tasks: Mapping[int, str] = {}
    if named_tasks is None and isinstance(suite, env.VariantSuite):
      missing_tasks = suite.missing_tasks()
    for task in tasks:
      if study.trials > (starts := suite.trials(task)):
        raise errors.UserError(
          f"{errors.option('trials')}={study.trials} is more than the {starts} "
          f"starts that {suite.name} has for task {task}. Use {starts} or "
          "fewer."
        )
    return cls(
      suite,
      tasks,
      trials=int(study.trials),
      max_steps=errors.check_count("max_steps", max_steps),
      missing_tasks=missing_tasks,
    )

  @property
  def name(self) -> str:
    """The suite's."""
    return self.suite.name

  def may_start_as(self, fingerprint: str, task: int, trial: int) -> bool:
    """Returns whether a stored episode's start can be one of this suite's."""
    # Another folder of task files may have the same name, so the tasks that
    # are not run now count too.
    if task not in self.tasks and not self.is_named_after_files:
      return True
    if task >= len(self.suite.tasks):
      return False
    if trial >= self.suite.trials(task):
      return True
    return fingerprint == self.suite.fingerprint(task, trial)

  @functools.cached_property
  def is_named_after_files(self) -> bool:
    """Whether its suite is a user's task file, or a folder of them."""
    return isinstance(self.suite, env.FileSuite)


@dataclasses.dataclass(frozen=True)
class Plan:
  """A sweep that has been checked. Get one from `planning.prepare`.

  Attributes:
    suites: What it asks of each.
    conditions: One for each label.
    policies: The one that runs each suite, by the suite's name.
    actors: What calls each of those.
    pattern: The checkpoints' name, if each suite has its own.
    run_settings: What alters an episode beside the policy, such as `seed`.
    attention: What is recorded, as `recording.Attention.resolve` returns it.
    resources: What its conditions were built with.
  """

  suites: Sequence[SuitePlan]
  conditions: Sequence[conditions_lib.Condition]
  policies: Mapping[str, policy_lib.Policy]
  actors: Mapping[str, acting.Actor]
  pattern: str | None
  run_settings: Mapping[str, Any]
  attention: Mapping[str, Any]
  resources: base.Resources = base.NO_RESOURCES

  def __post_init__(self) -> None:
    shared, _ = self._split_settings(self.description)
    for name, policy in self.policies.items():
      others, _ = self._split_settings(policy.description)
      changes = errors.changed_flags(shared, others)
      if changes or policy.description.stack != self.description.stack:
        raise errors.UserError(
          f"The checkpoint for {name} is not like the first of {self.pattern} "
          f"({changes or 'its layers differ'}). Give it a run of its own."
        )

  # The episodes.

  @functools.cached_property
  def distinct(self) -> dict[str, conditions_lib.Condition]:
    """The first condition with each effect, by its digest."""
    return first_of_each_digest(self.conditions)

  @functools.cached_property
  def episode_count(self) -> int:
    """How many `keys` there are."""
    return count_episodes(self.suites, self.conditions)

  def keys(self, most_trials: int | None = None) -> Iterator[store.Key]:
    """Yields every episode once, a condition at a time within each suite."""
    for part in self.suites:
      for digest, condition in self.distinct.items():
        for task in part.tasks:
          if condition.applies_to(part.name, task):
            for trial in range(part.trials)[:most_trials]:
              yield store.Key(digest, part.name, task, trial)

  def episode(self, key: store.Key) -> rollout.Episode:
    """Returns what is rolled out for a key."""
    condition = self.distinct[key.condition_digest]
    return rollout.Episode(condition, key.task, key.trial)

  def edited_tasks(
    self, part: SuitePlan, tasks: Sequence[int]
  ) -> list[tuple[int, task_lib.TaskSpec]]:
    """Returns each way in which the conditions change some tasks."""
    edited = {}  # By their text, since a user's spec may hold lists.
    for condition in self.distinct.values():
      if base.Need.EDITABLE_TASK not in condition.needs:
        continue
      for task in tasks:
        if condition.applies_to(part.name, task):
          for trial in range(part.trials):
            spec = condition.task_spec(part.suite, task, trial)
            if spec is not None:
              edited[task, repr(spec)] = (task, spec)
    return list(edited.values())

  def open_environment(
    self, part: SuitePlan, tasks: Sequence[int], slots: int | None
  ) -> env.Env:
    """Builds the environment of tasks that share a scene, with their edits."""
    options: dict[str, Any] = {}
    if edited := self.edited_tasks(part, tasks):
      options["edited"] = edited
    if slots is None and part.capabilities.chooses_slots:
      # Stored episodes count too, so that a resumed run has the same shapes.
      episodes = len(self.distinct) * len(tasks) * part.trials
      slots = cast(env.TunableSuite, part.suite).slots_for(episodes)
    elif slots is not None:
      # The whole sweep's count: a scene's spare slots let the next one begin.
      slots = min(slots, devices.whole_blocks(self.episode_count))
    physics = self.run_settings["physics"]
    return part.suite.open(tasks, physics=physics, slots=slots, **options)

  def check_runnable(self) -> None:
    """Refuses now what a suite would be found to lack in mid-sweep."""
    for part in self.suites:
      part.suite.check_ready(part.tasks, self.description.cameras)
    suites = {part.name: part.suite for part in self.suites}
    for key in self.keys(most_trials=1):
      episode, suite = self.episode(key), suites[key.suite]
      if self.attention or episode.condition.needs_instance_masks:
        env.targets(suite, key.task, episode.edited_task(suite))
      self._check_instruction(episode, suite)

  def _check_instruction(
    self, episode: rollout.Episode, suite: env.Suite
  ) -> None:
    policy: Any = self.policies[suite.name]
    if not user_policies.is_built_in(policy):  # The gate tries it on each text.
      return
    task = episode.edited_task(suite) or suite.tasks[episode.task]
    try:
      policy.check_instruction(task.instruction)
    except errors.UserError as error:
      raise errors.UserError(
        f"{episode.condition.label} cannot run on {suite.name} task "
        f"{episode.task}. {error}"
      ) from None

  # What the manifest says of them.

  @property
  def description(self) -> policy_lib.Description:
    """That of the first suite's policy."""
    return self.policies[self.suites[0].name].description

  @property
  def settings(self) -> dict[str, Any]:
    """All that alters an episode in every suite, by its option's name."""
    shared, _ = self._split_settings(self.description)
    return shared | dict(self.run_settings)

  def suite_settings(self, part: SuitePlan) -> dict[str, Any]:
    """Returns all else that alters the episodes of one suite."""
    _, own = self._split_settings(self.policies[part.name].description)
    if isinstance(part.suite, env.VariantSuite):
      own |= part.suite.settings()
    return {"max_steps": part.max_steps, "env_seed": part.suite.env_seed, **own}

  @property
  def origins(self) -> dict[str, str]:
    """Where the model's files came from."""
    if self.pattern is None:
      return dict(self.description.origins)
    origins = {"checkpoint": self.pattern}
    for name in (
      policy_lib.KEPT_DEFAULTS,
      policy_lib.RATES_SOURCE,
      policy_lib.UNBLOCKED_PATH,
    ):
      if name in self.description.origins:
        origins[name] = self.description.origins[name]
    for name, policy in self.policies.items():
      own = policy.description.origins
      origins[f"checkpoint for {name}"] = own["checkpoint"]
      if "recipe" in own:  # A base model has taken its fine-tune's.
        origins[f"recipe for {name}"] = own["recipe"]
    return origins

  @functools.cached_property
  def checkpoint_digest(self) -> str:
    """What the manifest says of the weights, which are read for it."""
    if self.pattern is not None:
      return store.ONE_FOR_EACH_SUITE
    return self.policies[self.suites[0].name].digest

  def caveats(self, part: SuitePlan, task: int) -> list[str]:
    """Returns why a task's results cannot be compared with published ones."""
    caveats = list(part.suite.caveats(task))
    caveats += manifest_lib.step_caveats(part.max_steps, part.suite.max_steps)
    if robot := env.robot_of(part.suite):
      description = self.policies[part.name].description
      caveats += robot.action_caveats(description.action_ranges)
    if part.capabilities.has_engine_caveats:
      suite = cast(env.TunableSuite, part.suite)
      caveats += suite.engine_caveats(self.run_settings["physics"])
    return caveats

  def check_fits(self, record: store.Record) -> None:
    """Refuses whatever would alter an episode that a folder holds."""
    self._manifest_update.check_fits(record)
    parts = {part.name: part for part in self.suites}
    suite_names.check_distinct([*record.manifest.suites, *parts])
    starts = {
      (entry.suite, entry.task, entry.trial): entry.start
      for entry in record.entries.values()
    }
    for (name, task, trial), start in starts.items():
      if name in parts and not parts[name].may_start_as(start, task, trial):
        raise errors.UserError(
          f"Trial {trial} of {name} task {task} would not start as it did in "
          f"{record.folder}: its scene or its recorded starts "
          f"({errors.option('starts_dir')}) have changed. Choose another "
          f"{errors.option('output_dir')}."
        )

  def add_to_manifest(self, record: store.Record, **about_run: Any) -> None:
    """Adds the plan to the manifest of a folder that it fits."""
    skipped: dict[str, dict[str, list[int]]] = {}
    for digest, condition in self.distinct.items():
      for part in self.suites:
        for task in part.tasks:
          if not condition.applies_to(part.name, task):
            by_suite = skipped.setdefault(digest, {})
            by_suite.setdefault(part.name, []).append(task)
    if skipped:
      about_run["skipped_tasks"] = skipped
    for part in self.suites:
      for task, reason in part.missing_tasks.items():
        category = cast(env.VariantSuite, part.suite).category(task)
        missing = about_run.setdefault("missing_tasks", {})
        missing.setdefault(part.name, {})[str(task)] = {
          "category": category,
          "reason": reason,
        }
    if any(part.is_named_after_files for part in self.suites):
      about_run[suite_names.AS_TYPED] = True
    self._manifest_update.apply(record, self.checkpoint_digest, **about_run)
    for digest, condition in self.distinct.items():
      for name, tasks in editing.as_stored(condition.interventions).items():
        edits = record.manifest.edits.setdefault(digest, {})
        edits.setdefault(name, {}).update(tasks)

  @contextlib.contextmanager
  def holding_weights(
    self, writer: store.Writer, parts: Sequence[SuitePlan]
  ) -> Iterator[None]:
    """Reads and checks some suites' own checkpoint, and frees it afterwards."""
    if self.pattern is None:
      yield
      return
    policy = self.policies[parts[0].name]
    try:
      digest = policy.digest
      with writer.lock():
        for part in parts:
          manifest_lib.set_suite_checkpoint(writer, part.name, digest)
        writer.save_manifest()
      yield
    finally:
      policy.release()

  @functools.cached_property
  def _manifest_update(self) -> manifest_lib.ManifestUpdate:
    suites = {}
    for part in self.suites:
      published_rates = self.policies[part.name].description.published_rates
      suites[part.name] = manifest_lib.SuiteUpdate(
        settings=self.suite_settings(part),
        tasks=part.suite.tasks,
        asked={task: _task_as_stored(part.suite, task) for task in part.tasks},
        caveats={task: self.caveats(part, task) for task in part.tasks},
        published_rate=published_rates.get(part.name),
      )
    return manifest_lib.ManifestUpdate(
      settings=self.settings,
      digests={
        condition.label: condition.digest for condition in self.conditions
      },
      suites=suites,
      trials=self.suites[0].trials,
      attention=self.attention,
      origins=self.origins,
    )

  def _split_settings(
    self, description: policy_lib.Description
  ) -> tuple[dict[str, Any], dict[str, Any]]:
    return manifest_lib.policy_settings(
      description, one_of_several=self.pattern is not None
    )


def first_of_each_digest(
  conditions: Sequence[conditions_lib.Condition],
) -> dict[str, conditions_lib.Condition]:
  """Returns one condition for each effect, since only that one is run."""
  first: dict[str, conditions_lib.Condition] = {}
  for condition in conditions:
    first.setdefault(condition.digest, condition)
  return first


def count_episodes(
  parts: Sequence[SuitePlan], conditions: Sequence[conditions_lib.Condition]
) -> int:
  """Returns a sweep's episodes without listing them, or refuses too many."""
  return limits.check_episodes(
    sum(
      part.trials
      for condition in first_of_each_digest(conditions).values()
      for part in parts
      for task in part.tasks
      if condition.applies_to(part.name, task)
    )
  )


def with_renderer(suite: env.Suite, name: str | None) -> env.Suite:
  """Returns a suite drawn by a renderer, or refuses one that has no choice."""
  if name is None:
    return suite
  if not env.suite_capabilities(suite).chooses_renderer:
    raise errors.UserError(
      f"{errors.option('renderer')}={name} is for LIBERO, and {suite.name} "
      "draws its own images. Leave it out."
    )
  return cast(env.TunableSuite, suite).with_renderer(name)


def _task_as_stored(suite: env.Suite, task: int) -> dict[str, Any]:
  targets, goals = [], {}
  if isinstance(suite, env.ProbedSuite):
    spec, owners = suite.brief(task), suite.scenery(task).owners
    targets = [owners.get(name, name) for name in spec.targets]
    if spec.first_goal_ends:  # A counterfactual task.
      for goal in spec.goals:
        subject = goal.predicates[0][1]
        goals[goal.name] = {
          "label": goal.label,
          "subject": owners.get(subject, subject),
        }
  stored: dict[str, Any] = {
    "instruction": suite.tasks[task].instruction,
    "targets": list(dict.fromkeys(filter(None, targets))),
    "goals": goals,
  }
  if isinstance(suite, env.VariantSuite):
    stored["category"] = suite.category(task)
  return stored
