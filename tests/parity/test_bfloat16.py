"""bfloat16's error against the originals' float32, on a CPU's two programs.

The second is an accelerator's, which also rounds the results of its products.
"""

import jax
import numpy as np
import pytest

from tests import small_tokenizers
from tests.parity import reference
from tests.parity import test_openvla
from tests.parity import test_pi05_openpi
from vlatrace_jax import models

pytestmark = pytest.mark.slow


def error_of(case):
  """Returns the root mean square error, as a share of the original's values."""
  actions, record, *_ = case.run()
  ours, theirs = actions, case.stored["actions_normalized"]
  if (
    "logits" in record
  ):  # Only the first token's, as later ones follow from it.
    ours = record["logits"][0, 31744:32000]
    theirs = case.stored["action_logits"][0]
  return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize(
  "file",
  [
    *reference.cases("models/pi05_openpi*/case_0.npz"),
    *reference.cases("models/openvla_*/case_0.npz"),
  ],
)
def test_rounding_the_products_less_than_doubles_the_error(
  file, tmp_path, monkeypatch
):
  is_openvla = file.parent.name.startswith("openvla")
  family = test_openvla if is_openvla else test_pi05_openpi
  arguments = [small_tokenizers.llama(tmp_path)] if is_openvla else []
  load = models.load
  monkeypatch.setattr(family, "load", family.load.__wrapped__)  # Not cached.
  monkeypatch.setattr(
    models,
    "load",
    lambda folder, **options: load(folder, **options | {"dtype": "bfloat16"}),
  )
  unrounded = error_of(family.Case(file, *arguments))
  monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
  rounded = error_of(family.Case(file, *arguments))
  print(f"\n{file.parent.name}: {unrounded:.2%}, and rounded {rounded:.2%}")
  assert rounded != unrounded and rounded < 2 * unrounded
