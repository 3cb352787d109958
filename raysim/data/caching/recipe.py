"""All besides the files that decides the decoded content."""

from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from raysim.config.data_schema import DataConfig
from raysim.core.catalog import LABELLED_TEXT_TOKENS
from raysim.data.encoding.cells import Roles, typed
from raysim.data.encoding.chats import ChatTokenizer
from raysim.data.encoding.columns import Columns
from raysim.data.encoding.decode import Form
from raysim.data.encoding.framing import Framing
from raysim.data.encoding.text import LabelledTokenizer, Tokenizer
from raysim.storage.tables import Source, folded

_SETTINGS = ("resize", "shape", "categorical", "missing", "delimiter", "decimal", "header", "encoding", "reading")
_TOKENIZERS = {"text": Tokenizer, "chat": ChatTokenizer, "tokenised": LabelledTokenizer}


@dataclass(frozen=True)
class Recipe:
    columns: Columns
    forms: tuple[Form, ...]
    task: str
    """classification, multilabel or regression."""
    data: DataConfig
    text_unit: str | None = None
    framing: Framing | None = None
    positions: int | None = None
    """The most tokens that a row may have for the model."""

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        name = self.data.tokenizer
        return _TOKENIZERS[self.columns.kind](name, self.data.max_tokens, self.positions) if name else None

    @property
    def max_tokens(self) -> int:
        return self.data.max_tokens if "max_tokens" in self.data.model_fields_set else LABELLED_TEXT_TOKENS

    def key(self) -> list[Any]:
        text = [self.tokenizer and self.tokenizer.digest(), self.max_tokens, self.text_unit, self.positions]
        settings = [getattr(self.data, name) for name in _SETTINGS] + [self.framing and asdict(self.framing)]
        return [vars(self.columns), list(map(asdict, self.forms)), self.task, settings, text]

    def with_cells_read(self, source: Source) -> Source:
        """Outside a table, a format that stores types is taken at its word."""
        columns, is_text = self.columns, self.columns.kind in ("words", *_TOKENIZERS)
        if source.format != "csv" and (columns.kind not in ("table", "stacked") or self.data.reading == 1):
            return source
        inputs, labels = (frozenset(map(folded, names)) for names in (columns.inputs, columns.labels))
        none, is_class = frozenset[str](), self.task != "regression"
        client = folded(columns.client) if columns.client and not source.client else None
        roles = Roles(
            none if is_text else inputs,
            labels if is_class else none,
            none if is_class else labels,
            client,
            inputs if is_text else none,
        )
        return typed(source, roles, self.data)
