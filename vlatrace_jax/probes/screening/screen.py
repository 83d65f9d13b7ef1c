"""Records baseline observations once, and ranks conditions on them."""

from collections.abc import Mapping, Sequence
import dataclasses
import functools
import logging
import pathlib
import time

import numpy as np
import pandas

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import stats
from vlatrace_jax.interventions import base as interventions_base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.probes import base
from vlatrace_jax.probes import baseline_frames
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.probes.screening import sections
from vlatrace_jax.report import page
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import suite_names
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import measuring
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import result_tables
from vlatrace_jax.system import files
from vlatrace_jax.system import host
from vlatrace_jax.system import lists

FORMAT_VERSION = 1
METHODS = ("exact", "gradient")
OBSERVATIONS = baseline_frames.FILE
CHANGES = "changes.npz"
RANKING = "ranking.csv"

_CONDITIONS = ("gen_no_image", "gen_no_text")
_SECONDS_BETWEEN_SAVES = 30
_NOT_MEASURED = -1.0  # A change is never negative.
_NOT_IN_A_SCREEN = (
  interventions_base.Need.INSTANCE_MASKS,
  interventions_base.Need.EDITABLE_TASK,
  interventions_base.Need.SECOND_POLICY,
  interventions_base.Need.GRASPS,
)

_log = logging.getLogger(__name__)

