"""The config of a run.

A marker such as `OnlyWith` says when its key applies. The conditions that involve the method, or several keys, are in
`applicability.py`. A key's docstring is its entry in the reference.
"""

import dataclasses
import re
from collections.abc import Callable, Mapping
from enum import Enum
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal, TypeGuard

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    model_validator,
)
from pydantic.fields import FieldInfo

from raysim.config.attack_schema import AttackSettings
from raysim.config.base import Count, Positive, Settings, Whole
from raysim.config.client_schema import ClientConfig, HeterogeneityConfig
from raysim.config.data_schema import DataConfig, PartitionConfig
from raysim.config.key_rules import find_rules
from raysim.config.lr_schedule import SCHEDULE_KEYS
from raysim.config.model_schema import ModelConfig, PretrainingConfig
from raysim.config.protection_schema import PrivacyConfig, SecureSettings
from raysim.config.results_schema import EvaluationConfig, LoggingConfig, StoppingConfig, switch
from raysim.config.server_schema import ServerConfig
from raysim.config.shape_schema import HierarchyConfig, StreamConfig
from raysim.config.time_schema import DEVICE_KEYS, AsynchronyConfig, DevicesConfig
from raysim.core.addresses import mask_secrets_in
from raysim.core.catalog import is_hub_model
from raysim.core.errors import ConfigError
from raysim.storage import usercode
from raysim.storage.buckets import is_bucket_url


class PartConfig(Settings):
    """A section whose one key names a class. Further keys are that class's own settings."""

    model_config = ConfigDict(extra="allow")


class AlgorithmConfig(PartConfig):
    name: Any = "fedopt"
    """One that `raysim methods` lists, file.py:Class, or a class from Python."""


class SelectionConfig(PartConfig):
    kind: Any = "uniform"
    """Who trains in each round: one of the kinds below, or a `raysim.Schedule` as file.py:Class or from Python."""
    over: Annotated[float, Field(ge=1, le=1000)] = 1.0
    """Ask so many times the cohort, and take the first to arrive."""
    deadline: Positive | None = None
    """End a round after so many simulated seconds."""


class AdversaryConfig(PartConfig):
    kind: Any = None
    """What malicious clients do: one of the kinds below, or a `raysim.Stage` as file.py:Class or from Python."""


class CompressionConfig(PartConfig):
    kind: Any = None
    """What is sent for each update: one of the kinds below, or a `raysim.Stage` as file.py:Class or from Python."""


class StageConfig(PartConfig):
    kind: Any = None
    """A built-in stage's name, or a `raysim.Stage` as file.py:Class or from Python."""


class AggregationConfig(PartConfig):
    rule: Any = "mean"
    """How updates are combined: one of the rules below, or a `raysim.Aggregator` as file.py:Class or from Python."""


class DiagnosticsConfig(Settings):
    every: Whole = 10
    """Rounds between diagnostics, which the last round has too. 0 turns them off."""
    distance: bool = True
    """Keep a snapshot on those rounds, for the distance to the final model."""


class CheckpointConfig(Settings):
    every: Whole = 10
    """Rounds between checkpoints. Round 0 and the last always have one; 0 leaves only those."""
    keep: Count | Literal["all"] = 2
    """How many of the newest checkpoints stay."""


class WorkerRange(Settings):
    min: Count = 1
    max: Count | None = None

    @model_validator(mode="after")
    def _range_is_in_order(self) -> "WorkerRange":
        if self.max is not None and self.min > self.max:
            raise ValueError("the minimum is above the maximum")
        return self


def _parse_worker_pair(value: Any) -> Any:
    """`[2, 16]` is short for `{min: 2, max: 16}`."""
    if isinstance(value, list | tuple) and len(value) == 2:
        return dict(zip(("min", "max"), value, strict=True))
    return value


def _tag_workers(value: Any) -> str:
    return "range" if isinstance(value, Mapping | WorkerRange) else "count"


