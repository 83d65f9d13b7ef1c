"""The whole chain in one command, and its report in a browser."""

import contextlib
import csv
import io
import pathlib
import shutil
from unittest import mock

import pandas
import pytest

from tests import test_page
from vlatrace_jax import sweep
from vlatrace_jax.experiments import cli
from vlatrace_jax.probes import reporting
from vlatrace_jax.report import latex
from vlatrace_jax.runs import estimating
from vlatrace_jax.runs import planning
from vlatrace_jax.runtime.rollout import slots
from vlatrace_jax.storage import store
from vlatrace_jax.system import files
from vlatrace_jax.system import variables

pytestmark = pytest.mark.slow

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
HOSTILE = "=1+1 <img src=x onerror=alert(1)> $\\bad_{&%# red cube"


def command(line):
  with (
    contextlib.redirect_stdout(io.StringIO()) as printed,
    variables.restored(),
  ):
    assert cli.main(line.split()) == 0
  return printed.getvalue()


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
  root = tmp_path_factory.mktemp("trace")
  with (root / "edits.csv").open("w", newline="") as file:
    csv.writer(file).writerows(
      [["id", "task", "instruction"], ["odd", 0, HOSTILE]]
    )
  line = (
    f"trace --output_dir={root}/run --edits={root}/edits.csv --tasks=0 "
    "--trials=2 --conditions=gen_no_image --masks=target_black "
    "--sample_count=20"
  )
  estimate = command(f"{line} --dry_run")
  assert not (root / "run").exists()
  command(line)
  return root / "run", line, estimate


def test_probes_share_one_baseline_and_a_rerun_plays_nothing(
  traced, monkeypatch
):
  folder, line, estimate = traced
  played = [len(store.read(it).entries) for it in (folder, folder / "earlier")]
  # The baseline, 7 knockouts, a mask, an edit, and 3 counterfactual conditions.
  assert played == [2 * 13, 2]
  assert ["all", "28", "1400"] in [row.split() for row in estimate.splitlines()]
  assert "Memory: about" in estimate and "Time: about" in estimate
  assert set(sweep.read(folder).tables) == {*reporting.table_names()} - {
    "chains",
    "subtasks",
    "matched_controls",
    "robustness",
    "categories",
    "missing_tasks",
  }
  pngs, pdfs = (
    {file.stem for file in (folder / "figures").glob(pattern)}
    for pattern in ("*.png", "*.pdf")
  )
  assert pngs and pngs == pdfs
  monkeypatch.setattr(slots, "Slots", None)
  prepare = mock.Mock(wraps=planning.prepare)
  monkeypatch.setattr(planning, "prepare", prepare)
  said = command(line)
  assert "the data cannot decide" in said and "CKA" in said
  planned = [call.args[0].study for call in prepare.call_args_list]
  in_folder = [study.conditions for study in planned if study.folder == folder]
  assert len(in_folder) == len(set(in_folder)) == 5  # Each sweep once.


def test_a_users_text_stays_text_in_csv_and_latex(traced):
  folder = traced[0]
  for name in ("edit_rates.csv", "tables/edits.csv"):
    assert pandas.read_csv(folder / name)["edit"][0] == f"'{HOSTILE}"
  assert (
    r"{=1+1 \textless{}img src=x onerror=alert(1)\textgreater{} "
    r"\$\textbackslash{}bad\_\{\&\%\# red cube}"
  ) in (folder / "tables/edits.tex").read_text()
  assert "\\\\\n{[1]}" in latex.table([["a"], ["b"], ["[1]"]], "")


@test_page.needs_chromium
def test_a_point_of_a_real_trace_shows_its_episodes(traced, tmp_path):
  alone = pathlib.Path(shutil.copy(traced[0] / store.REPORT, tmp_path))
  with test_page.opened(alone, width=390) as page:
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.get_by_text(HOSTILE, exact=True).count() == 1
    page.locator("figure").get_by_title("gen_no_image@4w3").click()
    without, with_it = test_page.headings(page)
    assert without.startswith("baseline: succeeded")
    assert (
      with_it.startswith("gen_no_image@4w3:") and "succeeded" not in with_it
    )
    first, second = page.locator(".panel svg").all()
    assert first.screenshot() != second.screenshot()


def test_runs_of_every_format_side_by_side_while_one_is_written(
  tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  for name in ("run_v1", "run_v2", "run_v3", "screen_v1"):
    shutil.copytree(FIXTURES / name, name)
  journal = tmp_path / "run_v1" / store.JOURNAL
  journal.write_text("".join(journal.read_text().splitlines(True)[:-1]))
  (tmp_path / "run_v1" / store.EPISODES).unlink()
  with files.locked("", tmp_path / "run_v1"):
    assert "runs/report/report.html" in command("report run_v1")
    command("report run_v1 run_v2 run_v3 screen_v1")
  page = (tmp_path / "runs/report" / store.REPORT).read_text()
  assert "run_v1: Cells with episodes still to run: 1" in page
  assert "Side by side" in page and "Open-loop screening" in page
  assert not (tmp_path / "run_v1" / store.REPORT).exists()
  assert cli.main(["report", "run_v1", "--output_dir=run_v2"]) == 2
  assert "could be overwritten" in capsys.readouterr().err


def test_a_version_2_folder_opens_whole():
  results = sweep.read(FIXTURES / "run_v2")
  found = {"summary": results.summary, "episodes": results.episodes}
  for name, table in (found | dict(results.tables)).items():
    file = FIXTURES / "run_v2" / f"{name}.csv"
    if name not in ("localization", "localization_by_outcome", "failures"):
      read_back = pandas.read_csv(io.StringIO(table.to_csv(index=False)))
      stored = pandas.read_csv(file)
      pandas.testing.assert_frame_equal(read_back[stored.columns], stored)
  failed = results.episodes.query("outcome == 'failure'")
  assert set(failed["failure"]) == {"unknown"}
  mass = results.tables["localization"].query(
    "phase == 'full' & layer == 'mean' & region == 'object' & metric == 'mass'"
  )["mean"]
  assert mass.iloc[0] == pytest.approx(0.12299, abs=1e-4)


def test_a_dry_run_counts_the_rollouts_of_cka(tmp_path, monkeypatch):
  speed = estimating.Speed(seconds_per_step=1, host_bytes=0, device_bytes=None)
  monkeypatch.setattr(estimating, "measure_speed", lambda *_: speed)
  line = (
    "trace --dry_run --probes=cka,mask --masks=target_black --trials=1 "
    "--tasks=0 --max_steps=10 --samples=tabletop_goal --sample_count=30 "
    f"--output_dir={tmp_path}/run"
  )

  def rows(flags):
    return [row.split() for row in command(f"{line} {flags}").splitlines()]

  # Six frames of each of five tasks take two episodes of each.
  assert ["cka", "10", "10", "100"] in (counted := rows("--frames=rollouts"))
  assert ["all", "12", "120"] in counted
  assert ["all", "2", "20"] in rows("--frames=first")
  assert not (tmp_path / "run").exists()
