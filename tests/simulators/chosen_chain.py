"""Our class for the real CALVIN, with the one chain that a script solves."""

import solve_calvin
from vlatrace_client import calvin


class Calvin(calvin.Calvin):
  def stock_tasks(self):
    first, *_ = super().stock_tasks()
    chain = {"eval_sequence": solve_calvin.CHAIN}
    return [{**first, **chain, "initial_condition": solve_calvin.START}]