Workers = Annotated[
    Annotated[Whole | Literal["auto"], Tag("count")] | Annotated[WorkerRange, Tag("range")],
    Discriminator(_tag_workers),
    BeforeValidator(_parse_worker_pair),
]


class ResourcesConfig(Settings):
    workers: Workers = "auto"
    """A number, `auto` (as many as fit and have work) or `{min: 2, max: 16}`. 0 runs in the calling process."""
    timeout: Positive | Literal["auto"] = "auto"
    """Seconds for one job, after which its worker is replaced. `auto`: ten times the slowest pace, and 300 or more."""
    gpus_per_worker: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    """A GPU or a share of one; 0 trains on CPUs. `auto` is 1 where there are GPUs."""
    threads: Annotated[int, Field(ge=1, le=1024)] | Literal["auto"] = "auto"
    """PyTorch threads a process. `auto` is 1. Changes the rounding."""
    path: Literal["auto", "plain", "compiled", "compiled_low_rank", "low_rank", "kernels", "stacked", "vmap"] = "auto"
    """How local steps run. `auto` takes a fast path that suits; one that is named and does not suit gives `plain`."""
    precision: Literal["float32", "tf32", "bf16"] = "float32"
    """Lower precision for local steps: `tf32` on GPUs, or `bf16` by autocast on the plain path. Changes results."""
    group_examples: Count | Literal["auto"] = "auto"
    """The most examples in a group of clients. `auto` follows the path and the device. Changes the rounding."""
    group_clients: Count | Literal["auto"] = "auto"
    """The most clients in a group. `auto` follows the path and the device. Changes the rounding."""
    group_memory_mb: Count = 4096
    """On the `stacked` path, `group_clients: auto` is as many as train within this memory."""
    fan_in: Literal[0, "auto"] | Annotated[int, Field(ge=2, le=1024)] = "auto"
    """Group sums added at a time on the workers' nodes; 0 adds all on the coordinator. Changes the rounding."""
    deterministic: bool | Literal["auto"] = "auto"
    """Use only deterministic kernels. `auto` does on GPUs, which need that for bit-identical results."""
    data_memory_mb: Count = 2048
    """The budget for data blocks in the object store."""

    @property
    def min_workers(self) -> int:
        """The fewest workers that the run can start with."""
        if isinstance(self.workers, WorkerRange):
            return self.workers.min
        return 1 if self.workers == "auto" else self.workers

    @property
    def device(self) -> str:
        """The type of device that workers train on. It is `cpu` until an `auto` share of a GPU has been decided."""
        return "cpu" if self.gpus_per_worker in (0, "auto") else "cuda"


@dataclasses.dataclass(frozen=True)
class _OpenDefaults:
    """How to find the defaults that a config lacks. It plays no part in whether two configs are equal."""

    settle: Callable[[], Any] | None = dataclasses.field(default=None, compare=False)


