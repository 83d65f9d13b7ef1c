"""Evaluates each saved step of a training run, and plots success by step."""

from collections.abc import Mapping
import functools
import logging
import pathlib
import re
from typing import Any

from matplotlib import figure as figure_lib
import pandas

from vlatrace_jax import errors
from vlatrace_jax.models.tiny import folder as tiny_folder
from vlatrace_jax.plugins import factories
from vlatrace_jax.probes import evaluation
from vlatrace_jax.probes import reporting
from vlatrace_jax.probes.representations import checkpoint_list
from vlatrace_jax.report import folder as report_folder
from vlatrace_jax.report import model_comparison
from vlatrace_jax.report import page
from vlatrace_jax.report import run as run_lib
from vlatrace_jax.report import style
from vlatrace_jax.runs import job
from vlatrace_jax.runs import opening
from vlatrace_jax.runs import study as study_lib
from vlatrace_jax.runs import tables
from vlatrace_jax.storage import folder as folder_lib
from vlatrace_jax.storage import store
from vlatrace_jax.system import files
from vlatrace_jax.system import lists

_STEP_FOLDER = re.compile(r"step_(\d+)", re.ASCII)

_log = logging.getLogger(__name__)


def steps_of(checkpoint: str | None) -> dict[int, str]:
  """Returns a training run's checkpoints by step, and else nothing."""
  if (
    checkpoint is None
    or checkpoint.partition("/")[0] in tiny_folder.BUILT_IN
    or factories.is_factory(checkpoint)
  ):
    return {}
  return _stages_that_act(checkpoint) or checkpoint_list.saved_steps(checkpoint)


def _stages_that_act(run: str) -> dict[int, str]:
  """Returns the stages of `vlatrace train`, by the steps up to their ends."""
  steps, total = {}, 0
  for name in tiny_folder.STAGES:
    path = pathlib.Path(run, name).expanduser()
    if (path / tiny_folder.CARD).is_file():
      settings = tiny_folder.Stage(path).card["training"]["settings"]
      total += settings["steps"][settings["stages"].index(name)]
      if name != tiny_folder.STAGES[0]:  # That one only writes captions.
        steps[total] = str(path)
  return steps


def study_of_step(
  study: study_lib.Study, steps: Mapping[int, str], step: int
) -> study_lib.Study:
  """Returns what is run for one of `steps_of`."""
  return study.replace(
    checkpoint=steps[step], output_dir=study.folder / f"step_{step}"
  )


def run(study: study_lib.Study, steps: Mapping[int, str]) -> page.Content:
  """Fills a run folder for each step, and reports on all that are there."""
  if study.own_shard.total > 1:
    raise errors.UserError(
      f"{errors.option('shard')} cannot split a training run. Give each "
      f"machine some of its steps, as {errors.option('checkpoint')}."
    )
  probe = evaluation.Evaluation()
  with report_folder.claimed(study.folder):
    _refuse_another_run(study)
    for step in sorted(steps):
      _log.info("\n== step %d ==", step)
      own = study_of_step(study, steps, step)
      opened = opening.open_study(probe.with_defaults(own))
      job.run(opened, report=reporting.publish)
      opened.policy.release()
    with report_folder.replacing(study.folder) as scratch:
      return _publish(
        _stored_steps(study.folder), scratch, str(study.checkpoint)
      )


def _stored_steps(folder: pathlib.Path) -> dict[int, pathlib.Path]:
  """Includes steps whose checkpoints have been deleted since."""
  matches = {
    path: _STEP_FOLDER.fullmatch(path.name) for path in folder.iterdir()
  }
  steps = {
    int(match[1]): path
    for path, match in matches.items()
    if match and folder_lib.is_ours(path)
  }
  return dict(sorted(steps.items()))


def _refuse_another_run(study: study_lib.Study) -> None:
  address, file = (
    checkpoint_list.address_of(str(study.checkpoint)),
    study.folder / ".training-run",
  )
  if (
    file.exists()
    and _stored_steps(study.folder)
    and file.read_text("utf-8") != address
  ):
    raise errors.UserError(
      f"{study.folder} holds the steps of {file.read_text('utf-8')}. Choose "
      f"another {errors.option('output_dir')}, or delete {file} if that run "
      "has only moved."
    )
  files.write_text(file, address)


def _publish(
  folders: Mapping[int, pathlib.Path], target: pathlib.Path, name: str
) -> page.Content:
  runs = {step: run_lib.Run(store.read(path)) for step, path in folders.items()}
  table = pandas.concat(
    run.results.summary.assign(step=step) for step, run in runs.items()
  )
  table = table[["step", *table.columns[:-1]]]
  lists.write(target / "steps.csv", table)
  rows: list[Any] = list(table.itertuples())
  texts = [["step", "suite", "success"]]
  texts += [[str(row.step), row.suite, tables.cell(row)] for row in rows]
  sentences = []
  for suite in table["suite"].unique():
    own = [row for row in rows if row.suite == suite and row.episodes]
    if own:
      counts = dict.fromkeys(
        f"{row.successes} of {row.episodes} at step {row.step}"
        for row in (own[0], own[-1])
      )
      sentences.append(
        f"On {suite}, it succeeds in {', and in '.join(counts)}."
      )
  caption = "Success at each saved step, with 95% intervals."
  blocks: list[page.Block] = [
    page.Figure("steps", caption, functools.partial(_draw, table)),
    page.Table("steps", "The same rates, with their counts.", texts),
  ]
  ends = {f"step {step}": runs[step] for step in (min(runs), max(runs))}
  comparison = model_comparison.compare(ends)
  notes = [note for run in runs.values() for note in run.results.notes]
  content = page.Content(
    [
      page.Section("Success during training", blocks, sentences),
      *model_comparison.sections(ends, comparison),
    ],
    notes=list(dict.fromkeys(notes + comparison.notes)),
    introduction=["Each step's own report is in its folder, step_N."],
  )
  page.publish(target, f"{name} during training", content)
  return content


def _draw(table: pandas.DataFrame) -> figure_lib.Figure:
  figure, ((axes,),) = style.panels(1, 1, width=4, height=2.4)
  for number, (suite, rows) in enumerate(table.groupby("suite", sort=False)):
    look = style.series(number)
    axes.plot(rows["step"], 100 * rows["rate"], label=f" {suite}", **look)
    ends = 100 * rows["ci_low"], 100 * rows["ci_high"]
    axes.fill_between(
      rows["step"], *ends, color=look["color"], alpha=0.13, lw=0
    )
  axes.set(ylabel="success (%)", ylim=(-3, 103))
  style.layer_axis(axes, "training step")
  style.legend_below(figure, 2)
  return figure
