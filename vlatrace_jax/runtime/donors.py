"""A donor's pass. Its activations stay inside the program that uses them."""

import jax
import numpy as np

from vlatrace_jax import errors
from vlatrace_jax import observations
from vlatrace_jax import policy as policy_lib
from vlatrace_jax import sites
from vlatrace_jax.interventions import base


def draw(
  frames: base.FrameSet, own: observations.Frame, seed: np.ndarray
) -> observations.Frame:
  """Returns one of some frames at random, but never the frame itself."""
  others = [frame for frame in frames.frames if frame is not own]
  if not others:
    raise errors.UserError(
      "A resampling has no other frame to take values from. Run several "
      "frames, or give it `frames` of its own."
    )
  return others[np.random.default_rng(seed).integers(len(others))]


def fill_in(
  policy: policy_lib.Policy,
  hooks: sites.Hooks,
  donor: base.Pass,
  noise: jax.Array,
) -> sites.Hooks:
  """Runs a donor, and gives its activations to the edits that wait for them."""
  wanted = sorted({edit.site for edit in hooks.edits if edit.from_donor})
  if not wanted:
    return hooks
  capturing = donor.hooks.replace(capture=tuple(wanted))
  context, record = policy_lib.encode(
    policy, donor.weights, donor.inputs, capturing
  )
  if any(site not in record for site in wanted):
    _, decoded = policy_lib.decode(
      policy, donor.weights, context, noise, capturing
    )
    record = record | decoded
  edits = [
    edit.replace(value=record[edit.site], from_donor=False)
    if edit.from_donor
    else edit
    for edit in hooks.edits
  ]
  return hooks.replace(edits=tuple(edits))