class Config(Settings):
    """One experiment."""

    seed: Whole = 0
    """Seeds the initial weights, cohorts, batches, augmentation and dropout."""
    rounds: Whole = 50
    """Rounds to train."""
    task: Any = "classification"
    """classification, multilabel, regression, segmentation, survival, next_token, token_classification, seq2seq,
    file.py:Class, or a Python task."""
    task_options: dict[str, Any] | None = None
    """The arguments of the task's class, such as segmentation's `dice_weight` and `ce_weight`."""
    data: DataConfig = Field(default_factory=DataConfig)
    partition: PartitionConfig = Field(default_factory=PartitionConfig)
    model: ModelConfig = Field(default_factory=ModelConfig)
    pretraining: PretrainingConfig = Field(default_factory=PretrainingConfig)
    algorithm: AlgorithmConfig = Field(default_factory=AlgorithmConfig)
    client: ClientConfig = Field(default_factory=ClientConfig)
    heterogeneity: HeterogeneityConfig = Field(default_factory=HeterogeneityConfig)
    server: ServerConfig = Field(default_factory=ServerConfig)
    hierarchy: HierarchyConfig = Field(default_factory=HierarchyConfig)
    stream: StreamConfig = Field(default_factory=StreamConfig)
    selection: SelectionConfig = Field(default_factory=SelectionConfig)
    devices: DevicesConfig = Field(default_factory=DevicesConfig)
    asynchrony: AsynchronyConfig = Field(default_factory=AsynchronyConfig)
    adversary: AdversaryConfig = Field(default_factory=AdversaryConfig)
    compression: CompressionConfig = Field(default_factory=CompressionConfig)
    stages: list[StageConfig] = Field(default=[])
    """Further stages for each update: each a name, file.py:Class, a class, or `{kind: ..., its settings}`."""
    privacy: PrivacyConfig = Field(default_factory=PrivacyConfig)
    aggregation: AggregationConfig = Field(default_factory=AggregationConfig)
    evaluation: EvaluationConfig = Field(default_factory=EvaluationConfig)
    stopping: StoppingConfig = Field(default_factory=StoppingConfig)
    diagnostics: DiagnosticsConfig = Field(default_factory=DiagnosticsConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    resources: ResourcesConfig = Field(default_factory=ResourcesConfig)
    secure: Annotated[SecureSettings | None, switch(SecureSettings)] = None
    """`true`, or `{bits: 32, range: 8, threshold: 2/3}`: simulate the rounding and the bytes of secure aggregation."""
    attack: AttackSettings | None = None
    """Defaults for `raysim attack` on this run. A study attacks each of its runs that has them."""

    _open_defaults: _OpenDefaults = PrivateAttr(default=_OpenDefaults())

    def settled(self) -> "Config":
        """Return the config with the defaults that follow from the files of its model and its data.

        This may read a folder, or fetch a Hugging Face model's config.json. A run does it by itself.
        """
        settle = self._open_defaults.settle
        return self if settle is None else settle()

    def defer_defaults(self, settle: Callable[[], "Config"]) -> None:
        """Note that this config lacks some defaults, and that `settle` returns it with them. For `load_config`."""
        self._open_defaults = _OpenDefaults(settle)

    @property
    def is_timed(self) -> bool:
        """Whether the run has a simulated clock."""
        return self.devices.is_on or bool(self.asynchrony.kind)

    @property
    def topology_file(self) -> str | None:
        """The file of pairs of clients that `algorithm.topology` names, if it names one."""
        topology = (self.algorithm.model_extra or {}).get("topology")
        return topology if is_topology_file(topology) else None

    def cohort_size(self, population: int) -> int:
        """Return how many updates a round takes."""
        if self.asynchrony.kind == "fedbuff":
            return self.asynchrony.buffer
        if self.asynchrony.kind == "fedasync":
            return 1
        return self.server.cohort_size(population)

    def to_dict(self) -> dict[str, Any]:
        """Return the keys that were set, which after loading are all that apply, fit to be written as YAML.

        The password or token of an address is masked.
        """
        values: Any = self.model_dump(exclude_unset=True)
        for key, value in self.python_objects().items():
            *path, name = key.split(".")
            section = values
            for step in path:
                section = section[int(step) if step.isdigit() else step]
            section[name] = usercode.describe(value)
        return mask_secrets_in(values)

    def code(self) -> dict[str, Any]:
        """Return, by dotted key, the values that may be the user's code."""
        values = {key: attrgetter(key)(self) for key in CODE_KEYS}
        values |= {f"stages.{index}.kind": stage.kind for index, stage in enumerate(self.stages)}
        own_settings = {f"algorithm.{name}": value for name, value in (self.algorithm.model_extra or {}).items()}
        values |= {key: value for key, value in own_settings.items() if is_own_code(key, value)}
        return {key: value for key, value in values.items() if value is not None}

    def load_code(self, key: str) -> Any:
        """Return the object that a key gives, from Python or as file.py:name."""
        if key not in self.code():
            raise ConfigError(f"{key}: should be file.py:name, or an object from Python.")
        return usercode.load_object(self.code()[key], key)

    def python_objects(self) -> dict[str, Any]:
        """Return the code that was given as Python objects, which a stored config only names."""
        return {key: value for key, value in self.code().items() if not isinstance(value, str)}

    def inputs(self) -> dict[str, str]:
        """Return, by dotted key, the values that are paths or buckets' addresses."""
        places = {
            "data.source": self.data.source,
            "data.tokenizer": self.data.tokenizer,
            "model.name": self.model.name if is_hub_model(self.model.name) else None,
            "model.init": self.model.init,
            "partition.path": self.partition.path,
            "devices.trace": self.devices.trace,
            TOPOLOGY_KEY: self.topology_file,
        }
        return {
            key: place for key, place in places.items() if place and (is_bucket_url(place) or Path(place).is_absolute())
        }


SECTIONS: dict[str, type[Settings]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Settings)
}
"""The keys of `Config` that hold keys, each with its model."""


