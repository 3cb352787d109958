"""Chats and instructions as rows of token ids, in which all but the answers is marked."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from raysim.core.catalog import CHAT_TOKENS
from raysim.core.errors import DataError
from raysim.core.notices import notify, some
from raysim.data.encoding.chat_templates import Answer, ChatTemplate
from raysim.data.encoding.conversations import Chat, read_chats
from raysim.data.encoding.text import MARK, Column, Tokenizer

_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_ONE_EXCHANGE = Chat([{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello."}])


class ChatTokenizer(Tokenizer):
    default_window = CHAT_TOKENS
    learns_whole_turns = False
    """Whether all that closes an answer's turn is learned, so also a line break after its end token."""
    _beheaded = 0
    _other_roles: frozenset[str] = frozenset()

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"is_chat": True}

    @cached_property
    def template(self) -> ChatTemplate:
        if not self.loaded.is_fast:
            raise DataError(f"data.tokenizer: chats need a fast tokenizer, and {self._name} has none.")
        if not self.loaded.chat_template:
            self._ends()
            notify(f"{self._name} has no chat template, so each message is written as `role: content`.")
        return ChatTemplate(self.loaded)

    def rows(self, columns: Sequence[Column], context: Sequence[Column] = ()) -> np.ndarray:
        template = self.template
        place = columns[0][1]
        rows = []
        for row, chat in enumerate(read_chats(columns, context)):
            self._other_roles |= {message["role"] for message in chat.messages} - _ROLES
            try:
                rows.append(self._marked(chat, template))
            except ValueError as error:
                raise place.error(row, str(error)) from None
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

    def end_of_turn_tokens(self) -> list[int]:
        """Return the special tokens that the template writes after an answer."""
        text, (answer,) = self.template.find_answers(_ONE_EXCHANGE)
        closing = self.loaded(text[answer.content_end : answer.stop], add_special_tokens=False)["input_ids"]
        return [token for token in closing if token in self._added_tokens]

    @cached_property
    def _added_tokens(self) -> set[int]:
        return {number for number, token in self.loaded.added_tokens_decoder.items() if token.content.strip()}

    def _marked(self, chat: Chat, template: ChatTemplate) -> np.ndarray:
        """Return the chat's token ids, with `MARK` added to those that are not learned."""
        if not chat.answers:
            if chat.may_lack_answer:
                return np.array([MARK, MARK])
            raise ValueError("it has no answer to learn from, which is a message with the role `assistant`")
        text, answers = template.find_answers(chat)
        encoded = self.loaded(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        ids = np.array(encoded["input_ids"])
        token_ends = np.array([end for _, end in encoded["offset_mapping"]])
        spans = [self._tokens_of(answer, text, ids, token_ends) for answer in answers]
        is_learned = np.zeros(len(ids), bool)
        has_unlearned_answers = len(spans) < sum(message["role"] == "assistant" for message in chat.messages)
        marked = None if self.learns_whole_turns or has_unlearned_answers else template.marked_tokens(chat)
        if marked is not None:
            is_learned[:] = marked
        for place, span in zip(chat.answers, spans, strict=True):
            if not span:
                raise ValueError(f"the chat template writes nothing for message {place + 1} (assistant)")
            # A template's own marks may leave the end token out.
            is_learned[span[-1:] if is_learned[span].any() else span] = True
        return np.asarray(ids + MARK * ~is_learned)

    def _tokens_of(self, answer: Answer, text: str, ids: np.ndarray, token_ends: np.ndarray) -> range:
        """Return the places of an answer's tokens, up to its end token."""
        first = int(np.searchsorted(token_ends, answer.start, side="right"))
        if self.learns_whole_turns:
            return range(first, int(np.searchsorted(token_ends, answer.stop, side="right")))
        # A model stops at its end token, so it never writes the line break that many templates put after that.
        closing = text[answer.content_end : answer.stop]
        stop = _tokens_up_to(answer.content_end + len(closing.rstrip() or closing), token_ends)
        # gpt-oss closes an earlier turn with another token than the last, and GLM with the next speaker's.
        if not closing.strip() and stop < len(ids) and ids[stop] in self._added_tokens:
            stop += 1
        return range(first, stop)

    def _windows(self, ids: np.ndarray) -> Iterator[np.ndarray]:
        """Every token of an answer is predicted once, with at least half a window of what came before it."""
        answers = 1 + np.flatnonzero(ids[1:] < MARK)
        if not len(answers):  # its row is left out later, so that the other rows keep their numbers
            yield ids
            return
        self._beheaded += answers[0] >= self.limit
        while len(answers):
            first = int(answers[0])
            start = 0 if first < self.limit else min(first - self.limit // 2, len(ids) - self.limit)
            window = ids[start : start + self.limit].copy()
            if start:
                window[: first - start] |= MARK
            yield window
            answers = answers[answers >= start + self.limit]


def _tokens_up_to(end: int, token_ends: np.ndarray) -> int:
    """Return how many tokens it takes to cover a text up to this character."""
    count = int(np.searchsorted(token_ends, end, side="right"))
    is_within_a_token = count < len(token_ends) and (not count or token_ends[count - 1] < end)
    return count + 1 if is_within_a_token else count
