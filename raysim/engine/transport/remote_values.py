"""The sums and payloads that jobs leave on their nodes. Adding and fetching them never waits for a silent node."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raysim.engine.faults import ResultsLostError
from raysim.engine.transport.remote_calls import get_own_node_id, ping_worker
from raysim.engine.work.partial_sums import SumAdder

# After waiting so long for a value, the nodes are asked whether they are there, and have so long to answer. Ray itself
# takes up to a minute to give a node up.
_WAIT_SECONDS = 2
_ANSWER_SECONDS = 5
_SUMS_AT_ONCE = 4

# Sums are added by an actor and not by tasks, since Ray ends the idle processes of a node whose cores are all reserved,
# and each round would wait for new ones.
_adder_class: Any = ray.remote(num_cpus=0)(SumAdder)
_answer_remotely: Any = ray.remote(num_cpus=0, max_retries=0)(get_own_node_id)


class RemoteSum(NamedTuple):
    """A partial sum in the object store."""

    reference: ray.ObjectRef
    node: str


class RemoteValues:
    """`list_workers` gives the ready workers by node, and `give_up_nodes` is told of those that are silent."""

    def __init__(
        self, list_workers: Callable[[], dict[str, list[ActorHandle]]], give_up_nodes: Callable[[Collection[str]], None]
    ) -> None:
        self._list_workers = list_workers
        self._give_up_nodes = give_up_nodes
        self._unfinished_sums: list[ray.ObjectRef] = []
        self._adders: dict[str, ActorHandle] = {}
        """By node. Each ends once its handle is dropped."""

    def add(self, partial_sums: Sequence[RemoteSum], most_unfinished: int) -> RemoteSum:
        """Have these sums added, on the node that has the most of them."""
        # Were sums to fall behind training, their inputs would fill the object store.
        if len(self._unfinished_sums) > most_unfinished:
            self._unfinished_sums = self._wait_for_one(self._unfinished_sums, fetch_local=False)
        ((node, _),) = Counter(partial_sum.node for partial_sum in partial_sums).most_common(1)
        if node not in self._adders:
            on_node = NodeAffinitySchedulingStrategy(node, soft=True)
            self._adders[node] = _adder_class.options(
                scheduling_strategy=on_node, max_concurrency=_SUMS_AT_ONCE
            ).remote()
        total: Any = self._adders[node].add.remote(*(partial_sum.reference for partial_sum in partial_sums))
        self._unfinished_sums.append(total)
        return RemoteSum(total, node)

    def fetch(self, reference: ray.ObjectRef) -> Any:
        """Return a value, or raise `ResultsLostError`."""
        self._unfinished_sums = []
        self._wait_for_one([reference], fetch_local=True)
        try:
            return ray.get(reference)
        except RayError as error:
            self._adders = {}  # one may have died
            raise ResultsLostError(str(error)) from None

    def check_nodes_answer(self) -> None:
        """Raise `ResultsLostError` if a node is silent, since whatever it holds may never come."""
        workers_by_node = self._list_workers()
        workers_by_node.pop(get_own_node_id(), None)
        # A worker answers at once unless it is busy, and a task may need a new process. Either will do.
        calls = {ping_worker(worker): node for node, workers in workers_by_node.items() for worker in workers}
        for node in workers_by_node:
            on_node = NodeAffinitySchedulingStrategy(node, soft=False)
            calls[_answer_remotely.options(scheduling_strategy=on_node).remote()] = node
        deadline = time.monotonic() + _ANSWER_SECONDS
        while calls:
            answered, _ = ray.wait(list(calls), timeout=max(0, deadline - time.monotonic()))
            if not answered:
                self._unfinished_sums = []
                self._adders = {}
                self._give_up_nodes(set(calls.values()))
                raise ResultsLostError(f"a node gave no answer in {_ANSWER_SECONDS} s.")
            answering_node = calls[answered[0]]
            calls = {call: node for call, node in calls.items() if node != answering_node}

    def _wait_for_one(self, references: list[ray.ObjectRef], fetch_local: bool) -> list[ray.ObjectRef]:
        """Wait until one of the values is ready, and return the others."""
        while True:
            ready, others = ray.wait(references, timeout=_WAIT_SECONDS, fetch_local=fetch_local)
            if ready:
                return others
            self.check_nodes_answer()
