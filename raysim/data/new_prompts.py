"""New rows as the prompts that a chat model is to answer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raysim.data.caching.writing import Cells
from raysim.data.encoding.columns import find_column
from raysim.data.encoding.conversations import Chat, read_prompts
from raysim.data.encoding.text_columns import find_chat_context, find_prompt
from raysim.storage.tables import Part, Place, Source


def as_table_of_prompts(batch: Any) -> Any:
    """Return a list of texts, a list of chats or one chat as a table. Anything else is returned as it is."""
    if getattr(batch, "ndim", None) == 1:  # a pandas Series or an array
        batch = batch.tolist()
    if not isinstance(batch, list | tuple) or not batch:
        return batch
    if not isinstance(batch[0], Mapping):
        return {"prompt": list(batch)}
    is_one_chat = {"role", "content"} <= batch[0].keys() or {"from", "value"} <= batch[0].keys()
    return {"prompt": [list(batch)]} if is_one_chat else batch


def prompts_in(source: Source, trained_on: Sequence[str], excluded: Sequence[str]) -> Iterator[tuple[Chat, Place, int]]:
    """Yield each row's prompt, with its batch's place and its index there. `trained_on` are the run's columns."""
    for part in source.parts:
        inputs = _prompt_columns(part, trained_on, source.format)
        context = find_chat_context(part.schema.names, taken=[*inputs, *excluded])
        spellings = {name: name for name in (*inputs, *context)}
        first_row = 0
        for batch in filter(len, part.batches(list(spellings))):
            cells = Cells(batch, spellings, part.origin, first_row)
            first_row += len(batch)
            place = cells[inputs[0]][1]
            chats = read_prompts([cells[name] for name in inputs], [cells[name] for name in context])
            for row, chat in enumerate(map(_without_last_answer, chats)):
                if not chat.messages:
                    raise place.error(row, "it has no message to answer")
                yield chat, place, row


def _prompt_columns(part: Part, trained_on: Sequence[str], kind: str) -> list[str]:
    """Return the run's own columns without that of the answers. A file that lacks those may be in another form."""
    prompt_names = trained_on[:-1] if len(trained_on) > 1 else trained_on
    spellings = [find_column(part, name) for name in prompt_names]
    if spellings and spellings[0]:
        return [spelling for spelling in spellings if spelling]
    return find_prompt(Source({"train": [part]}, format=kind))


def _without_last_answer(chat: Chat) -> Chat:
    """A chat that ends with an answer, as those of the training data do, gets another in its place."""
    messages = list(chat.messages)
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return replace(chat, messages=messages)
