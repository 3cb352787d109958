"""The sections that add edge servers to a run, and that make its data change."""

from bisect import bisect_left
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import Field

from raysim.config.base import Count, NonNegative, Positive, Repeats, Settings, Whole
from raysim.config.key_rules import NotWith, OnlyWith
from raysim.config.results_schema import switch

DEALS = ("random", "ordered")
"""The values of `hierarchy.assign` that name no column."""
_WITH_CLASSES = OnlyWith("stream.kind", ("classes",))
_WITH_CONCEPTS = OnlyWith("stream.kind", ("concept",))


class HierarchyConfig(Settings):
    edges: Count | None = None
    """The number of edge servers, which turns the hierarchy on."""
    rounds: Repeats = 1
    """How often an edge server averages its clients in each of the server's rounds."""
    assign: Annotated[str, Field(min_length=1)] | Annotated[list[int | str], Field(min_length=1)] = "random"
    """Each client's edge: dealt evenly at `random`, `ordered` in blocks, by a column of the data, or as a list."""
    edge_up: Positive | None = None
    """Bytes a second from an edge server to the server, under `devices`. By default unlimited."""
    edge_down: Positive | None = None
    """Bytes a second from the server to an edge server. By default unlimited."""

    @property
    def is_on(self) -> bool:
        return self.edges is not None or self.assign not in DEALS

    @property
    def column(self) -> str | None:
        """The column of the data that names each client's edge, if there is one."""
        return self.assign if isinstance(self.assign, str) and self.assign not in DEALS else None


class Lwf(Settings):
    weight: NonNegative = 3.0
    temperature: Positive = 2.0


class StreamConfig(Settings):
    kind: Literal["classes", "concept"] | None = None
    """Turns it on: new classes arrive in each stage, or the labels change their meaning."""
    stages: Annotated[int, Field(ge=1, le=1000)] = 5
    """The rounds are cut into so many stages."""
    rounds: Count | None = None
    """The rounds that the stages span. By default the run's. Any later ones belong to the last stage."""
    memory: Whole = 0
    """How many examples of earlier stages each client keeps, and trains on again."""
    loss_over: Annotated[Literal["current", "seen"], _WITH_CLASSES] = "current"
    """The classes that the training loss chooses among: the stage's own, or all so far. `seen` under `memory`."""
    lwf: Annotated[Lwf | None, switch(Lwf), _WITH_CLASSES] = None
    """`true`, or `{weight: 3, temperature: 2}`: distil the old classes from the model that ended the last stage."""
    concepts: Annotated[list[list[Whole]] | None, _WITH_CONCEPTS] = None
    """A row for each stage, with each client's concept. Concept k swaps the labels 2k − 1 and 2k, and 0 swaps none."""
    together: Annotated[bool, _WITH_CONCEPTS, NotWith("stream.concepts")] = False
    """All clients go from concept 0 to 1 in the same stage, and not each in a stage of its own."""

    def list_last_rounds(self, run_rounds: int) -> list[int]:
        """Return the round that ends each stage. The stages' lengths differ by one at most."""
        rounds = self.rounds or run_rounds
        return [rounds * stage // self.stages for stage in range(1, self.stages + 1)]

    def find_stage(self, round_number: int, run_rounds: int) -> int:
        """Return a round's stage, counted from 0."""
        return min(bisect_left(self.list_last_rounds(run_rounds), round_number), self.stages - 1)

    def group_classes(self, class_count: int) -> list[range]:
        """Return the classes that arrive in each stage. Where the groups cannot be even, the first are the larger."""
        size, larger_groups = divmod(class_count, self.stages)
        starts = [stage * size + min(stage, larger_groups) for stage in range(self.stages + 1)]
        return [range(start, stop) for start, stop in pairwise(starts)]
