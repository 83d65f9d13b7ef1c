"""The public entry to serving: a server for each protocol."""

from collections.abc import Iterator, Mapping, Sequence
import contextlib
import dataclasses
import functools
import logging
import pathlib
import threading
import time
from typing import Any, cast

import numpy as np

from vlatrace_jax import env
from vlatrace_jax import errors
from vlatrace_jax import policy as policy_lib
from vlatrace_jax.conformance import calling
from vlatrace_jax.conformance import gate
from vlatrace_jax.interventions import base
from vlatrace_jax.interventions import building
from vlatrace_jax.interventions import conditions as conditions_lib
from vlatrace_jax.interventions import labels as labels_lib
from vlatrace_jax.plugins import policies
from vlatrace_jax.probes import reporting
from vlatrace_jax.runs import tables
from vlatrace_jax.runtime import acting
from vlatrace_jax.runtime import batching
from vlatrace_jax.runtime import querying
from vlatrace_jax.runtime import recording
from vlatrace_jax.serving import adapter as adapter_lib
from vlatrace_jax.serving import batcher as batcher_lib
from vlatrace_jax.serving import client_files
from vlatrace_jax.serving import edits as edits_lib
from vlatrace_jax.serving import ledger as ledger_lib
from vlatrace_jax.serving import manifests
from vlatrace_jax.serving import openpi as openpi_lib
from vlatrace_jax.serving import sockets
from vlatrace_jax.serving import vla_eval as vla_eval_lib
from vlatrace_jax.storage import store
from vlatrace_jax.system import files
from vlatrace_jax.system import limits

__all__ = ["Options", "Server", "openpi", "vla_eval"]

_SECONDS_BETWEEN_TABLES = 10

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
  """What both protocols take.

  Attributes:
    host: Where to listen.
    port: Likewise. 0 takes any that is free.
    api_key: What clients must send, if anything.
    max_message_mb: The largest message that is read.
    seed: Decides the policy's noise.
    policy_batch_size: Requests in one call of the policy, on each device.
    attention: What attention to record, if any.
  """

  host: str = "127.0.0.1"
  port: int = 8000
  api_key: str | None = dataclasses.field(default=None, repr=False)
  max_message_mb: int = 32
  seed: int = 0
  policy_batch_size: int | None = None
  attention: recording.Attention | None = None

  def __post_init__(self) -> None:
    if self.policy_batch_size is not None:
      limits.check("policy_batch_size", self.policy_batch_size)


_DEFAULT_OPTIONS = Options()


@dataclasses.dataclass
class Server:
  """A server that is listening.

  Attributes:
    client_config: With `vla_eval`, the config that runs what is missing, if
      anything is.
    results: With `vla_eval`, what the folder holds once the server has ended.
  """

  _listener: sockets.Listener
  _batcher: batcher_lib.Batcher
  _ledger: ledger_lib.Ledger | None = None
  client_config: pathlib.Path | None = None
  results: tables.Results | None = None

  @property
  def address(self) -> str:
    """What clients connect to, such as `ws://127.0.0.1:8000`."""
    return self._listener.address

  @property
  def port(self) -> int:
    """The port in that address."""
    return self._listener.port

  @property
  def mean_batch(self) -> float:
    """How many requests a call of the policy has answered, on average."""
    return self._batcher.requests / max(self._batcher.calls, 1)

  def wait(self, linger: float = 5.0) -> None:
    """Returns when a sweep is whole and clients have left; with openpi, never.

    Args:
      linger: For how many seconds no client must have been connected. A shard
        connects anew for each condition, even if it finds nothing to run.
    """
    ledger = self._ledger
    if ledger is None:
      threading.Event().wait()
    elif ledger.missing():
      while ledger.missing() or self._listener.idle_seconds() < linger:
        time.sleep(0.25)
        if ledger.books.publish_if_due(min_wait=_SECONDS_BETWEEN_TABLES):
          total = ledger.books.total
          _log.info("%d of %d episodes.", total - len(ledger.missing()), total)


