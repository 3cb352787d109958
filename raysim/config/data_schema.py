"""The sections that say what the data is, and whose."""

import os
from collections.abc import Callable
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator

from raysim.config.augment_schema import Augment, read_augment
from raysim.config.base import Count, NonNegative, Positive, Repeats, Settings, Share, Whole, listed
from raysim.config.key_rules import Needs, NotWith, OnlyWith
from raysim.storage.dataset_source import FolderFacts, RandomSource

_WITH_SYNTHETIC_CLIENTS = OnlyWith(
    "partition.kind", ("iid", "dirichlet", "shards", "unbalanced_shards", "quantity", "classes")
)


def locate_source(source: Any) -> Any:
    """Return a data source as a name or a path. A table from Python is written to a folder in the cache."""
    is_list_of_names = isinstance(source, list) and all(isinstance(entry, str | Real) for entry in source)
    if source is None or isinstance(source, str | Real) or is_list_of_names:
        return source
    if isinstance(source, os.PathLike):
        return os.fspath(source)
    from raysim.storage.python_data import write_to_cache

    return write_to_cache(source)


def _read_source(source: Any, check_text: Callable[[Any], str]) -> str:
    """Return a checked source. pydantic alone would make plain text of a `RandomSource`."""
    located = locate_source(source)
    return located if isinstance(located, RandomSource) else check_text(located)


def _check_text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("should be one of Python's text encodings, such as utf-8 or cp1251") from None
    return name


def _group_labels_by_class(classes: Any) -> Any:
    """A list names each class after its label. A label that YAML took for a boolean is spelled as in a table."""
    if isinstance(classes, list):
        classes = {str(label): label for label in classes}
    if not isinstance(classes, dict):
        return classes
    groups = {str(name): labels if isinstance(labels, list) else [labels] for name, labels in classes.items()}
    return {name: [str(label) for label in labels] for name, labels in groups.items()}


Classes = Annotated[
    Annotated[dict[str, Annotated[list[str], Field(min_length=1)]], Field(min_length=2)] | None,
    BeforeValidator(_group_labels_by_class, json_schema_input_type=dict[str, Any] | list[Any] | None),
]
Kind = Literal["image", "series", "tokens", "vector", "text"]
TokenCount = Annotated[int, Field(ge=2, le=1 << 20)]
Side = Annotated[int, Field(ge=1, le=4096)]


