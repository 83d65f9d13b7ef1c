"""Attention localization: where the action queries look."""

from collections.abc import Sequence
import dataclasses

from vlatrace_jax import models
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.models import opening as models_opening
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.probes import base
from vlatrace_jax.probes.attention import sections as attention_sections
from vlatrace_jax.probes.attention import tables as attention_tables
from vlatrace_jax.probes.attention import views
from vlatrace_jax.probes.recordings import questions
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import page
from vlatrace_jax.report import provenance
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import tables as tables_lib
from vlatrace_jax.runtime import recording
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import store

_NONE = "none"
# Two runs' heatmaps can be compared only if these settings are equal.
_AVERAGED_OVER = ("layers", "heads", "denoising_steps")


@dataclasses.dataclass(frozen=True)
class Localization(base.Probe):
  """Measures where the action queries look, against the simulator's masks.

  Attributes:
    attention: What to record.
    earlier_checkpoint: One to show beside the study's, or `none`. By default a
      built-in model's c1.
  """

  attention: recording.Attention = recording.Attention()  # noqa: RUF009
  earlier_checkpoint: str | None = None

  table_names = ("localization", "localization_by_outcome", "attention_mass")
  printed_tables = ("attention_by_camera", "localization_*")
  tabletop_suites = ("tabletop_long",)
  libero_suites = ("libero_10",)

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """See `base.Probe`."""
    base.require_described_objects(traced)
    if traced.description.patches is None:
      raise base.NotApplicableError(
        "the policy is no `policy.RecordsAttention`"
      )
    return super().for_trace(traced)

  def sweeps(self, opened: opening.OpenedStudy) -> list[opening.OpenedStudy]:
    """Records the same episodes of the earlier checkpoint first."""
    recorded = opened.replace(attention=self.attention)
    study = recorded.study
    name = earlier_checkpoint(study.checkpoint, self.earlier_checkpoint)
    if name is None:
      return [recorded]
    policy = models_opening.open_earlier(
      name,
      opening.options_for(
        name, study.checkpoint_options, opening.folder_defaults(study)
      ),
      fine_tuned=opened.policy,
      suites=[suite.name for suite in opened.suites],
    )
    earlier = dataclasses.replace(recorded, policy=policy).replace(
      checkpoint=name, output_dir=study.folder / store.EARLIER, videos=0
    )
    return [earlier, recorded]

  def run(
    self,
    opened: opening.OpenedStudy,
    sweeps: Sequence[opening.OpenedStudy],
    report: job.Report | None,
  ) -> tables_lib.Results:
    """Keeps one checkpoint in memory at a time."""
    for earlier in sweeps[:-1]:
      job.run(earlier, report=None)
      if not isinstance(earlier.policy, policy_lib.PerSuiteCheckpoint):
        earlier.policy.release()
    return job.run(sweeps[-1], report=report)

  def plan_on_data(self, opened: data_study.DataStudy) -> questions.Work:
    """See `base.Probe`."""
    if opened.description.patches is None:
      raise base.NotApplicableError(
        "the policy is no `policy.RecordsAttention`"
      )
    return questions.attention(opened, self.attention)

  @classmethod
  def tables(cls, run: run_lib.Run) -> base.Tables:
    """See `base.Probe`."""
    return attention_tables.tables(run)

  @classmethod
  def sections(
    cls, run: run_lib.Run, tables: base.Tables
  ) -> list[page.Section]:
    """See `base.Probe`."""
    runs, tables_by_run = {}, {}
    if earlier := _earlier_run(run):
      name = f"{provenance.checkpoint(earlier)} (earlier)"
      runs[name], tables_by_run[name] = earlier, cls.tables(earlier)
    name = provenance.checkpoint(run)
    runs[name], tables_by_run[name] = run, tables
    return [
      *attention_sections.sections(run, tables_by_run),
      *views.sections(runs),
    ]


def earlier_checkpoint(checkpoint: str | None, given: str | None) -> str | None:
  """Returns what is shown beside a checkpoint, if anything is."""
  if given:
    return None if given == _NONE else given
  name = (checkpoint or models.DEFAULT).removesuffix("/c2")
  return f"{name}/c1" if name in tiny_folder.BUILT_IN else None


def _earlier_run(run: run_lib.Run) -> run_lib.Run | None:
  path = run.record.folder / store.EARLIER
  if not folder_lib.is_ours(path):
    return None
  earlier = run_lib.Run(store.read(path))
  is_comparable = all(
    earlier.manifest.attention.get(name) == run.manifest.attention.get(name)
    for name in _AVERAGED_OVER
  )
  # It may lack later cameras, as OFT's base model does, but not the one shown.
  cameras = run.manifest.attention.get("cameras", [])
  shown = run.manifest.attention.get("camera")
  needed = cameras[: cameras.index(shown) + 1] if shown in cameras else cameras
  earlier_cameras = earlier.manifest.attention.get("cameras", [])
  has_cameras = earlier_cameras[: len(needed)] == needed
  return earlier if is_comparable and has_cameras else None
