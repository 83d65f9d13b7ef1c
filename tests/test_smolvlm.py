"""SmolVLM2, SmolVLA's C0, against outputs of `transformers`."""

import hashlib
import pathlib

import jax
from matplotlib import cbook
import numpy as np
from PIL import Image
import pytest

from tests.parity import reference
from vlatrace_jax import errors
from vlatrace_jax import knockout
from vlatrace_jax import models
from vlatrace_jax import sites
from vlatrace_jax import tokens

FIXTURES = pathlib.Path(__file__).parent / "fixtures/smolvla"


def encode(model, inputs):
  """Returns the real tokens' states at each layer, and after the last norm."""
  _, record = jax.jit(model.encode, static_argnames="taps")(
    model.weights,
    inputs,
    knockout.none(model.description.stack),
    taps=sites.Taps(hidden=True),
  )
  real = model.encoder_roles(inputs) != tokens.Role.PADDING
  return np.asarray(record["hidden"])[:, real], record["final"][real]


def test_a_small_random_model():
  stored, model = (
    np.load(FIXTURES / "vlm/outputs.npz"),
    models.load(FIXTURES / "vlm"),
  )
  assert not model.description.acts
  inputs = model.prepare_probe(str(stored["text"]), stored["image"])
  reference.assert_close(encode(model, inputs)[1], stored["final"], 1e-4)


@pytest.mark.slow
@pytest.mark.lengthy
@pytest.mark.parametrize(
  ("dtype", "atol"), [("float32", 2e-4), ("bfloat16", 0.5)]
)
def test_the_pretrained_model_on_a_photograph(dtype, atol):
  stored = np.load(FIXTURES / "pretrained.npz")
  with cbook.get_sample_data("grace_hopper.jpg") as file:
    image = np.asarray(Image.open(file))
  assert hashlib.sha256(image.tobytes()).hexdigest() == stored["image_digest"]
  try:
    model = models.load("smolvlm2", dtype=dtype)
  except errors.UserError as error:
    if "Hugging Face did not serve" not in str(error):
      raise
    pytest.skip(str(error))
  inputs = model.prepare_probe(str(stored["text"]), image)
  ids = inputs.token_ids[inputs.text_roles != tokens.Role.PADDING]
  np.testing.assert_array_equal(ids, stored["token_ids"])

  ours, _ = encode(model, inputs)
  largest = stored["largest"][..., None]
  scale, chosen = reference.size_of(largest), stored["tokens"]
  our_largest = np.abs(ours).max(axis=-1, keepdims=True)
  reference.assert_close(our_largest / scale, largest / scale, atol)
  some = ours[:, chosen, :: stored["channel_stride"]]
  scale = scale[:, chosen]
  reference.assert_close(some / scale, stored["states"] / scale, atol)
