"""`vlatrace linear_probe`: from baseline episodes to read-outs and vectors."""

from collections.abc import Mapping, Sequence
import dataclasses
import logging
import pathlib

import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import knockout as knockout_lib
from vlatrace_jax import models
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites as sites_lib
from vlatrace_jax.interventions import building
from vlatrace_jax.models import opening as models_opening
from vlatrace_jax.probes import base
from vlatrace_jax.probes import baseline_frames
from vlatrace_jax.probes.attention import probe as attention_probe
from vlatrace_jax.probes.readouts import observing
from vlatrace_jax.probes.readouts import scoring
from vlatrace_jax.probes.readouts import sections
from vlatrace_jax.probes.readouts import variables as variables_lib
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import page
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import plan as plan_lib
from vlatrace_jax.runs import planning
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import captures
from vlatrace_jax.runtime import capturing
from vlatrace_jax.runtime import querying
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import result_tables
from vlatrace_jax.system import files
from vlatrace_jax.system import host
from vlatrace_jax.system import lists

FORMAT_VERSION = 1
READ_OUTS = "read_outs.csv"
DIRECTIONS = "directions"

_KIND = "linear_probe"
# Those with one vector for each token.
_SITES = [
  site for site in sites_lib.ALL if not site.endswith(("attention", "head_out"))
]

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class LinearProbe(base.Probe):
  """Reads what the simulator knows out of hidden states, beside controls.

  Attributes:
    variables: Some of `variables.NAMES`.
    sites: Where states are read, at every layer.
    roles: The prefix's tokens that are averaged, one role or group at a time.
    split: Whether whole episodes or whole tasks are held out.
    frames: The most observations of one episode.
    other_checkpoints: More to read on the same frames, or `none`. By default a
      built-in model's c1.
  """

  variables: Sequence[str] = variables_lib.NAMES
  sites: Sequence[str] = ("prefix.resid_pre", "action.resid_pre")
  roles: Sequence[str] = ("image", "instruction")
  split: str = "episode"
  frames: int = 10
  other_checkpoints: Sequence[str] | None = None

  printed_tables = ("best_read_outs",)
  tabletop_suites = ("tabletop_goal",)
  has_own_folder = True
  is_traced = False

  def __post_init__(self) -> None:
    errors.check_count("frames", self.frames)
    choices = {
      "variable": (self.variables, variables_lib.NAMES),
      "site": (self.sites, _SITES),
      "split": ([self.split], scoring.SPLITS),
    }
    for kind, (given, known) in choices.items():
      for value in given or [""]:
        if value not in known:
          raise errors.unknown(kind, value, known)

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """See `base.Probe`."""
    suites = base.one_suite(study, self.tabletop_suites)
    return study.replace(suites=suites, conditions=["baseline"])

  def run(
    self,
    opened: opening.OpenedStudy,
    sweeps: Sequence[opening.OpenedStudy],
    report: job.Report | None,
  ) -> None:
    """Records the folder's frames if it has none, and fits all read-outs."""
    study, path = opened.study, opened.study.folder
    plan = planning.prepare(opened, _open(path).manifest.get("settings", {}))
    (part,) = plan.suites
    per_task = part.trials if self.split == "episode" else 1
    scoring.check_split(self.split, per_task * len(part.tasks))
    name = study.checkpoint or models.DEFAULT
    actors = {name: plan.actors[part.name]} | self._other_actors(opened, name)
    reducers = {label: self._reducer(actor) for label, actor in actors.items()}

    with files.locked("output_dir", path):
      folder = _open(path)
      seen, notes = _without_errors(self._observations(folder, plan, study))
      variables, left_out = variables_lib.find(
        seen, list(dict.fromkeys(self.variables))
      )
      if not variables:
        raise errors.UserError(f"Nothing can be read out. {' '.join(left_out)}")
      queries = _queries(seen, plan.description)
      states: dict[scoring.Place, np.ndarray] = {}
      for label, actor in actors.items():
        states |= _read_states(label, actor, reducers[label], queries)
      scores = scoring.score(
        states, variables, seen, split=self.split, seed=study.seed
      )
      folder.manifest |= {"split": self.split, "notes": notes + left_out}
      _store(folder, scores, checkpoint=name)
      page.publish(
        path,
        f"What can be read from the hidden states ({path.name})",
        self.folder_report(path),
      )

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """Reads out the recorded state and action."""
    frames, study = opened.sample.frames, opened.study
    steps = np.array([frame.step for frame in frames])
    texts = [frame.instruction or "" for frame in frames]
    seen = {
      "task": np.unique(texts, return_inverse=True)[1],
      "trial": np.array([frame.episode for frame in frames]),
      # Sampled steps seldom repeat, so the control gets to know their decile.
      "step": np.digitize(steps, np.quantile(steps, np.arange(1, 10) / 10)),
    }
    scoring.check_split(
      self.split, scoring.units_of(seen, self.split).max() + 1
    )
    variables = variables_lib.of_recording(frames)
    if not variables:
      raise base.NotApplicableError("its state and action never change")
    reducer, name = (
      self._reducer(opened.actor),
      study.checkpoint or models.DEFAULT,
    )
    baseline = building.parse("baseline", opened.description.stack)
    queries = [opened.query(row, baseline) for row in range(len(frames))]

    def work() -> None:
      states = _read_states(name, opened.actor, reducer, queries)
      scores = scoring.score(
        states, variables, seen, split=self.split, seed=study.seed
      )
      folder = _open(study.folder / _KIND)
      folder.manifest |= opened.facts() | {"split": self.split, "notes": []}
      _store(folder, scores, checkpoint=name)

    return work

  @classmethod
  def folder_report(cls, path: pathlib.Path) -> page.Content:
    """See `base.Probe`."""
    manifest = _open(path).manifest
    if not (path / READ_OUTS).exists():
      return page.Content([], [f"The read-outs in {path.name} are unfinished."])
    table = result_tables.read(
      path / READ_OUTS,
      columns=[*scoring.Place._fields, "variable", "score"],
      text_columns=["checkpoint", "role"],
    )
    return sections.content(table, manifest)

  def _other_actors(
    self, opened: opening.OpenedStudy, own_name: str
  ) -> dict[str, acting.Actor]:
    study, (suite,) = opened.study, opened.suites
    actors = {}
    for given in self.other_checkpoints or [""]:
      name = attention_probe.earlier_checkpoint(study.checkpoint, given)
      if name is not None and name != own_name:
        policy = models_opening.open_earlier(
          name,
          opening.options_for(name, study.checkpoint_options, {}),
          fine_tuned=opened.policy,
          suites=[suite.name],
        )
        actors[name] = acting.Actor(
          policy_lib.for_suite(policy, suite.name), study.policy_batch_size
        )
    return actors

  def _reducer(self, actor: acting.Actor) -> captures.Reducer:
    """Returns what averages each site's tokens, or refuses a policy."""
    description = actor.description
    sites_lib.check(self.sites, description.sites)
    stack = description.stack.encoder or description.stack
    in_prefix = description.stack.roles_in("prefix")
    for role in self.roles or [""]:
      if not knockout_lib.roles_named(role, stack) & in_prefix:
        raise errors.UserError(
          f"This policy's prefix has no {role} tokens. Leave it out of "
          f"{errors.option('roles')}."
        )
    steps = ["steps"] if description.denoising_steps else []
    wanted = [
      captures.Capture(site, roles=[*dict.fromkeys(self.roles)], mean="tokens")
      if site in sites_lib.PREFIX
      else captures.Capture(site, roles=["action"], mean=[*steps, "tokens"])
      for site in self.sites
    ]
    return captures.Reducer(wanted, description, actor.layout)

  def _observations(
    self, folder: folder_lib.Folder, plan: plan_lib.Plan, study: study_lib.Study
  ) -> variables_lib.Arrays:
    file = folder.path / baseline_frames.FILE
    settings = baseline_frames.settings(plan, self.frames)
    if file.exists():
      baseline_frames.refuse_changes(folder, settings)
      return artifacts.read_arrays(file)
    (folder.path / READ_OUTS).unlink(missing_ok=True)
    folder.manifest |= {
      "settings": settings,
      "origins": plan.origins,
      "versions": host.versions(),
    }
    folder.save()
    seen = observing.observe(plan, self.frames, study.batch_size)
    files.write_arrays(file, seen, compressed=True)
    return seen


