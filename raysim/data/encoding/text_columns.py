"""Which columns hold the text or the chat. An identifier never does, and where several could, the user is asked."""

import re
from collections import Counter
from collections.abc import Sequence

from raysim.core.errors import DataError
from raysim.core.notices import some
from raysim.data.encoding.column_types import is_free_text, is_list, is_nested, is_text
from raysim.data.encoding.dates import holds_dates
from raysim.data.encoding.identifiers import are_codes, has_identifier_name
from raysim.storage.arrays import objects_of
from raysim.storage.formats import IMAGE_SUFFIXES
from raysim.storage.tables import Source, folded

Layouts = Sequence[tuple[str, ...]]

SYSTEM = "system"
TOOLS = ("tools", "functions")
HISTORY = "history"
_TEXT_NAMES = ("text", "tokens", "snippets", "sentence", "x")
_PAIRS = (
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question1", "question2"),
    ("question", "sentence"),
    ("text1", "text2"),
    ("text_a", "text_b"),
)
_WHOLE_CHATS = (("messages",), ("conversations",))
_PROMPTS_AND_ANSWERS = (
    ("prompt", "completion"),
    ("instruction", "input", "output"),
    ("instruction", "context", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_MESSAGE_KEYS = {"role", "from"}
# A list of messages in a cell of text, in JSON's notation or in Python's.
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_MOST_SAMPLED_COLUMNS = 40


def find_pair(names: Sequence[str]) -> list[str]:
    """Return the columns of a pair of texts, if they have the usual names."""
    return _first_layout(_PAIRS, names)


def find_chat(source: Source, names: Sequence[str]) -> list[str]:
    """Return the column of chats, or those of prompts and answers, if the file has them."""
    chats = [name for name in names[:_MOST_SAMPLED_COLUMNS] if holds_chats(source, name)]
    # One that has the usual name is taken at its word, so that a bad row gets its own message.
    nested = [name for name in names if name in chats or is_nested(source.header.types[name])]
    usual = _first_layout(_WHOLE_CHATS, nested) or _first_layout(_PROMPTS_AND_ANSWERS, names)
    return usual or ([_only(chats, source)] if chats else [])


def find_prompt(source: Source) -> list[str]:
    """Return the columns of new rows that a chat model is to answer."""
    names = source.header.schema.names
    prompts = [layout[:-1] for layout in _PROMPTS_AND_ANSWERS]
    chat = find_chat(source, names)
    if chat:
        return chat[:-1] or chat
    usual = _first_layout([*prompts, ("question",), ("text",)], names)
    if not usual and source.format == "csv":  # its first row may be a prompt, and not a header
        raise DataError(f"{source.header.origin} needs a header with a column `prompt`. Its first row: {some(names)}.")
    return usual or for_language_model(source, [name for name in names if folded(name) != SYSTEM])


def find_chat_context(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """Return the columns of a chat's earlier turns, its system message and its tools, in that order.

    The columns in `taken` have another use, or are excluded.
    """
    left_out = set(map(folded, taken))
    spelled = {folded(name): name for name in reversed(names) if folded(name) not in left_out}
    return [spelled[name] for name in (HISTORY, SYSTEM, *TOOLS) if name in spelled]


def for_language_model(source: Source, names: Sequence[str]) -> list[str]:
    """Return the columns of a chat, or else the column of plain text."""
    chat = find_chat(source, names)
    texts = [name for name in _with_usual_names(source, names) if name not in chat]
    if chat and texts:
        raise DataError(
            f"data.input: in {source.header.origin} it could be [{some(chat)}], of which a model learns the answers, "
            f"or {texts[0]}, of which it learns every token. Name one."
        )
    return chat or [_only(texts or _possible_texts(source, names), source)]


def for_classifier(source: Source, names: Sequence[str]) -> str:
    """Return the column of a labelled text."""
    candidates = find_pair(names) or _with_usual_names(source, names)
    if not candidates:
        candidates = _possible_texts(source, names)
        sampled = candidates[:_MOST_SAMPLED_COLUMNS]
        candidates = [name for name in sampled if not _holds_categories(source, name)] or candidates
    return _only(candidates, source)


def holds_text(source: Source, column: str) -> bool:
    """Return whether a column holds sentences, and not categories or the names of images."""
    texts = _sampled_texts(source, column)
    if source.format == "leaf" and not all(text.lower().endswith(IMAGE_SUFFIXES) for text in texts):
        return any(" " in text or len(text) >= 20 for text in texts)
    return is_free_text(Counter(texts))


def holds_chats(source: Source, column: str) -> bool:
    if not is_nested(source.header.types[column]):
        texts = [text for text in _sampled_texts(source, column) if text.strip()]
        return 2 * sum(map(is_written_chat, texts)) > len(texts)
    lists = [cell for cell in objects_of(source.sample(column)[0]) if isinstance(cell, list) and cell]
    return any(isinstance(cell[0], dict) and _MESSAGE_KEYS & cell[0].keys() for cell in lists)


def is_written_chat(text: str) -> bool:
    return bool(_WRITTEN_MESSAGES.match(text))


def _first_layout(layouts: Layouts, names: Sequence[str]) -> list[str]:
    """Return the first of these sets of columns that the file has, as it spells them."""
    spelled = {folded(name): name for name in names}
    complete = (layout for layout in layouts if spelled.keys() >= set(layout))
    return [spelled[name] for name in next(complete, ())]


def _with_usual_names(source: Source, names: Sequence[str]) -> list[str]:
    return [name for name in names if folded(name) in _TEXT_NAMES and is_text(source.header.types[name])]


def _possible_texts(source: Source, names: Sequence[str]) -> list[str]:
    """Nested columns count, so that a text which raysim cannot read does not give way to a column beside it."""
    candidates = []
    for name in names:
        kind = source.header.types[name]
        is_list_of_texts = is_list(kind) and is_text(kind.value_type)
        if (is_text(kind) or is_list_of_texts or is_nested(kind)) and not has_identifier_name(name):
            candidates.append(name)
    if len(candidates) > _MOST_SAMPLED_COLUMNS:
        return candidates
    samples = {name: _sampled_texts(source, name) for name in candidates}
    return [name for name, texts in samples.items() if not (are_codes(texts) or holds_dates(set(texts)))]


def _holds_categories(source: Source, column: str) -> bool:
    """Return whether a column's texts are few, short and repeated, as a source or a language is."""
    counts = Counter(_sampled_texts(source, column))
    return bool(counts) and 2 * len(counts) <= counts.total() and not is_free_text(counts)


def _sampled_texts(source: Source, column: str) -> list[str]:
    if not is_text(source.header.types[column]):
        return []
    return [cell for cell in source.sample(column)[0].to_pylist() if isinstance(cell, str)]


def _only(candidates: Sequence[str], source: Source) -> str:
    part = source.header
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise DataError(
            f"data.input: in {part.origin} it could be {' or '.join(candidates[:40])}. Name one, or list several."
        )
    raise DataError(
        f"data.input: {part.origin} has no column of text, other than identifiers. "
        f"Its columns: {some(part.schema.names, 40)}."
    )