_Arrays = Mapping[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Screen(base.Probe):
  """Ranks conditions by how far they move the actions, without rollouts.

  Attributes:
    methods: `exact`, `gradient` or both. The first one ranks.
    frames: Observations of each episode.
    each_head: Whether to add each head of each single layer.
  """

  methods: Sequence[str] = METHODS
  frames: int = 5
  each_head: bool = True

  printed_tables = ("ranking_top",)
  tabletop_suites = ("tabletop_goal",)
  has_own_folder = True
  is_traced = False

  def __post_init__(self) -> None:
    errors.check_count("frames", self.frames)
    for method in self.methods or [""]:
      if method not in METHODS:
        raise errors.unknown("method", method, METHODS)

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """See `base.Probe`."""
    suites = base.one_suite(study, self.tabletop_suites)
    conditions = study.conditions or _CONDITIONS
    _check_conditions(conditions)
    return study.replace(suites=suites, conditions=conditions)

  def run(
    self,
    opened: opening.OpenedStudy,
    sweeps: Sequence[opening.OpenedStudy],
    report: job.Report | None,
  ) -> None:
    """See `base.Probe`."""
    self.rank(opened)

  def rank(self, opened: opening.OpenedStudy) -> pandas.DataFrame:
    """Measures what the folder lacks, and returns the rows of `ranking.csv`."""
    study, path = opened.study, opened.study.folder
    methods = list(dict.fromkeys(self.methods))
    # The stored engine is not followed: a screen needs none once it has begun.
    stored = _open(path).manifest.get("settings", {})
    baseline = dataclasses.replace(
      opened, policy=policy_lib.resuming(opened.policy, stored)
    ).replace(conditions=["baseline"], windows=["all"], heads=["all"])
    plan = planning.prepare(baseline, stored={})
    (actor,) = plan.actors.values()
    screened = _expand(study, plan.resources, each_head=self.each_head)
    for condition in screened:
      if methods[0] == "gradient" and not condition.is_only_knockout:
        raise errors.UserError(
          f"{condition.label} is no knockout, so it has no gradient to rank "
          f"by. Put exact first in {errors.option('methods')}."
        )
    planning.verify(plan, plan.policies, screened, screen=methods)
    with files.locked("output_dir", path):
      seen = self._observations(path, plan, study.batch_size)
      # The actor's batch fits the episodes, and this one the conditions.
      batch_size = batching.at_most(study.policy_batch_size, len(screened))
      screener = measuring.Screener(
        actor.policy, batch_size or actor.batch_size
      )
      changes = _measure(path, plan, screener, seen, screened, methods)
      ranking = _rank(screened, methods, changes, seen)
      lists.write(path / RANKING, ranking)
      page.publish(
        path,
        f"Which conditions move the actions most ({path.name})",
        self.folder_report(path),
      )
    return ranking

  def _observations(
    self, path: pathlib.Path, plan: plan_lib.Plan, slots: int | None
  ) -> _Arrays:
    """Returns the folder's observations, which are recorded if it has none."""
    (part,) = plan.suites
    settings = baseline_frames.settings(plan, self.frames)
    folder, seen = _open(path), _read_if_present(path / OBSERVATIONS)
    stored = folder.manifest.get("settings", {})
    if not seen:
      folder.manifest[suite_names.AS_TYPED] = True
    elif suite_names.AS_TYPED not in folder.manifest:
      settings["suite"] = suite_names.kept(part.suite, stored.get("suite"))
    if seen:
      baseline_frames.refuse_changes(folder, settings)
    folder.manifest |= {
      "settings": settings,
      "origins": plan.origins,
      "versions": host.versions(),
    }
    folder.save()
    if not seen:
      (path / CHANGES).unlink(missing_ok=True)
      seen = baseline_frames.observe(plan, self.frames, slots)
      files.write_arrays(path / OBSERVATIONS, seen, compressed=True)
    return seen

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    study = opened.study.replace(
      conditions=opened.study.conditions or _CONDITIONS
    )
    _check_conditions(study.conditions or ())
    screened = _expand(study, opened.resources, each_head=self.each_head)
    return questions.knockouts(opened, screened)

  @classmethod
  def folder_report(cls, path: pathlib.Path) -> page.Content:
    """See `base.Probe`."""
    manifest = _open(path).manifest
    if not (path / RANKING).exists():
      return page.Content([], [f"The screen in {path.name} has not finished."])
    ranking = result_tables.read(path / RANKING, columns=["rank", "condition"])
    return sections.content(ranking, manifest)


def run(
  policy: policy_lib.Policy | policy_lib.PerSuiteCheckpoint,
  suite: env.Suite,
  *,
  output_dir: files.PathLike,
  conditions: Sequence[labels_lib.Spec] = _CONDITIONS,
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
  """Ranks conditions open-loop. Arguments that `sweep.run` has mean the same.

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
    policy_batch_size: Conditions in one call of the policy.

  Returns:
    The rows of `ranking.csv`.
  """
  probe = Screen(methods=methods, frames=frames, each_head=heads is None)
  _check_conditions(conditions)
  study = study_lib.Study(
    output_dir=output_dir,
    conditions=conditions,
    windows=windows,
    heads=heads or ["all"],
    tasks=tasks,
    trials=trials,
    max_steps=max_steps,
    seed=seed,
    physics=physics,
    batch_size=batch_size,
    policy_batch_size=policy_batch_size,
  )
  return probe.rank(opening.OpenedStudy(study, policy, [suite]))


def top(path: files.PathLike, count: int) -> list[str]:
  """Returns the labels at the top of a screen's ranking."""
  errors.check_count("top", count)
  folder = files.user_path("ranking", path)
  folder = folder.parent if folder.name == RANKING else folder
  if not (folder / RANKING).is_file():
    raise errors.UserError(
      f"{folder} has no {RANKING}. Run `vlatrace screen` first."
    )
  rows = lists.read(
    folder / RANKING, {"condition": ()}, [["condition"]], has_more=True
  )
  return [row.text("condition") for row in rows[:count]]


def _open(path: pathlib.Path) -> folder_lib.Folder:
  return folder_lib.open_folder(
    path,
    "screen",
    FORMAT_VERSION,
    fields=("settings", "origins", "versions"),
    outputs=("*.csv", "*.html", "*.npz"),
  )


def _read_if_present(file: pathlib.Path) -> dict[str, np.ndarray]:
  return artifacts.read_arrays(file) if file.exists() else {}


def _check_conditions(conditions: Sequence[labels_lib.Spec]) -> None:
  labels_lib.check(conditions)
  labels_lib.refuse_needs(conditions, _NOT_IN_A_SCREEN, "screened")
  if "baseline" in conditions:
    raise errors.UserError(
      "Every condition is compared with the baseline, so leave out baseline."
    )


def _expand(
  study: study_lib.Study,
  resources: interventions_base.Resources,
  *,
  each_head: bool,
) -> list[conditions_lib.Condition]:
  """Returns one condition for each effect."""
  stack, specs = resources.description.stack, study.conditions or ()
  expand = functools.partial(
    building.expand,
    stack=stack,
    resources=resources,
  )
  conditions = expand(specs, windows=study.windows, heads=study.heads)
  for spec in specs if each_head else ():
    moved = labels_lib.open_interventions(spec)
    if moved and all(one.has_heads for one in moved):
      heads = min(one.transformer(stack).heads for one in moved)
      conditions += expand([spec], windows=[1], heads=range(heads))
  return list(plan_lib.first_of_each_digest(conditions).values())


def _measure(
  path: pathlib.Path,
  plan: plan_lib.Plan,
  screener: measuring.Screener,
  seen: _Arrays,
  screened: Sequence[conditions_lib.Condition],
  methods: Sequence[str],
) -> _Arrays:
  """Returns each observation's change, under the name `METHOD_DIGEST`."""
  count, file = len(seen["moment"]), path / CHANGES
  changes, saved_at = _read_if_present(file), time.monotonic()
  _log.info("Screening %d conditions on %d observations.", len(screened), count)
  (actor,) = plan.actors.values()
  for row, query in enumerate(baseline_frames.queries(seen, plan)):
    for method in methods:
      stored = {
        condition: changes.setdefault(
          f"{method}_{condition.digest}", np.full(count, _NOT_MEASURED)
        )
        for condition in screened
      }
      missing = [
        condition
        for condition in screened
        if stored[condition][row] == _NOT_MEASURED
      ]
      for condition, value in screener.measure(actor, query, missing, method):
        stored[condition][row] = value
    if row == count - 1 or time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
      files.write_arrays(file, changes)
      saved_at = time.monotonic()
      _log.info("%d/%d observations", row + 1, count)
  return changes


def _rank(
  screened: Sequence[conditions_lib.Condition],
  methods: Sequence[str],
  changes: _Arrays,
  seen: _Arrays,
) -> pandas.DataFrame:
  table = pandas.DataFrame(
    {"condition": [condition.label for condition in screened]}
  )
  episodes = baseline_frames.episodes_of(seen["moment"])
  membership = np.eye(episodes.max() + 1)[episodes].T
  for method in methods:
    columns = [
      changes[f"{method}_{condition.digest}"] for condition in screened
    ]
    squares = np.stack(columns, axis=1) ** 2  # [observations, conditions]
    # Frames of one episode are alike, so the interval is over episodes.
    low, high = stats.ratio_interval(
      membership @ squares, membership @ np.ones_like(squares)
    )
    mean_squares = {"": squares.mean(axis=0), "_low": low, "_high": high}
    for suffix, values in mean_squares.items():
      table[f"open_loop_{method}{suffix}"] = np.sqrt(np.maximum(values, 0))
  table = table.sort_values(
    f"open_loop_{methods[0]}", ascending=False, kind="stable", ignore_index=True
  )
  table.insert(0, "rank", table.index + 1)
  return table