class DataConfig(Settings):
    model_config = ConfigDict(coerce_numbers_to_str=True)  # a column may be named 0

    source: Annotated[str, Field(min_length=1), WrapValidator(_read_source)] = "digits"
    """A name, hf://OWNER/NAME, a file, a folder, a bucket's address, or from Python a table or Datasets."""
    input: str | Annotated[list[str], Field(min_length=1)] | None = None
    """The column of images, arrays or text; several inputs or texts; or a table's features. Inferred if it can be."""
    label: str | Annotated[list[str], Field(min_length=2)] | None = None
    """The column of labels, or a column for each class or target. Inferred where only one can be meant."""
    classes: Classes = None
    """The classes in order, as a list of labels, or by name with several labels each. The second of two is positive."""
    client: str | None = None
    """The column that names each example's client. `file` makes each file a client, unless a column has that name."""
    kind: Kind | Annotated[list[Kind], Field(min_length=2)] | None = None
    """What an input is, where neither the file nor the model settles that. For several inputs, a list."""
    channels: Literal["first", "last"] | None = None
    """The axis of a series that has its channels. By default the shorter of the two."""
    test: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share held out for testing when the source has no test split."""
    validation: Share = 0.0
    """The share of the training data held out for validation."""
    public: Share = 0.0
    """The share of the training data that no client holds. `model.init: public_data` pretrains on it."""
    holdout: Literal["examples", "clients"] = "examples"
    """Hold out a share of each client's examples, or whole clients."""
    stratify: Annotated[bool, OnlyWith("data.holdout", ("examples",))] = False
    """Keep each class's share among each client's held-out examples."""
    test_clients: Annotated[list[str], listed(str | int)] = Field(default=[])
    """These clients, by name, are the whole test data and do not train."""
    drop_unseen_clients: bool = False
    """Leave out the held-out examples of clients that have no training example, and so no personal model."""
    limit: Count | None = None
    """Use at most this many training examples; whole clients, if there is a client column."""
    max_clients: Count | None = None
    """Use a seeded sample of this many of the source's training clients. The others' held-out examples go too."""
    seed: Whole = 0
    """Seeds the held-out data, the limits and the evaluated subsets, so that they stay as `seed` varies."""
    normalize: bool = True
    """Standardise each channel or feature by the training examples. Otherwise pixels are scaled to [0, 1].

    It is off by default for a Dataset's tensors and arrays.
    """
    augment: Annotated[Augment, WrapValidator(read_augment, json_schema_input_type=Augment | str)] = False
    """`true` pads training images by 4, crops at random and flips half. Or a list of torchvision's v2 transforms."""
    masks: bool | None = None
    """Whether the targets are masks, which move with their images. By default, those of the images' size are."""
    ignore: Annotated[int, Field(ge=-32768, le=32767)] | None = None
    """The value of a mask's pixels that count nowhere. By default 255, unless the masks hold only 0 and 255."""
    resize: Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | None = None
    """Give the model images of this side, or [height, width]."""
    shape: Annotated[list[Count], Field(min_length=1, max_length=3)] | None = None
    """Read each array in this shape, such as [3, 32, 32] for a flat image."""
    mean: Annotated[list[float] | None, Needs("data.normalize")] = None
    """With `std`, the values to standardise by: one for each channel or column of numbers. Pixels count from 0 to 1."""
    std: Annotated[list[Positive] | None, Needs("data.normalize")] = None
    """See `mean`."""
    exclude: list[str] = Field(default=[])
    """Columns that are not to be read: a table's non-features, or a chat's `system` or `tools`."""
    categorical: list[str] = Field(default=[])
    """Columns of a table that hold categories, although they look like numbers."""
    categories: dict[str, Annotated[list[str], Field(min_length=1)]] = Field(default={})
    """By column, its categories, in place of those of the training rows. Any other value is encoded as zeros."""
    missing: list[str] | None = None
    """What marks a missing value in a table, besides an empty cell. By default NA, N/A, NaN, null and ?."""
    delimiter: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """What separates a CSV file's cells, where the file leaves that open."""
    quotes: bool | None = None
    """Whether quotation marks enclose a CSV or TSV file's cells. If false, they are part of the text."""
    sheet: Annotated[str, Field(min_length=1)] | None = None
    """The name of the sheet to read, where a workbook has several tables."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numbers that are stored as text, where the file leaves that open."""
    header: bool | None = None
    """Whether a CSV file's or a sheet's first row names its columns, where the file leaves that open."""
    encoding: Annotated[str, AfterValidator(_check_text_encoding)] | None = None
    """A CSV or JSON file's encoding, such as `cp1250`, in place of the detected one."""
    users: Annotated[list[Count], Field(min_length=2, max_length=2)] | None = None
    """Read a seeded subset of a TensorFlow Federated file's clients: [training, test]."""
    variant: str | None = None
    """Which data set of a TensorFlow Federated SQLite file, such as `all` or `digits_only`."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """For text: a Hugging Face id or a folder. By default the model's own."""
    max_tokens: TokenCount | None = None
    """Cut texts at this many tokens, with the special ones. By default only a classifier's are cut, at 256."""
    window: TokenCount | None = None
    """Longer texts are read in windows of this many tokens: by default 256, 1,024 for chats and 512 for tagging."""
    max_sentences: Count | None = None
    """Each client keeps only its first so many texts of each split."""
    text_unit: Literal["characters", "words"] | None = None
    """What labelled text is split into. By default characters for `char_lstm` and next characters, else words."""
    vocabulary: Annotated[Count | None, NotWith("data.words")] = None
    """How many of labelled text's commonest words get an id (10,000 by default), or how many token ids there are."""
    words: Annotated[list[str], Field(min_length=1)] | None = None
    """Labelled text's vocabulary of words or characters, in place of the training rows' commonest."""

    @property
    def size(self) -> tuple[int, int] | None:
        """The height and the width that `resize` asks for."""
        if self.resize is None:
            return None
        if isinstance(self.resize, int):
            return self.resize, self.resize
        return self.resize[0], self.resize[1]

    @property
    def is_augmented(self) -> bool:
        """Whether training examples differ from epoch to epoch, by `augment` or by a Dataset's random transforms."""
        return bool(self.augment) or FolderFacts.of(self.source).is_one_draw

    @model_validator(mode="after")
    def _mean_comes_with_std(self) -> "DataConfig":
        if len(self.mean or ()) != len(self.std or ()):
            raise ValueError("data.mean and data.std need as many values as each other")
        return self


