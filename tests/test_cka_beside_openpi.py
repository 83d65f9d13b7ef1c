"""The kernels, installed without dependencies beside openpi's pins."""

import shutil
import subprocess
import sys

import pytest

from tests import cases
from tests import installing


@pytest.mark.slow
@pytest.mark.skipif(
  sys.version_info >= (3, 13), reason="NumPy 1.26 ends at 3.12"
)
@pytest.mark.parametrize(
  "chosen",
  [
    pytest.param("kornblith or manuals or jackknife", id="some"),
    cases.lengthy("", id="all"),
  ],
)
def test_the_kernels_tests_pass_on_jax_0_5(chosen, tmp_path):
  python = installing.new_python(tmp_path / "venv")
  installing.pip_install(
    python, "--no-compile", "jax==0.5.3", "numpy==1.26.4", "pytest"
  )
  installing.pip_install(
    python, "--no-deps", installing.copy_of_source(tmp_path)
  )
  for file in ("tests/test_cka.py", "docs/cka.md"):
    (tmp_path / file).parent.mkdir()
    shutil.copy(installing.ROOT / file, tmp_path / file)
  subprocess.run(
    [python, "-I", "-m", "pytest", "-q", "tests", "-k", chosen],
    cwd=tmp_path,
    check=True,
  )
