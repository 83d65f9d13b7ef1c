"""A new kind of intervention, as WORKSPACE.md's recipe has it."""

import dataclasses

import numpy as np

from vlatrace_jax.interventions import base


@dataclasses.dataclass(frozen=True)
class Dimming(base.Intervention):
  """Scales the brightness of every image, as `dim=0.5`."""

  kind = "dim"
  syntax = ("dim=FACTOR",)

  factor: float

  @classmethod
  def parse(cls, term):
    word, _, factor = term.partition("=")
    return cls(float(factor)) if word == "dim" else None

  def identity(self):
    return self.factor

  def on_frame(self, frame, scene):
    dimmed = {
      camera: (image * self.factor).astype(np.uint8)
      for camera, image in frame.images.items()
    }
    return frame.replace(images=dimmed)
