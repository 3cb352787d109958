"""The resources of the connected cluster's nodes."""

import ray

from raysim.cluster.plan import Node


def live_nodes() -> list[Node]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def own_node() -> Node:
    here = ray.get_runtime_context().get_node_id()
    resources: Node = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == here)
    return resources


def own_node_resource() -> str:
    """The name of a resource that pins a placement bundle to this node."""
    names = [name for name in own_node() if name.startswith("node:")]
    return "node:__internal_head__" if "node:__internal_head__" in names else names[0]
