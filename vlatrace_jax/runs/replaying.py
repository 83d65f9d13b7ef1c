"""Films one stored episode, from its actions or else with its policy."""

from collections.abc import Callable, Mapping
import contextlib
import dataclasses
import logging
import os
import pathlib
from typing import Any, NamedTuple

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import envs
from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions
from vlatrace_jax.interventions import editing
from vlatrace_jax.interventions import labels
from vlatrace_jax.interventions import matched_control
from vlatrace_jax.interventions import notation
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.plugins import factories
from vlatrace_jax.runs import examples
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import suite_names
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime.rollout import playback
from vlatrace_jax.storage import store
from vlatrace_jax.storage import trajectories
from vlatrace_jax.storage import videos

# In a video's name, in place of the outcome of a replay that ended otherwise.
DIFFERS = "differs"

_NO_LAYERS = knockout_lib.Stack(depth=1, heads=1, edges=frozenset())

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
  """Which episode to film, and where the files that it needs are.

  Attributes:
    condition: Its label.
    task: Its task's number.
    trial: Its start's.
    suite: As for `envs.load`. Needed if the folder has several, or a user's.
    suite_options: Other arguments of `envs.load`.
    checkpoint: Needed only if the episode's actions were not kept.
    checkpoint_options: Other arguments of `models.load`.
    second_checkpoint: The one that ran its second passes, likewise.
    edits: Its list of edits, likewise.
  """

  condition: str
  task: int
  trial: int
  suite: str | None = None
  suite_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  checkpoint: str | None = None
  checkpoint_options: Mapping[str, Any] = dataclasses.field(
    default_factory=dict
  )
  second_checkpoint: str | None = None
  edits: str | None = None


class Replay(NamedTuple):
  """A filmed episode.

  Attributes:
    video: Its file.
    stored: How the episode first ended.
    result: How it ended now.
    ended_as_stored: Whether those agree.
  """

  video: pathlib.Path
  stored: store.Entry
  result: rollout.EpisodeResult
  ended_as_stored: bool


def film(record: store.Record, request: Request) -> Replay:
  """Writes the video of a stored episode into the folder's `videos/`."""
  if record.manifest.settings.get("physics") == "client":
    raise errors.UserError(
      f"The episodes of {record.folder} ran in a client's simulator, which "
      "must film them itself."
    )
  videos.encoder()
  label = _stored_label(record, request.condition)
  suite = _open_suite(record, label, request)
  stored = _stored_episode(record, label, suite.name, request)
  try:
    trajectory = trajectories.read(record.folder, stored.key)
  except ValueError as error:
    raise errors.UserError(
      f"{trajectories.file(record.folder, stored.key)} is damaged ({error}). "
      "Delete it, and the episode is replayed with its policy."
    ) from None
  with contextlib.ExitStack() as cleanup:
    if trajectory is None:
      play = _with_policy(record, label, stored, suite, request, cleanup)
    else:
      play = _from_actions(
        record, label, stored, suite, trajectory.actions, cleanup
      )
    name = videos.stem(label, *stored.key[1:])
    video = videos.Video(record.folder, name, play.environment.steps_per_second)
    cleanup.callback(video.discard)
    result = play.run(dataclasses.replace(play.episode, viewer=video))
    is_alike = examples.ended_as_stored(result, stored)
    ending = stored.outcome if is_alike else DIFFERS
    video.publish(ending)
  file = record.folder / videos.FOLDER / f"{name}.{ending}.mp4"
  return Replay(file, stored, result, is_alike)


class _Play(NamedTuple):
  """An episode that is ready, and what runs it to its end."""

  environment: env.Env
  episode: rollout.Episode
  run: Callable[[rollout.Episode], rollout.EpisodeResult]


def _stored_label(record: store.Record, typed: str) -> str:
  known = record.manifest.conditions
  if typed in known:
    return typed
  with contextlib.suppress(errors.UserError):
    if (tidied := labels.tidy(typed)) in known:
      return tidied
  raise errors.unknown(f"condition of {record.folder}", typed, known)


