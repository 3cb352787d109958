"""Chats and instructions as rows of token ids, in which all but the answers is marked."""

from collections.abc import Iterator, Sequence
from datetime import date
from os.path import commonprefix
from typing import Any

import numpy as np
import pyarrow as pa

from raysim.core.catalog import CHAT_TOKENS
from raysim.core.notices import notify, some
from raysim.data.encoding.columns import is_messages
from raysim.data.encoding.text import MARK, Column, Tokenizer, texts_of
from raysim.storage.hub_models import first_line
from raysim.storage.tables import Place

PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
# Some templates print today's date, which would change the data from day to day.
_TODAY = date(2025, 1, 1)
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_ANSWERING_ROLES = {"assistant", "ai", "bot", "chatbot", "gpt", "model"}

Chat = list[dict[str, Any]]


class ChatTokenizer(Tokenizer):
    default_window = CHAT_TOKENS
    _beheaded = 0
    _other_roles: frozenset[str] = frozenset()

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"is_chat": True}

    def rows(self, columns: Sequence[Column]) -> np.ndarray:
        if not self.loaded.chat_template:
            self._ends()
            self.loaded.chat_template = PLAIN_TEMPLATE
            notify(f"{self._name} has no chat template, so each message is written as `role: content`.")
        place, rows = columns[0][1], []
        for row, (chat, first) in enumerate(_chats(columns)):
            self._other_roles |= {str(message["role"]) for message in chat} - _ROLES
            if answering := [role for role in self._other_roles if role.strip().casefold() in _ANSWERING_ROLES]:
                raise place.error(row, f"the role {answering[0]!r} would count as a prompt. Rename it to `assistant`")
            try:
                rows.append(self._marked(chat, first))
            except Exception as error:  # a template raises what it likes
                raise place.error(row, first_line(error).rstrip(".")) from None
        return self._first_windows(rows)

    def finish(self) -> None:
        super().finish()
        if self._other_roles:
            roles = some(sorted(map(repr, self._other_roles)))
            notify(f"Messages with these roles count as prompts, since only `assistant` answers: {roles}.")
        if self._beheaded:
            notify(
                f"{self._beheaded:,} prompts are longer than {self.limit:,} tokens, so the model reads only their end."
            )

    def _marked(self, chat: Chat, first: int) -> np.ndarray:
        """The assistant's messages from `first` on are the answers."""
        text = self._written(chat)
        encoded = self.loaded(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ends = np.array(encoded["offset_mapping"]).reshape(-1, 2)[:, 1]
        is_answer = np.zeros(len(ends), bool)
        for turn in (turn for turn in range(first, len(chat)) if chat[turn]["role"] == "assistant"):
            start, stop = self._answer_in(text, chat, turn)
            is_answer |= (ends > start) & (ends <= stop)
        if not is_answer[1:].any():
            raise ValueError("it has no answer to learn from, which is a message with the role `assistant`")
        return np.asarray(np.array(encoded["input_ids"]) + MARK * ~is_answer)

    def _answer_in(self, text: str, chat: Chat, turn: int) -> tuple[int, int]:
        """All that the template writes for this turn after its cue to answer, so the token that ends it too."""
        start = _shared(text, self._written(chat[:turn], cue=True)) if turn else 0
        stop = _shared(text, self._written(chat[: turn + 1]))
        content = (chat[turn].get("content") or "").strip()
        if not turn or content not in text[start:stop]:  # some templates write the last turn unlike the others
            if (start := text.find(content, start)) < 0:
                raise ValueError(f"the chat template rewrites message {turn + 1}, so the answer cannot be found in it")
            stop = max(stop, start + len(content))
        return start, stop

    def _written(self, chat: Chat, cue: bool = False) -> str:
        return str(
            self.loaded.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=cue, strftime_now=_TODAY.strftime
            )
        )

    def _windows(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Every token of an answer is predicted once, with at least half a window of what came before it."""
        answers = 1 + np.flatnonzero(ids[1:] < MARK)
        self._beheaded += answers[0] >= self.limit
        while len(answers):
            first = int(answers[0])
            start = 0 if first < self.limit else min(first - self.limit // 2, len(ids) - self.limit)
            window = ids[start : start + self.limit].copy()
            if start:
                window[: first - start] |= MARK
            yield window
            answers = answers[answers >= start + self.limit]


def _shared(*texts: str) -> int:
    return len(commonprefix(texts))  # noqa: RUF071 (they are no paths)


def _chats(columns: Sequence[Column]) -> Iterator[tuple[Chat, int]]:
    """Each with the number of messages that are only its prompt."""
    if len(columns) == 1:
        return ((chat, 0) for chat in _messages(*columns[0], "user"))
    prompts = _messages(*columns[0], "user")
    if len(columns) == 3:  # Alpaca's `input`, which most rows leave empty
        contexts = zip(texts_of(*columns[0]), columns[1][0].to_pylist(), strict=True)
        prompts = [[{"role": "user", "content": f"{task}\n\n{more}" if more else task}] for task, more in contexts]
    pairs = zip(prompts, _messages(*columns[-1], "assistant"), strict=True)
    return ((prompt + answer, len(prompt)) for prompt, answer in pairs)


def _messages(cells: pa.Array, place: Place, role: str) -> list[Chat]:
    """A text is one message of that role."""
    if not is_messages(cells.type):
        return [[{"role": role, "content": text}] for text in texts_of(cells, place)]
    place.refuse_missing(cells)
    # Arrow gives each message the keys of all.
    chats = [[{k: v for k, v in (one or {}).items() if v is not None} for one in chat] for chat in cells.to_pylist()]
    for row, chat in enumerate(chats):
        if not chat or not all(
            "role" in one and (isinstance(one.get("content"), str) or "tool_calls" in one) for one in chat
        ):
            raise place.error(row, "it should list messages, each with a `role`, and text as its `content`")
    return chats