def _open(path: pathlib.Path) -> folder_lib.Folder:
  return folder_lib.open_folder(
    path,
    _KIND,
    FORMAT_VERSION,
    fields=("settings", "origins", "versions"),
    outputs=("*.csv", "*.html", "*.npz", DIRECTIONS),
  )


def _without_errors(
  seen: variables_lib.Arrays,
) -> tuple[variables_lib.Arrays, list[str]]:
  """Returns the frames of sound episodes, and a note if there were others."""
  is_sound = seen["outcome"] != "error"
  if is_sound.all():
    return seen, []
  if not is_sound.any():
    raise errors.UserError(
      "Every episode ended in an error. `vlatrace knockout "
      "--conditions=baseline` says which."
    )
  count = len(set(variables_lib.episodes_of(seen)[~is_sound]))
  note = f"Episodes that ended in an error are left out ({count})."
  return {name: array[is_sound] for name, array in seen.items()}, [note]


def _queries(
  seen: variables_lib.Arrays, description: policy_lib.Description
) -> list[querying.Query]:
  baseline = building.parse("baseline", description.stack)
  names = ("instruction", "images", "state", "noise_seed")
  return [
    querying.Query(
      observations.Frame.from_stacked(
        str(text), description.cameras, images, state
      ),
      baseline,
      noise_seed,
    )
    for text, images, state, noise_seed in zip(
      *(seen[name] for name in names), strict=True
    )
  ]