def _open_suite(
  record: store.Record, label: str, request: Request
) -> env.Suite:
  manifest, name = record.manifest, request.suite
  option = errors.option("suite")
  if name is None:
    digest = manifest.conditions[label]
    names = {key.suite for key in record.entries if key[0] == digest}
    if len(names) != 1:
      raise errors.UserError(
        f"Name the episode's suite with {option}. The folder has "
        f"{', '.join(manifest.suites)}."
      )
    (name,) = names
    # A name from a file must never be imported, nor taken for a path.
    if factories.is_factory(name) or os.path.exists(name):
      raise errors.UserError(
        f"{name} may be a suite of your own. Give {option} as the run had it."
      )
  seeds = [suite["env_seed"] for suite in manifest.suites.values()]
  env_seed = None if factories.is_factory(name) else next(iter(seeds), None)
  try:
    suite: env.Suite = envs.load(name, env_seed, **request.suite_options)
  except errors.UserError as error:
    raise errors.UserError(
      f"{error} Give {option} and the places of its files as the run had them."
    ) from None
  (suite,) = suite_names.resuming([suite], record.folder)
  if suite.name not in manifest.suites:
    raise errors.unknown(
      f"suite of {record.folder}", suite.name, manifest.suites
    )
  stored = manifest.suites[suite.name]
  prompts = {"prompts": stored["prompts"]} if "prompts" in stored else {}
  if prompts or suite.env_seed != stored["env_seed"]:
    options = {**request.suite_options, **prompts}
    suite = envs.load(name, stored["env_seed"], **options)
    (suite,) = suite_names.resuming([suite], record.folder)
  return suite


def _stored_episode(
  record: store.Record, label: str, suite: str, request: Request
) -> store.Entry:
  digest = record.manifest.conditions[label]
  stored = record.entries.get(
    store.Key(digest, suite, request.task, request.trial)
  )
  if stored is None:
    raise errors.UserError(
      f"{record.folder} has no trial {request.trial} of {suite} task "
      f"{request.task} under {label}. Choose a row of its {store.EPISODES}."
    )
  if not stored.steps:
    raise errors.UserError(
      f"That episode took no step ({stored.error}), so there is nothing to "
      "film. Choose another."
    )
  return stored


def _from_actions(
  record: store.Record,
  label: str,
  stored: store.Entry,
  suite: env.Suite,
  actions: np.ndarray,
  cleanup: contextlib.ExitStack,
) -> _Play:
  manifest = record.manifest
  command, settings = manifest.runs[stored.run], manifest.settings
  suite = planning.adapt(
    suite,
    seed=settings["seed"],
    absolute_actions=command["absolute_actions"],
    renderer=settings.get("renderer"),
  )
  if suite.fingerprint(stored.task, stored.trial) != stored.start:
    raise errors.UserError(
      f"Trial {stored.trial} of {suite.name} task {stored.task} no longer "
      f"starts as it did: its scene or {errors.option('starts_dir')} has "
      "changed. Give the files that the run had."
    )
  setup = playback.Setup(
    cameras=tuple(command["cameras"]),
    replan_steps=command["replan_steps"],
    seed=settings["seed"],
    max_steps=manifest.suites[suite.name]["max_steps"],
  )
  suite.check_ready([stored.task], setup.cameras)
  condition = _outside_the_policy(record, label, suite, stored.task)
  episode = rollout.Episode(condition, stored.task, stored.trial)
  spec = episode.edited_task(suite)
  options: dict[str, Any] = {"edited": [(stored.task, spec)]} if spec else {}
  environment = suite.open(
    [stored.task], physics=settings["physics"], slots=1, **options
  )
  cleanup.callback(environment.close)

  def run(filmed: rollout.Episode) -> rollout.EpisodeResult:
    (result,) = playback.run(suite, environment, [(filmed, actions)], setup)
    return result

  return _Play(environment, episode, run)


