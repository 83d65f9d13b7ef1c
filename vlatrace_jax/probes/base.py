"""`Probe`: one kind of experiment, from its options to its report sections.

A probe is a frozen dataclass whose fields are its config. Each field has a
default, and is filled from the flag of the same name. Listing the probe in
`registry.PROBES` gives it a command, a place in `trace`, and one in reports.
"""

from collections.abc import Callable, Mapping, Sequence
import dataclasses
import pathlib
from typing import ClassVar

import pandas

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax.probes.recordings import study as data_study
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import tables as tables_lib

# A run's CSV files, by their names without the ending.
Tables = Mapping[str, pandas.DataFrame]


class NotApplicableError(errors.UserError):
  """Says why a probe does not fit a study, so that a trace can leave it out."""


@dataclasses.dataclass(frozen=True)
class Probe:
  """By default, a sweep of `conditions` into the shared run folder.

  Attributes:
    kinds: The kinds of intervention that its sections show. Any kind that no
      probe lists gets a general section.
    table_names: All that `tables` can return. No such file of the user's is
      ever overwritten.
    printed_tables: The tables of the report that its command prints. A
      pattern with `*` stands for those that are not folded.
    tabletop_suites: Its default suites for a small model of the tabletop. If
      there are none, the model's own are used.
    libero_suites: Its default suites for a full-size model.
    has_own_folder: Whether it writes a folder of its own kind, and not
      episodes. In a trace that is a subfolder with the probe's name.
    is_traced: Whether `trace` runs it.
  """

  kinds: ClassVar[tuple[str, ...]] = ()
  table_names: ClassVar[tuple[str, ...]] = ()
  printed_tables: ClassVar[tuple[str, ...]] = ()
  tabletop_suites: ClassVar[tuple[str, ...]] = ()
  libero_suites: ClassVar[tuple[str, ...]] = ()
  has_own_folder: ClassVar[bool] = False
  is_traced: ClassVar[bool] = True

  # What to run.

  def conditions(self, study: study_lib.Study) -> list[str]:
    """Returns the labels that it compares with the baseline by default."""
    return []

  def with_defaults(self, study: study_lib.Study) -> study_lib.Study:
    """Fills in the suites and conditions that its own command was not given."""
    return study.replace(
      suites=default_suites(study, self.tabletop_suites, self.libero_suites),
      conditions=study.conditions or ["baseline", *self.conditions(study)],
    )

  def for_trace(self, traced: opening.OpenedStudy) -> opening.OpenedStudy:
    """Returns its part of a trace, or raises `NotApplicableError`."""
    # The trace's other choices are meant for knockouts and counterfactuals.
    return dataclasses.replace(traced, second_policy=None).replace(
      conditions=["baseline", *self.conditions(traced.study)],
      windows=["all"],
      heads=["all"],
      videos=0,
      second_checkpoint=None,
      labels=None,
    )

  def sweeps(self, opened: opening.OpenedStudy) -> list[opening.OpenedStudy]:
    """Returns what it rolls out, which a trace checks before it starts.

    Args:
      opened: What `with_defaults` or `for_trace` chose.

    Returns:
      The sweeps in order. The last is the one that is reported.
    """
    return [] if self.has_own_folder else [opened]

  def other_rollouts(self, opened: opening.OpenedStudy) -> list[int]:
    """Returns the step limit of each episode that it runs outside `sweeps`."""
    return []

  def run(
    self,
    opened: opening.OpenedStudy,
    sweeps: Sequence[opening.OpenedStudy],
    report: job.Report | None,
  ) -> tables_lib.Results | None:
    """Does the work. A probe with its own folder overrides this.

    Args:
      opened: What `with_defaults` or `for_trace` chose.
      sweeps: What `sweeps` returned for it.
      report: Writes a run folder's report, if one is wanted now.

    Returns:
      What the run folder holds, if it wrote to one.
    """
    for sweep in sweeps[:-1]:
      job.run(sweep, report=None)
    return job.run(sweeps[-1], report=report)

  def plan_on_data(self, opened: data_study.DataStudy) -> Callable[[], None]:
    """Checks its open-loop form on a dataset, and returns the work to do."""
    raise NotApplicableError("it needs a simulator")

  # What to report. These read stored results, and never need a model.

  @classmethod
  def tables(cls, run: run_lib.Run) -> Tables:
    """Returns those of its tables that a run has rows for."""
    return {}

  @classmethod
  def sections(cls, run: run_lib.Run, tables: Tables) -> list[page.Section]:
    """Returns its part of a run's report, given every probe's tables."""
    return []

  @classmethod
  def folder_report(cls, path: pathlib.Path) -> page.Content:
    """Returns the report on a folder of its own, finished or not."""
    raise NotImplementedError(f"{cls.__name__} has no folder of its own.")


def default_suites(
  study: study_lib.Study, tabletop: Sequence[str], libero: Sequence[str] = ()
) -> Sequence[str]:
  """Returns a study's suites, or else the default for its kind of model."""
  if study.suites:
    return study.suites
  if tabletop and opening.is_tabletop_model(study.checkpoint):
    return tabletop
  if names := opening.own_suites(study.checkpoint) or libero:
    return names
  raise errors.UserError(
    f"{errors.option('suite')} is required for this checkpoint. Name one or "
    "more, such as libero_goal or libero_10."
  )


def one_suite(study: study_lib.Study, tabletop: Sequence[str]) -> Sequence[str]:
  """Does what `default_suites` does, for a probe that takes only one."""
  suites = default_suites(study, tabletop)
  if len(set(suites)) > 1:
    raise errors.UserError(
      f"This probe takes one {errors.option('suite')}. Give each its own "
      f"{errors.option('output_dir')}."
    )
  return suites


def require_described_objects(traced: opening.OpenedStudy) -> None:
  """Leaves a probe out of a trace whose suites do not describe their scenes."""
  for suite in traced.suites:
    if not isinstance(suite, env.ProbedSuite):
      raise NotApplicableError(f"{suite.name} is no `env.ProbedSuite`")