@contextlib.contextmanager
def openpi(
  adapter: adapter_lib.Adapter,
  condition: labels_lib.Spec = "baseline",
  options: Options = _DEFAULT_OPTIONS,
  *,
  edits: files.PathLike | None = None,
  guide: Any = None,
) -> Iterator[Server]:
  """Serves one condition over openpi's protocol, while the block runs.

  Args:
    adapter: From `serving.adapters.adapt`.
    condition: A label, such as `gen_no_image@14w3` or `target_black`.
    options: Where and how.
    edits: The list that `edit=ID` refers to. By default the built-in one.
    guide: The policy that `guidance_va` runs without language.

  Yields:
    The server.
  """
  # Its clients execute as many actions of a chunk as they like, and never say.
  labels_lib.refuse_needs(
    [condition], [base.Need.EPISODE_STEP], "served over openpi's protocol"
  )
  resources = _resources(adapter, range(len(adapter.tasks)), edits, guide)
  (chosen,) = _conditions(resources, [condition])
  if adapter.policy.description.settings.get("proprio") == "commanded":
    _log.warning(
      "This policy is meant to be fed the pose that it last commanded. "
      "openpi's protocol leaves the state to the client, which must send that "
      "pose."
    )
  actor, attention = _actor(adapter, resources, options)
  with _server(actor, options) as server:
    _warm_up(actor, adapter, resources, [chosen], bool(attention))
    new_session = functools.partial(
      openpi_lib.Session,
      batcher=server._batcher,
      adapter=adapter,
      condition=chosen,
      seed=options.seed,
      attention=bool(attention),
    )
    server._listener.open(new_session, server._batcher)
    yield server


@contextlib.contextmanager
def vla_eval(
  adapter: adapter_lib.Adapter,
  options: Options = _DEFAULT_OPTIONS,
  *,
  conditions: Sequence[labels_lib.Spec],
  output_dir: files.PathLike,
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
  tasks: Sequence[int] | None = None,
  trials: int | None = None,
  edits: files.PathLike | None = None,
  guide: Any = None,
  flags: Mapping[str, Any] | None = None,
  report: bool = True,
) -> Iterator[Server]:
  """Serves a sweep over vla-eval's protocol, while the block runs.

  Args:
    adapter: From `serving.adapters.adapt`.
    options: Where and how.
    conditions: As for `sweep.run`, like the arguments after it.
    output_dir: The run folder.
    windows: `all`, and widths to try at each centre.
    heads: `all`, and heads to try one at a time.
    tasks: Task numbers; by default all.
    trials: Starts for each task; by default as many as the paper runs.
    edits: The list that `edit=ID` refers to. By default the built-in one.
    guide: The policy that `guidance_va` runs without language.
    flags: A command line to keep in the manifest.
    report: Whether to write the report at the end.

  Yields:
    The server.
  """
  folder = files.user_path("output_dir", output_dir)
  reporting.refuse_overwriting(folder)
  stored = store.read_settings(folder)
  adapter = adapter.resuming(stored)
  if guide is not None:
    guide = policy_lib.resuming(guide, stored)
  if tasks is None:
    tasks = adapter.policy.description.tasks.get(adapter.name)
  tasks = env.choose_tasks(cast(env.Suite, adapter), tasks)
  trials = adapter.trials if trials is None else trials
  errors.check_count("trials", trials, most=adapter.most_trials)
  resources = _resources(adapter, tasks, edits, guide)
  chosen = _conditions(resources, conditions, windows, heads)
  cells = {
    (condition.digest, task)
    for condition in chosen
    for task in tasks
    if condition.applies_to(adapter.name, task)
  }
  episodes = limits.check_episodes(len(cells) * trials)
  batch_size = batching.at_most(options.policy_batch_size, episodes)
  actor, attention = _actor(
    adapter,
    resources,
    dataclasses.replace(options, policy_batch_size=batch_size),
  )
  with store.writing(folder) as writer, _server(actor, options) as server:
    manifests.enter(
      writer,
      adapter,
      conditions=chosen,
      tasks=tasks,
      trials=int(trials),
      seed=options.seed,
      attention=attention,
      flags=flags or {},
    )
    ledger = ledger_lib.Ledger(writer, adapter, chosen, attention)
    if ledger.missing():
      _warm_up(actor, adapter, resources, chosen, bool(attention))
    # Known only now, since a default may shrink to fit the device's memory.
    writer.manifest.runs[-1]["policy_batch_size"] = actor.batch_size
    writer.save_manifest()
    _log.info(
      "%d episodes: %d distinct conditions x %d tasks x %d trials. %d to run.",
      ledger.books.total,
      len(ledger.conditions),
      len(tasks),
      trials,
      len(ledger.missing()),
    )
    server._ledger = ledger
    config = client_files.write(
      folder,
      ledger,
      address=server.address,
      run=len(writer.manifest.runs) - 1,
      keyed=bool(options.api_key),
    )
    server.client_config = config if ledger.missing() else None
    new_session = functools.partial(
      vla_eval_lib.Session, server._batcher, ledger
    )
    server._listener.open(new_session, server._batcher)
    try:
      yield server
    finally:
      server._listener.close()
      server.results = ledger.books.publish()
      if report:
        server.results = reporting.publish(writer)