def _outside_the_policy(
  record: store.Record, label: str, suite: env.Suite, task: int
) -> conditions.Condition:
  """Returns what a condition does to the task and to the images."""
  known = []
  for text in notation.split(label, "+"):
    if labels.UNKNOWN in labels.kinds_in(text):
      _log.warning(
        "%s was made in Python, so the video lacks whatever it did to the "
        "scene or the images.",
        text,
      )
    else:
      known.append(text)
  resources = base.Resources(
    tasks=[(suite, [task])], seed=record.manifest.settings["seed"]
  )
  kept, timings = [], []
  for term in labels.read("+".join(known) or "baseline"):
    one = term.intervention
    if isinstance(one, editing.TaskEdit):  # Its list may be gone by now.
      edits = record.manifest.edits[record.manifest.conditions[label]]
      one = editing.from_stored(one.id, edits[suite.name], suite)
    elif one.overrides("on_task") or one.overrides("on_frame"):
      one = one.bind(_NO_LAYERS, resources)
    elif not isinstance(one, matched_control.MatchedControl):
      continue
    kept.append(one)
    timings.append(term.timing)
  hooks = sites.none(_NO_LAYERS)
  return conditions.Condition(
    label=label,
    interventions=matched_control.resolve(tuple(kept)),
    hooks=hooks,
    timings=tuple(timings),
    donor=None,
    build_hooks=lambda *_: hooks,
  )


def _with_policy(
  record: store.Record,
  label: str,
  stored: store.Entry,
  suite: env.Suite,
  request: Request,
  cleanup: contextlib.ExitStack,
) -> _Play:
  manifest = record.manifest
  study = study_lib.Study(
    output_dir=record.folder,
    conditions=[label],
    tasks=[stored.task],
    trials=stored.trial + 1,
    max_steps=manifest.suites[suite.name]["max_steps"],
    seed=manifest.settings["seed"],
    edits=request.edits,
  )
  checkpoint = request.checkpoint or _small_model(manifest.runs[stored.run])
  policy, second_policy = (
    name
    and opening.open_checkpoint(
      name, request.checkpoint_options, opening.folder_defaults(study)
    )
    for name in (checkpoint, request.second_checkpoint)
  )
  plan = planning.prepare(
    opening.OpenedStudy(study, policy, [suite], second_policy or None),
    manifest.settings,
  )
  plan.check_fits(record)
  (part,) = plan.suites
  # A run with a checkpoint for each suite keeps their digests by suite.
  weights = manifest.suites[part.name].get("checkpoint")
  if plan.policies[part.name].digest != (weights or manifest.checkpoint_digest):
    raise errors.UserError(
      f"{part.name} was run with other weights. Give "
      f"{errors.option('checkpoint')} as the run had it."
    )
  environment = plan.open_environment(part, part.tasks, slots=1)
  cleanup.callback(environment.close)

  def run(filmed: rollout.Episode) -> rollout.EpisodeResult:
    rounds = rollout.run(
      plan.actors[part.name],
      part.suite,
      environment,
      [filmed],
      seed=study.seed,
      max_steps=part.max_steps,
    )
    (result,) = (result for finished, _ in rounds for result in finished)
    return result

  return _Play(environment, plan.episode(stored.key), run)


def _small_model(command: Mapping[str, Any]) -> str:
  """Returns the built-in model that a command ran, or asks for a checkpoint."""
  origin = command.get("origins", {}).get("checkpoint", "")
  for name in tiny_folder.BUILT_IN:
    for stage in tiny_folder.STAGES:
      if origin == f"{name}/{stage}":
        return origin
  raise errors.UserError(
    "That episode's actions were not kept, so its policy must run again. Give "
    f"{errors.option('checkpoint')} as the run had it ({origin}), with any of "
    "its options."
  )
