"""Films a stored episode into its run folder's videos/.

It plays the episode's stored actions, so no model is loaded. If those were not
kept, the policy is run again. The exit status is 1 if the replay ends otherwise
than the episode did.
"""

import sys

from absl import flags

from vlatrace_jax import errors
from vlatrace_jax.experiments import command
from vlatrace_jax.experiments import common_flags
from vlatrace_jax.system import files

_FLAGS = {
  "condition": command.Flag(str, "Its label.", default="baseline"),
  "task": command.Flag(int, "Its task's number.", default=0),
  "trial": command.Flag(int, "Its start's number.", default=0),
  "suite": command.Flag(
    str,
    "Needed if the condition ran in several, or in one of your own: then give "
    "it as the run had it.",
  ),
  **common_flags.FORK_ROOTS,
  "starts_dir": command.Flag(str, "As the run had it."),
  "edits": command.Flag(str, "As the run had it, if the policy must run."),
  "guide_checkpoint": command.Flag(str, "Likewise."),
}


def _define(values: flags.FlagValues) -> None:
  command.define(values, _FLAGS)
  common_flags.define_roots(values)
  common_flags.define_policy(values)
  values["checkpoint"].help = (
    "Needed only if the episode's actions were not kept, and the run's model "
    "is not built in. The flags below are its options."
  )


def _main(values: flags.FlagValues, *folders: str) -> int:
  if len(folders) != 1:
    raise errors.UserError(
      "Name one run folder: vlatrace replay runs/trace --task=0 --trial=0"
    )
  from vlatrace_jax.runs import replaying
  from vlatrace_jax.storage import folder as folder_lib
  from vlatrace_jax.storage import store
  from vlatrace_jax.system import compilation

  folder = files.user_path("A folder", folders[0])
  if folder_lib.kind_of(folder) != folder_lib.RUN:
    raise errors.UserError(f"{folder} holds no episodes. Name a run folder.")
  files.check_folder("A folder", folder)
  request = replaying.Request(
    condition=values.condition,
    task=values.task,
    trial=values.trial,
    suite=values.suite,
    suite_options=common_flags.suite_options(values),
    checkpoint=values.checkpoint,
    checkpoint_options=common_flags.policy_options(values),
    second_checkpoint=values.guide_checkpoint,
    edits=values.edits,
  )
  compilation.keep_programs()
  video, stored, result, is_alike = replaying.film(store.read(folder), request)
  was = f"{stored.error or stored.outcome} after {stored.steps} steps"
  if is_alike:
    print(f"It ended as stored: {was}.")
  else:
    hand = (stored.hand_x, stored.hand_y, stored.hand_z)
    apart = float(sum((result.hand - hand) ** 2)) ** 0.5
    print(
      f"The replay did not end as the stored episode did ({was}): "
      f"{result.error or result.outcome} after {result.steps} steps, with the "
      f"hand {1000 * apart:.0f} mm from where it was. `vlatrace selftest` "
      "checks whether episodes repeat on this machine."
    )
  print(f"Video: {video}")
  return 0 if is_alike else 1


COMMAND = command.Command("replay", __doc__, _define, _main, "RUN")

if __name__ == "__main__":
  sys.exit(COMMAND.run(sys.argv[1:]))