def _collect_standard_keys() -> dict[str, FieldInfo]:
    fields: dict[str, FieldInfo] = {}
    for name, field in Config.model_fields.items():
        if name in SECTIONS:
            fields |= {f"{name}.{key}": inner_field for key, inner_field in SECTIONS[name].model_fields.items()}
        else:
            fields[name] = field
    return fields


STANDARD_KEYS = _collect_standard_keys()
"""Every dotted key of the schema, in its order. The classes that a config names add their own."""
KEY_RULES = find_rules(STANDARD_KEYS)
PART_KEYS = {
    name: next(iter(section.model_fields)) for name, section in SECTIONS.items() if issubclass(section, PartConfig)
}
"""By section, the key that names its class."""
CODE_KEYS = (
    "task",
    "model.name",
    "client.optimizer",
    "client.loss",
    *(f"{section}.{key}" for section, key in PART_KEYS.items()),
)
OWN_CODE_KEYS = ("algorithm.strategy",)
"""The keys that only some methods have, and that may be the user's code."""
TOPOLOGY_KEY = "algorithm.topology"
NESTED_KEYS = (
    "task_options",
    "algorithm.options",
    "stream.lwf",
    "attack",
    "secure",
    *(f"devices.{key}" for key in DEVICE_KEYS),
    "data.classes",
    "data.categories",
    "model.lora",
    "partition.label_noise",
    "client.optimizer_options",
    *SCHEDULE_KEYS,
    "evaluation.finetune",
    "logging.mlflow",
    "logging.wandb",
)
"""The keys whose values have keys of their own, which may be dotted too."""
_STAGE_SECTION = re.compile(r"stages\.(0|[1-9][0-9]{0,5})(?=\.|$)")


def list_keys(section: str) -> list[str]:
    """Return a section's standard keys, dotted."""
    return [f"{section}.{name}" for name in SECTIONS[section].model_fields]


def find_section(key: str) -> str:
    """Return the section that holds a dotted key. Each entry of `stages` is a section, such as `stages.0`."""
    entry = _STAGE_SECTION.match(key)
    return entry[0] if entry else key.partition(".")[0]


def is_stage_key(key: str) -> bool:
    """Tell whether a key is an entry of `stages`, or lies in one."""
    return _STAGE_SECTION.match(key) is not None


def find_class_key(section: str) -> str:
    """Return the key that names a part's class, such as `aggregation.rule` or `stages.0.kind`."""
    return f"{section}.kind" if is_stage_key(section) else f"{section}.{PART_KEYS[section]}"


def is_code_key(key: str) -> bool:
    """Tell whether a key's value may be the user's code."""
    return key in (*CODE_KEYS, *OWN_CODE_KEYS) or (is_stage_key(key) and key == find_class_key(find_section(key)))


def is_own_code(key: str, value: Any) -> bool:
    """Tell whether one of a method's own settings holds the user's code, and not a plain value."""
    if key not in OWN_CODE_KEYS or isinstance(value, Enum | int | float | list | tuple | dict | None):
        return False
    return usercode.names_code(value) if isinstance(value, str) else True


def is_topology_file(value: Any) -> TypeGuard[str]:
    return isinstance(value, str) and value.lower().endswith((".csv", ".tsv"))
