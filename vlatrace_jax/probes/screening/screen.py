"""Records baseline observations once, and ranks knockouts on them."""

from collections.abc import Mapping, Sequence
import contextlib
import dataclasses
import functools
import logging
import pathlib
import time
from typing import Any

import numpy as np
import pandas

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import stats
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes.screening import folder as folder_lib
from vlatrace_jax.probes.screening import measuring
from vlatrace_jax.probes.screening import sections
from vlatrace_jax.report import page
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import rollout
from vlatrace_jax.runtime import subsample
from vlatrace_jax.system import files
from vlatrace_jax.system import host
from vlatrace_jax.system import lists

METHODS = ("exact", "gradient")

_SECONDS_BETWEEN_SAVES = 30
_NOT_IN_A_SCREEN = (
  base.Need.INSTANCE_MASKS,
  base.Need.EDITABLE_TASK,
  base.Need.SECOND_POLICY,
)

_log = logging.getLogger(__name__)


def run(
  policy: policy_lib.Policy | policy_lib.PerSuiteCheckpoint,
  suite: env.Suite,
  *,
  output_dir: files.PathLike,
  conditions: Sequence[labels_lib.Spec] = ("gen_no_image", "gen_no_text"),
  windows: Sequence[str | int] = (1, 3),
  heads: Sequence[str | int] | None = None,
  methods: Sequence[str] = METHODS,
  tasks: Sequence[int] | None = None,
  trials: int = 2,
  frames: int = 5,
  max_steps: int | None = None,
  seed: int = 0,
  physics: str = "auto",
  batch_size: int | None = None,
  policy_batch_size: int | None = None,
) -> pandas.DataFrame:
  """Ranks knockouts open-loop. Arguments that `sweep.run` has mean the same.

  Args:
    policy: From `models.load`.
    suite: From `envs.load`.
    output_dir: The screen's folder.
    conditions: Any that need only a frame. Only knockouts have a gradient.
    windows: Widths to try at each centre.
    heads: As for a sweep. By default all at once, and each head of each layer.
    methods: `exact`, `gradient` or both. The first one ranks.
    tasks: Whose baseline episodes are observed.
    trials: Episodes of each.
    frames: Observations of each episode.
    max_steps: When an episode ends.
    seed: Decides noise and the tabletop's starts.
    physics: The engine.
    batch_size: Episodes that run at once.
    policy_batch_size: Knockouts in one call of the policy.

  Returns:
    The rows of `ranking.csv`.
  """
  methods = check(conditions, methods, frames)
  path = files.user_path("--output_dir", output_dir)
  stored = folder_lib.open_screen(path).manifest.get("settings", {})
  policy = policy_lib.resuming(policy, stored)
  request = planning.Request(
    ["baseline"], tasks=tasks, trials=trials, max_steps=max_steps, seed=seed
  )
  plan, actors = planning.prepare(
    policy,
    suite,
    dataclasses.replace(request, physics=physics),
    policy_batch_size,
  )
  (part,), (actor,) = plan.parts, actors.values()
  screened = _expand(conditions, actor.policy, windows, heads)
  for condition in screened:
    if methods[0] == "gradient" and not condition.is_only_knockout:
      raise errors.UserError(
        f"{condition.label} is no knockout, so it has no gradient to rank by. "
        "Put exact first in --methods."
      )
  planning.verify(plan, plan.policies, screened, screen=methods)
  with files.locked("--output_dir", path):
    folder = folder_lib.open_screen(path)
    settings = plan.settings | plan.suite_settings(part)
    settings |= {"suite": part.suite.name, "tasks": list(part.tasks)}
    settings |= {"trials": trials, "frames": frames}
    settings["checkpoint"] = actor.policy.digest
    seen = folder_lib.read_arrays(path / folder_lib.OBSERVATIONS)
    if changed := seen and errors.changed_flags(
      folder.manifest["settings"], settings
    ):
      raise errors.UserError(
        f"{path} holds observations that were made otherwise: {changed}. "
        "Restore that, or choose another --output_dir."
      )
    about = {"origins": plan.origins, "versions": host.versions()}
    folder.manifest |= {"settings": settings, **about}
    folder.save()
    if not seen:
      (path / folder_lib.CHANGES).unlink(missing_ok=True)
      seen = _observe(plan, actor, frames, batch_size)
      files.write_arrays(path / folder_lib.OBSERVATIONS, seen, compressed=True)
    changes = _measure(path, actor, seen, screened, methods)
    ranking = _rank(screened, methods, changes, seen)
    lists.write(path / folder_lib.RANKING, ranking)
    shown, notes = sections.stored(path)
    page.publish(path, f"Screen: {path.name}", shown, notes=notes)
  return ranking


def check(
  conditions: Sequence[labels_lib.Spec], methods: Sequence[str], frames: int
) -> list[str]:
  """Refuses what is wrong for any model, and returns each method once."""
  errors.check_count("frames", frames)
  labels_lib.check(conditions)
  labels_lib.refuse_needs(conditions, _NOT_IN_A_SCREEN, "screened")
  if "baseline" in conditions:
    raise errors.UserError(
      "Every condition is compared with the baseline, so leave out baseline."
    )
  for method in methods or [""]:
    if method not in METHODS:
      raise errors.unknown("method", method, METHODS)
  return list(dict.fromkeys(methods))


