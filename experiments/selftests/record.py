"""Records the values that `vlatrace selftest` compares with, on a CPU.

Run `python -m vlatrace_jax.experiments.selftests.record [NAME ...]` in a
checkout that has LIBERO's files, after a change that is meant to alter them.
"""

from collections.abc import Sequence
import json
import sys

import jax

from vlatrace_jax import errors
from vlatrace_jax.experiments.selftests import checking
from vlatrace_jax.experiments.selftests import kernels
from vlatrace_jax.experiments.selftests import libero
from vlatrace_jax.experiments.selftests import policies
from vlatrace_jax.experiments.selftests import tabletop
from vlatrace_jax.system import files
from vlatrace_jax.system import host

_RECORDERS = {
  "tabletop": tabletop.record,  # First, since the policies read its frames.
  "policies": policies.record,
  "cka": kernels.record_cka,
  "libero": libero.record,
}


def record(names: Sequence[str] = ()) -> None:
  """Rewrites some of the stored files, or all of them."""
  if jax.default_backend() != "cpu":
    raise errors.UserError("Record on a CPU: set JAX_PLATFORMS=cpu.")
  for name in names:
    if name not in _RECORDERS:
      raise errors.unknown("stored file", name, _RECORDERS)
  about = {
    "format_version": checking.FORMAT_VERSION,
    "versions": json.dumps(host.versions()),
  }
  for name, recorder in _RECORDERS.items():
    if not names or name in names:
      arrays = {**recorder(checking.Options()), **about}
      file = checking.STORED / f"{name}.npz"
      files.write_arrays(file, arrays, compressed=True)


if __name__ == "__main__":
  record(sys.argv[1:])
