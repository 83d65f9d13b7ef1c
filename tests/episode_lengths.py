"""A new probe, as WORKSPACE.md's recipe has it."""

import dataclasses

from vlatrace_jax.probes import base
from vlatrace_jax.report import page


@dataclasses.dataclass(frozen=True)
class EpisodeLengths(base.Probe):
  """Measures how long episodes last when one layer cannot see the images."""

  blind_layer: int = dataclasses.field(
    default=0, metadata={"help": "The layer that is knocked out."}
  )

  table_names = ("lengths",)
  printed_tables = ("lengths",)

  def conditions(self, study):
    return [f"gen_no_image@{self.blind_layer}w1"]

  @classmethod
  def tables(cls, run):
    by_condition = run.results.episodes.groupby("condition", as_index=False)
    return {"lengths": by_condition["steps"].mean()}

  @classmethod
  def sections(cls, run, tables):
    rows = [["condition", "steps"], *tables["lengths"].astype(str).to_numpy()]
    table = page.Table("lengths", "The mean length of an episode.", rows)
    return [page.Section("Episode lengths", [table])]