def top(path: files.PathLike, count: int) -> list[str]:
  """Returns the labels at the top of a screen's ranking."""
  folder = files.user_path("--ranking", path)
  folder = folder.parent if folder.name == folder_lib.RANKING else folder
  if not (folder / folder_lib.RANKING).is_file():
    raise errors.UserError(
      f"{folder} has no {folder_lib.RANKING}. Run `vlatrace screen` first."
    )
  rows = lists.read(
    folder / folder_lib.RANKING, {"condition": ()}, [["condition"]]
  )
  return [row.text("condition") for row in rows][
    : errors.check_count("top", count)
  ]


def _expand(
  specs: Sequence[labels_lib.Spec],
  policy: policy_lib.Policy,
  windows: Sequence[str | int],
  heads: Sequence[str | int] | None,
) -> list[conditions_lib.Condition]:
  stack = policy.description.stack
  expand = functools.partial(
    conditions_lib.expand, resources=base.Resources(policies={"": policy})
  )
  found = expand(specs, stack, windows, heads or ["all"])
  for spec in specs if heads is None else ():
    if moved := labels_lib.open_interventions(spec):
      count = min(one.transformer(stack).heads for one in moved)
      found += expand([spec], stack, [1], range(count))
  distinct = {condition.digest: condition for condition in reversed(found)}
  return list(distinct.values())[::-1]


def _observe(
  plan: plan_lib.Plan, actor: acting.Actor, frames: int, slots: int | None
) -> dict[str, np.ndarray]:
  (part,) = plan.parts
  kept: dict[Any, dict] = {key: {} for key in list(plan.keys())}
  _log.info("Recording %d baseline episodes.", len(kept))
  for tasks in part.suite.group_by_scene(part.tasks):
    episodes = [
      dataclasses.replace(
        plan.episode(key),
        observers=(functools.partial(subsample.keep, seen, most=frames),),
      )
      for key, seen in kept.items()
      if key.task in tasks
    ]
    with contextlib.closing(plan.open(part, tasks, slots)) as world:
      limits = {"seed": plan.settings["seed"], "max_steps": part.max_steps}
      for _ in rollout.run(actor, part.suite, world, episodes, **limits):
        pass
  cameras = actor.description.cameras
  queries = [query for seen in kept.values() for query in seen.values()]
  return {
    "instruction": np.array([query.frame.instruction for query in queries]),
    "images": np.array([query.frame.stacked(cameras) for query in queries]),
    "state": np.array([query.frame.state for query in queries]),
    "moment": np.array([query.noise_seed for query in queries]),
  }


def _measure(
  path: pathlib.Path,
  actor: acting.Actor,
  seen: Mapping[str, np.ndarray],
  screened: Sequence[conditions_lib.Condition],
  methods: Sequence[str],
) -> dict[str, np.ndarray]:
  """Returns `[observations]` by method and digest. -1 marks what is to do."""
  count, file = len(seen["moment"]), path / folder_lib.CHANGES
  changes, saved = folder_lib.read_arrays(file), time.monotonic()
  screener = measuring.Screener(actor.policy, actor.batch_size)
  _log.info("Screening %d conditions on %d observations.", len(screened), count)
  baseline = conditions_lib.parse("baseline", actor.description.stack)
  for row in range(count):
    frame = observations.Frame.from_stacked(
      str(seen["instruction"][row]),
      actor.description.cameras,
      seen["images"][row],
      seen["state"][row],
    )
    query = acting.Query(frame, baseline, seen["moment"][row])
    for method in methods:
      stored = {
        condition: changes.setdefault(
          f"{method}_{condition.digest}", np.full(count, -1.0)
        )
        for condition in screened
      }
      missing = [
        condition for condition in screened if stored[condition][row] < 0
      ]
      for condition, value in screener.measure(actor, query, missing, method):
        stored[condition][row] = value
    if row == count - 1 or time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
      files.write_arrays(file, changes)
      saved = time.monotonic()
      _log.info("%d/%d observations", row + 1, count)
  return changes


def _rank(
  screened: Sequence[conditions_lib.Condition],
  methods: Sequence[str],
  changes: Mapping[str, np.ndarray],
  seen: Mapping[str, np.ndarray],
) -> pandas.DataFrame:
  table = pandas.DataFrame({"condition": [it.label for it in screened]})
  digests = [condition.digest for condition in screened]
  episodes = np.unique(seen["moment"][:, :-1], axis=0, return_inverse=True)[1]
  members = np.eye(episodes.max() + 1)[episodes.ravel()].T
  for method in methods:
    squares = np.stack([changes[f"{method}_{it}"] for it in digests], 1) ** 2
    ends = stats.ratio_interval(members @ squares, members @ (0 * squares + 1))
    for end, value in zip(
      ("", "_low", "_high"), (squares.mean(0), *ends), strict=True
    ):
      table[f"open_loop_{method}{end}"] = np.sqrt(np.maximum(value, 0))
  table = table.sort_values(
    f"open_loop_{methods[0]}", ascending=False, kind="stable", ignore_index=True
  )
  table.insert(0, "rank", table.index + 1)
  return table