class LabelNoise(Settings):
    share: Annotated[float, Field(gt=0, le=1)] = 1.0
    rate: Annotated[float, Field(ge=0, le=1)]


class PartitionConfig(Settings):
    kind: Literal[
        "iid", "dirichlet", "shards", "unbalanced_shards", "quantity", "classes", "natural", "file", "vertical"
    ] = "iid"
    """How examples go to clients. With `data.client` the default is `natural`."""
    clients: Annotated[Count | None, _WITH_SYNTHETIC_CLIENTS] = None
    """The population. By default the number of natural clients, or else 10."""
    alpha: Annotated[
        float, Field(gt=0), OnlyWith("partition.kind", ("dirichlet", "quantity")), NotWith("partition.sizes")
    ] = 0.5
    """The Dirichlet concentration of each class; for `quantity`, of each client's size."""
    scheme: Annotated[
        Literal["balanced", "sequential", "per_class", "per_client"], OnlyWith("partition.kind", ("dirichlet",))
    ] = "balanced"
    """Which Dirichlet construction to use."""
    size_sigma: Annotated[
        float,
        Field(ge=0, le=100),
        OnlyWith("partition.kind", ("dirichlet",)),
        OnlyWith("partition.scheme", ("balanced", "sequential")),
    ] = 0.0
    """The σ of log-normal client sizes."""
    shards_per_client: Annotated[Repeats, OnlyWith("partition.kind", ("shards", "unbalanced_shards"))] = 2
    """Label-sorted shards a client; the mean, for unbalanced shards."""
    sizes: Annotated[
        Annotated[list[Positive], Field(min_length=1)] | None, OnlyWith("partition.kind", ("quantity",))
    ] = None
    """Each client's share of the examples, in place of a draw."""
    classes_per_client: Annotated[Count, OnlyWith("partition.kind", ("classes",))] = 2
    """How many classes each client holds."""
    group_size: Annotated[Count | None, OnlyWith("partition.kind", ("natural",))] = None
    """Join this many natural clients at a time, in the order of their names."""
    path: Annotated[Annotated[str, Field(min_length=1)] | None, OnlyWith("partition.kind", ("file",))] = None
    """A table with the columns example and client, or JSON with each client's list of examples."""
    parties: Annotated[
        int, Field(ge=2, le=1000), OnlyWith("partition.kind", ("vertical",)), NotWith("partition.columns")
    ] = 2
    """Cut a table's columns, in order, into so many even runs; or images into so many upright strips."""
    columns: Annotated[
        Annotated[list[Annotated[list[str], Field(min_length=1)]], Field(min_length=2)] | None,
        OnlyWith("partition.kind", ("vertical",)),
    ] = None
    """A list of columns for each party."""
    rotation: Annotated[int, Field(ge=2, le=360)] | None = None
    """With k here, client i's images are turned by 360° · (i mod k) / k."""
    feature_noise: NonNegative | None = None
    """With σ here, client i of m gets noise of deviation σ · i / (m − 1) on pixels that count from 0 to 1."""
    label_noise: LabelNoise | None = None
    """`{share, rate}`: on that share of the clients, each training label becomes another with that chance."""
    test_clients: Annotated[Count | None, _WITH_SYNTHETIC_CLIENTS, NotWith("partition.sizes")] = None
    """Cut the test split into this many clients, by the same scheme."""
    seed: Whole | None = None
    """Seeds the partition. Null follows the run's `seed`."""

    @property
    def skews_inputs(self) -> bool:
        """Whether each client's images are changed in a way of its own."""
        return bool(self.rotation or self.feature_noise)
