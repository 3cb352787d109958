"""The actor that puts data blocks into the object store on first use. It runs beside the driver."""

import ray

from raysim.data.blocks import BlockKey, BudgetedCache
from raysim.data.layout import Block, Layout


class BlockStore:
    def __init__(self) -> None:
        self._layouts: dict[str, dict[str, Layout]] = {}
        self._blocks: BudgetedCache[ray.ObjectRef] = BudgetedCache(0)

    def register(self, user: str, layouts: list[Layout], budget: int) -> None:
        self._layouts[user] = {layout.index.layout: layout for layout in layouts}
        self._blocks.budget = budget

    def release(self, user: str) -> None:
        """The blocks stay, within the budget, for the next run on the same data."""
        self._layouts.pop(user, None)

    def references(self, keys: list[BlockKey]) -> list[ray.ObjectRef]:
        return [self._blocks.get(key) or self._put(key) for key in keys]

    def _put(self, key: BlockKey) -> ray.ObjectRef:
        layout, number = key
        block = next(own[layout] for own in self._layouts.values() if layout in own).block(number)
        reference = ray.put(block)
        self._blocks.put(key, reference, block.nbytes)
        return reference


def fetch_blocks(store: ray.actor.ActorHandle, keys: list[BlockKey]) -> list[Block]:
    """The arrays are read-only views of the object store's memory."""
    blocks: list[Block] = ray.get(ray.get(store.references.remote(keys)))
    return blocks