def _read_states(
  checkpoint: str,
  actor: acting.Actor,
  reducer: captures.Reducer,
  queries: Sequence[querying.Query],
) -> Mapping[scoring.Place, np.ndarray]:
  """Shows a checkpoint every frame, and then frees its weights."""
  _log.info("%s: reading %d frames.", checkpoint, len(queries))
  try:
    activations = capturing.run(actor, queries, reducer).activations
  finally:
    actor.release()
    actor.policy.release()
  states = {}
  for site, means in activations.items():  # [frames, layers, roles, width]
    if not np.isfinite(means).all():
      raise errors.UserError(
        f"{checkpoint} gives NaN or infinity at {site}. Try "
        f"{errors.option('dtype')}=float32."
      )
    for index, role in enumerate(reducer.by_site[site].capture.roles or ()):
      for layer in range(means.shape[1]):
        place = scoring.Place(checkpoint, site, role, layer)
        states[place] = means[:, layer, index]
  return states


def _store(
  folder: folder_lib.Folder, scores: scoring.Scores, checkpoint: str
) -> None:
  # Without its table, a folder reads as unfinished, and never as a mixture.
  (folder.path / READ_OUTS).unlink(missing_ok=True)
  folder.save()
  _write_directions(folder.path / DIRECTIONS, scores, checkpoint)
  lists.write(folder.path / READ_OUTS, scores.table)


def _write_directions(
  folder: pathlib.Path, scores: scoring.Scores, checkpoint: str
) -> None:
  """Replaces the vectors. A read-out of states that never vary has none."""
  for stale in folder.glob("*/*/layer*/*.npy"):
    stale.unlink()
  for (place, value), direction in scores.directions.items():
    if place.checkpoint == checkpoint and direction.any():
      inner = folder / place.site / place.role / f"layer{place.layer}"
      with (
        files.replacing(inner / f"{value}.npy") as scratch,
        scratch.open("wb") as stream,
      ):
        np.save(stream, direction)
