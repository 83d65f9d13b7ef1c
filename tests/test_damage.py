"""A damaged file is named or made again, and never read as a whole one."""

import json
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pandas
import pytest

from vlatrace_jax import errors
from vlatrace_jax.experiments import cka
from vlatrace_jax.experiments import report
from vlatrace_jax.probes.representations import banks
from vlatrace_jax.report import page
from vlatrace_jax.storage import artifacts
from vlatrace_jax.storage import store
from vlatrace_jax.system import files

FIXTURES = pathlib.Path(__file__).parent / "fixtures"


@pytest.mark.parametrize("compressed", [False, True])
def test_arrays_zeroed_or_cut_anywhere_are_whole_or_refused(
  tmp_path, compressed
):
  arrays = {"steps": np.arange(40), "heat": np.linspace(0, 1, 20)}
  files.write_arrays(file := tmp_path / "a.npz", arrays, compressed=compressed)
  whole, refused = file.read_bytes(), 0
  for place in range(len(whole)):
    head = whole[:place]
    for content in (head, head + bytes(8) + whole[place + 8 :]):
      file.write_bytes(content)
      try:
        np.testing.assert_equal(artifacts.read_arrays(file), arrays)
      except errors.UserError as error:
        assert "a.npz is damaged" in str(error)
        refused += 1
  assert refused > 1.5 * len(whole)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
  """Makes a CKA study of one bank, and returns what makes it again."""
  folder = tmp_path_factory.mktemp("study")
  vision, text = np.random.RandomState(0).randn(2, 2, 4, 6)
  views = {"vision": vision, "text": text}
  banks.write(folder / "a.npz", banks.Bank(list("abcd"), [0, 1], views, {}), {})
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(page, "_save_figure", lambda *_: [])
    yield lambda: cka.run([folder / "a.npz"], output_dir=folder / "cka").folder


DAMAGE = {
  "empty": lambda _: b"",
  "header only": lambda whole: whole[: whole.index(b"\n") + 1],
  "last line lost": lambda whole: whole[: whole.rindex(b"\n", 0, -1) + 1],
  "cut in a number": lambda whole: whole[:-5],
  "zeroed": lambda whole: whole[:-9] + bytes(8) + b"\n",
}


def test_a_damaged_cka_table_is_named_and_made_again(study):
  folder = study()
  whole = (table := folder / "cross_modal.csv").read_bytes()
  assert len(pandas.read_csv(table)) == 2
  for damage in DAMAGE.values():
    table.write_bytes(damage(whole))
    with pytest.raises(errors.UserError, match=r"cross_modal\.csv is missing"):
      report.run(folder)
  study()
  assert table.read_bytes() == whole
  assert report.run(folder)[0].exists()


@pytest.mark.parametrize("damage", ["empty", "header only", "cut in a number"])
def test_a_damaged_ranking_is_named(tmp_path, damage):
  folder = shutil.copytree(FIXTURES / "screen_v1", tmp_path / "screen")
  table = folder / "ranking.csv"
  table.write_bytes(DAMAGE[damage](table.read_bytes()))
  with pytest.raises(errors.UserError, match=r"ranking\.csv is missing or dam"):
    report.run(folder)


def test_a_manifest_with_a_field_of_another_type_is_named(tmp_path):
  manifest = vars(store.Manifest()) | {"runs": None}
  (tmp_path / store.MANIFEST).write_text(json.dumps(manifest))
  with pytest.raises(errors.UserError, match=r"damaged .* lacks 'runs'"):
    store.read(tmp_path)


_COMPILING = """
import jax, numpy as np
from vlatrace_jax.system import compilation, files

def compile_both():
  jax.clear_caches()
  compilation.keep_programs()
  for function in (jax.numpy.sin, jax.numpy.cos):
    function(np.ones(3))

compile_both()
cut, other = sorted((files.cache_dir() / "programs").glob("*-cache"))
(own := cut.with_name("my-cache")).write_text("No program.")
size, written = cut.stat().st_size, other.stat().st_mtime_ns
for kept in (size // 2, 0):
  compile_both()  # Both have now been found whole.
  cut.write_bytes(cut.read_bytes()[:kept])
  compile_both()
  assert cut.stat().st_size > 0.9 * size
assert own.exists() and other.stat().st_mtime_ns == written
"""


def test_a_truncated_program_is_compiled_again(tmp_path):
  variables = os.environ | {"VLATRACE_CACHE": str(tmp_path)}
  variables.pop("JAX_COMPILATION_CACHE_DIR", None)
  done = subprocess.run(
    [sys.executable, "-c", _COMPILING],
    env=variables,
    capture_output=True,
    text=True,
  )
  assert done.returncode == 0, done.stderr
  assert done.stderr.count("will be compiled again") == 2
  assert "Error reading" not in done.stderr