def check(
  labels: Sequence[labels_lib.Spec],
  windows: Sequence[str | int] = ("all",),
  heads: Sequence[str | int] = ("all",),
) -> None:
  """Refuses conditions that cannot be served, before a model is opened."""
  labels_lib.check(labels, windows, heads)
  labels_lib.refuse_needs(labels, [base.Need.GRASPS], "served")
  edits_lib.refuse_other_task_changes(labels)


def _resources(
  adapter: adapter_lib.Adapter,
  tasks: Sequence[int],
  edits: files.PathLike | None,
  guide: Any,
) -> base.Resources:
  return base.Resources(
    policies={adapter.name: adapter.policy},
    served_tasks=[(edits_lib.Suite(adapter), tasks)],
    edits=edits,
    second_policy=None if guide is None else policies.complete(guide),
  )


def _conditions(
  resources: base.Resources, labels: Sequence[labels_lib.Spec], *places: Any
) -> list[conditions_lib.Condition]:
  check(labels, *places)
  chosen = building.expand(
    labels, resources.description.stack, *places, resources=resources
  )
  (policy,) = resources.policies.values()
  if policies.is_built_in(policy):  # The gate tries a user's on each text.
    for text in edits_lib.new_instructions(chosen):
      cast(Any, policy).check_instruction(text)
  return chosen


def _guide(
  adapter: adapter_lib.Adapter, resources: base.Resources
) -> policy_lib.Policy | None:
  guide = resources.second_policy
  return guide and policy_lib.for_suite(guide, adapter.name)


def _actor(
  adapter: adapter_lib.Adapter, resources: base.Resources, options: Options
) -> tuple[acting.Actor, dict[str, Any]]:
  errors.check_count("seed", options.seed, least=0, most=2**32 - 1)
  description = adapter.policy.description
  attention = (
    options.attention.resolve(description) if options.attention else {}
  )
  actor = acting.Actor(
    adapter.policy,
    options.policy_batch_size,
    attention_average=acting.AttentionAverage.from_settings(attention),
    second_policy=_guide(adapter, resources),
  )
  return actor, attention


@contextlib.contextmanager
def _server(actor: acting.Actor, options: Options) -> Iterator[Server]:
  with contextlib.closing(batcher_lib.Batcher(actor)) as batcher:
    listener = sockets.Listener(
      options.host, options.port, options.api_key, options.max_message_mb
    )
    with contextlib.closing(listener):
      yield Server(listener, batcher)


def _warm_up(
  actor: acting.Actor,
  adapter: adapter_lib.Adapter,
  resources: base.Resources,
  conditions: Sequence[conditions_lib.Condition],
  attention: bool,
) -> None:
  """Compiles before a client can time out, and finds a policy that misfits."""
  frames = [
    frame.replace(
      instruction=adapter.tasks[0].instruction,
      state=np.resize(frame.state, adapter.state_width),
    )
    for frame in calling.random_frames(actor.description)
  ]
  gate.require(
    adapter.policy,
    conditions,
    lambda: frames,
    attention=attention,
    instructions=edits_lib.new_instructions(conditions),
  )
  if guide := _guide(adapter, resources):
    guided = [one for one in conditions if base.Need.SECOND_POLICY in one.needs]
    gate.require(guide, guided, lambda: frames)
  # One condition of each kind of program. A sweep over layers needs only one.
  by_program = {
    phase.program_key: phase
    for condition in conditions
    for phase in condition.phases
  }
  queries = [
    querying.Query(
      frame=frames[0],
      condition=condition.without(base.Need.INSTANCE_MASKS),
      noise_seed=querying.noise_seed(0, "", 0, 0, 0),
      listener=(lambda *_: None) if attention else None,
    )
    for condition in by_program.values()
  ]
  try:
    chunk, *_ = actor.act(queries)
  except errors.UserError as error:
    raise errors.UserError(
      f"This policy cannot run {adapter.name}. {error}"
    ) from None
  if chunk.shape[1] != adapter.action_width:
    raise errors.UserError(
      f"This policy's actions have {chunk.shape[1]} values, and on "
      f"{adapter.name} they need {adapter.action_width}. Use a checkpoint that "
      "was trained for it."
    )
