"""The installed command on real LIBERO, away from the checkout."""

import os
import signal
import subprocess
import sys
import sysconfig
import time

import pandas
import pytest

from tests import installing
from tests import libero_files
from vlatrace_jax.storage import store

pytestmark = [pytest.mark.slow, libero_files.needed]


def install(source, folder):
  """Installs the package alone; its dependencies are borrowed from ours."""
  installing.pip_install(installing.new_python(folder), "--no-deps", source)
  (site,) = folder.glob("lib/*/site-packages")
  assert {path.name.partition("-")[0] for path in site.iterdir()} == {
    "vlatrace_jax"
  }
  (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
  return folder / "bin/vlatrace"


def build_wheel(folder):
  source = installing.copy_of_source(folder)
  subprocess.run(
    [sys.executable, "-m", "build", "-o", folder, source], check=True
  )
  return next(folder.glob("*.whl"))


def knockout(program, checkpoint, flags):
  known = f"--openpi_config=pi05_libero --suite=libero_10 --tasks=2 {flags}"
  return [*program, "knockout", f"--checkpoint={checkpoint}", *known.split()]


@pytest.mark.parametrize("physics", libero_files.ENGINES_BUT_LENGTHY_WARP)
def test_an_installed_sweep_compiles_nothing_for_more_conditions(
  checkpoint, tmp_path, physics
):
  if physics == "mujoco":
    source = build_wheel(tmp_path)
  elif (installing.ROOT / ".git").exists():
    source = f"git+{installing.ROOT.as_uri()}"
  else:
    pytest.skip("This is no git checkout")
  program = [install(source, tmp_path / "venv")]
  variables = {**os.environ, "VLATRACE_CACHE": str(tmp_path / "cache")}
  variables.pop("PYTHONPATH", None)

  def sweep(flags):
    line = knockout(
      program,
      checkpoint,
      f"--physics={physics} --trials=1 --max_steps=2 {flags}",
    )
    subprocess.run(line, cwd=tmp_path, env=variables, check=True)
    return {file.name for file in (tmp_path / "cache/programs").iterdir()}

  programs = sweep("--conditions=baseline --videos=1")
  assert any("for_each_row" in name for name in programs)
  assert sweep("--conditions=prefill+gen_no_image --windows=all,1") == programs
  folder = tmp_path / "runs/knockout"
  episodes = pandas.read_csv(folder / store.EPISODES)
  assert episodes["outcome"].tolist() == ["failure"] * 5
  assert episodes["hand_x"].is_unique
  manifest = store.read(folder).manifest
  assert manifest.settings["physics"] == physics
  assert manifest.runs[-1]["renderer"]["seconds_per_frame"] > 0
  assert "<img" in (folder / store.REPORT).read_text()


@pytest.mark.lengthy
def test_a_killed_sweep_resumes_to_an_unbroken_ones_results(
  checkpoint, tmp_path
):
  def line(name, batch_size):
    program = [sys.executable, "-m", "vlatrace_jax.experiments.cli"]
    flags = "--conditions=baseline,gen_no_image --trials=4 --max_steps=7"
    flags += f" --batch_size={batch_size} --output_dir={tmp_path / name}"
    return knockout(program, checkpoint, flags)

  subprocess.run(line("whole", 7), check=True)
  journal = tmp_path / "broken" / store.JOURNAL
  with subprocess.Popen(line("broken", 1)) as process:
    while process.poll() is None and not (
      journal.exists() and journal.stat().st_size
    ):
      time.sleep(0.01)
    process.kill()
  assert process.returncode == -signal.SIGKILL
  finished = journal.read_text()
  assert 0 < finished.count("\n") < 8
  subprocess.run(line("broken", 3), check=True)
  assert journal.read_text().startswith(finished)
  assert journal.read_text().count("\n") == 8
  for name in (store.EPISODES, store.SUMMARY):
    assert (tmp_path / "broken" / name).read_text() == (
      tmp_path / "whole" / name
    ).read_text()
