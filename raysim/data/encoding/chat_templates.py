"""Writing a chat with a tokenizer's template, and finding its answers in the text.

A template is a program, and may write a message in any way, or not at all. So each message is also written with a tag
at its end. The tags show where the messages went, and whether any is missing.
"""

import copy
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from os.path import commonprefix
from typing import Any

from raysim.data.encoding.conversations import Chat, Message, function_of
from raysim.storage.hub_models import first_line

PLAIN_TEMPLATE = (
    "{{ bos_token or eos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

# Some templates print today's date, which would change the data from day to day. transformers passes no function
# to a template, so a macro takes the place of its own.
_TODAY = date(2025, 1, 1)
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(format) %}{% set written = namespace(text=format) %}"
    "{% for code, value in fixed_date %}{% set written.text = written.text.replace(code, value) %}{% endfor %}"
    "{{ written.text }}{% endmacro %}\n"
)
_DATE_CODES = [f"%{letter}" for letter in "aAbBcCdDeFgGhHIjmMpRSTuUVwWxXyYzZ"]
_FIXED_DATE = [[code, _TODAY.strftime(code)] for code in _DATE_CODES] + [["%-d", "1"], ["%-m", "1"]]

# Digits pass through any filter, and through JSON, as they are.
_TAG_START = "7391846205"
_TAG = re.compile(rf"{_TAG_START}\d{{9}}")
_GENERATION_BLOCK = re.compile(r"\{%-?\s*generation\s*-?%\}")


@dataclass(frozen=True)
class Answer:
    """An answer's place in a chat's text, in characters."""

    start: int
    """Where a model that was given the cue to answer would begin to write."""
    content_end: int
    stop: int
    """The end of all that the template writes to close the turn."""


@dataclass(frozen=True)
class _Tag:
    text: str
    place: int | None
    """The index of the message that it is in, or None if it is in the list of tools."""
    what: str | None
    """How an error names the tagged piece. It is None for a blank piece, which a template may leave out."""


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def write(self, chat: Chat, cue: bool = False) -> str:
        """Return the chat's text. With `cue`, it ends where the model is to answer."""
        return str(self._apply(chat, tokenize=False, add_generation_prompt=cue))

    def write_whole(self, chat: Chat, cue: bool = False) -> str:
        """Return the chat's text, or refuse it if the template leaves any of it out."""
        text = self.write(chat, cue)
        tagged, tags = _tagged(chat)
        _check_nothing_is_dropped(chat, text, self.write(tagged, cue), tags)
        return text

    def find_answers(self, chat: Chat) -> tuple[str, list[Answer]]:
        """Return the chat's text as `write_whole` does, and where its answers are."""
        written = _WrittenChat(self, chat)
        return written.text, [written.find_answer(place) for place in chat.answers]

    def marked_tokens(self, chat: Chat) -> list[int] | None:
        """Return which tokens are the assistant's, if the template itself says so with `{% generation %}`."""
        if not _GENERATION_BLOCK.search(self._source(chat)):
            return None
        return list(self._apply(chat, return_dict=True, return_assistant_tokens_mask=True)["assistant_masks"])

    def _source(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            return PLAIN_TEMPLATE
        source = str(self._tokenizer.get_chat_template(tools=chat.tools))
        return _FIXED_DATE_MACRO + source if "strftime_now" in source else source

    def _apply(self, chat: Chat, **options: Any) -> Any:
        source = self._source(chat)
        if source.startswith(_FIXED_DATE_MACRO):
            options["fixed_date"] = _FIXED_DATE
        try:
            return self._tokenizer.apply_chat_template(chat.messages, chat.tools, chat_template=source, **options)
        except Exception as error:  # a template raises what it likes
            raise ValueError(f"the chat template refuses it: {first_line(error).rstrip('.')}") from None


class _WrittenChat:
    def __init__(self, template: ChatTemplate, chat: Chat) -> None:
        self._template = template
        self._chat = chat
        self.text = template.write(chat)
        self._tagged, self._tags = _tagged(chat)
        self._tagged_text = template.write(self._tagged)
        _check_nothing_is_dropped(chat, self.text, self._tagged_text, self._tags)

    def find_answer(self, place: int) -> Answer:
        """Compare the text around the answer with that of the chat as far as the cue, and as far as the answer.

        Only what follows the last message is compared, since many templates write a chat's last turn unlike the others.
        """
        content_end = self._end_of(place)
        closing = self._text_after_last(place, cue=False)
        stop = content_end + _length_of_match(self.text[content_end:], closing)
        return Answer(min(self._start_of(place), content_end), content_end, stop)

    def _start_of(self, place: int) -> int:
        if not place:
            first, *others = self._chat.messages
            with_tag = replace(self._chat, messages=[first | {"content": _TAG_START}, *others])
            return _length_of_match(self.text, self._template.write(with_tag))
        prompt_end = self._end_of(place - 1)
        cue = self._text_after_last(place - 1, cue=True)
        return prompt_end + _length_of_match(self.text[prompt_end:], cue)

    def _end_of(self, place: int) -> int:
        """Return where a message's own text ends."""
        rest = _text_after(self._tagged_text, self._tags, place)
        if rest is None or not self.text.endswith(rest):  # the template has read the other messages' tags
            tagged, tags = _tagged(self._chat, only=place)
            rest = _text_after(self._template.write(tagged), tags, place)
        if rest is None or not self.text.endswith(rest):
            raise ValueError(f"the chat template rewrites message {place + 1}, so the answers cannot be found")
        return len(self.text) - len(rest)

    def _text_after_last(self, place: int, cue: bool) -> str:
        """Return what the template writes after a message, in a chat that ends with it."""
        shortened = replace(self._tagged, messages=self._tagged.messages[: place + 1])
        return _text_after(self._template.write(shortened, cue), self._tags, place) or ""


def _check_nothing_is_dropped(chat: Chat, text: str, tagged_text: str, tags: Sequence[_Tag]) -> None:
    written = set(_TAG.findall(tagged_text))
    for tag in tags:
        if tag.what and tag.text not in written:
            remedy = "Take it out of the chats" if tag.place is not None else "List `tools` in data.exclude"
            raise ValueError(f"the chat template would drop {tag.what}. {remedy}, or use another template")
    for place, message in enumerate(chat.messages):
        content = message.get("content")
        if content and isinstance(content, list) and message["role"] != "tool" and str(content) in text:
            raise ValueError(f"the chat template takes only text as a `content`, and message {place + 1} has a list")


def _text_after(tagged_text: str, tags: Sequence[_Tag], place: int) -> str | None:
    """Return what follows a message's last tag, without the later messages' tags."""
    starts = [tagged_text.find(tag.text) for tag in tags if tag.place == place]
    if max(starts, default=-1) < 0:
        return None
    return _TAG.sub("", tagged_text[max(starts) :])


def _tagged(chat: Chat, only: int | None = None) -> tuple[Chat, list[_Tag]]:
    """Return a copy with a tag at the end of each text, tool and call; or of those of the message at `only`."""
    tagged = copy.deepcopy(chat)
    tags: list[_Tag] = []

    def add_tag(holder: dict[str, Any], key: str, place: int | None, what: str | None) -> None:
        tags.append(_Tag(f"{_TAG_START}{len(tags):09}", place, what))
        holder[key] = _with_tag(holder[key], tags[-1].text)

    for place, message in enumerate(tagged.messages):
        if only in (None, place):
            for holder, key, what in _pieces_of(message, f"message {place + 1} ({message['role']})"):
                add_tag(holder, key, place, what)
    if only is None:
        for tool in tagged.tools or ():
            add_tag(function_of(tool), "name", None, "the tools")
    return tagged, tags


def _pieces_of(message: Message, name: str) -> Iterator[tuple[dict[str, Any], str, str | None]]:
    """Yield each piece that a template must write: the object that holds it, its key there, and what it is."""
    content = message.get("content", "")
    calls = message.get("tool_calls") or []
    if isinstance(content, list) and content and all(isinstance(part, dict) and "text" in part for part in content):
        yield from ((part, "text", name if str(part["text"]).strip() else None) for part in content)
    elif str(content).strip():
        yield message, "content", f"the text beside the tool call of {name}" if calls else name
    elif not calls:
        yield message, "content", None
    for function in map(function_of, calls):
        yield function, "name", f"a tool call of {name}"
        arguments = function.get("arguments")
        if arguments and arguments != "{}":
            as_text = ", which are text and not an object" if isinstance(arguments, str) else ""
            yield function, "arguments", f"the arguments of a tool call of {name}{as_text}"


def _with_tag(value: Any, tag: str) -> Any:
    """Add the tag so that taking it out of the written text gives the value's own text."""
    if isinstance(value, str):
        end = len(value.rstrip())  # many templates trim a text
        return value[:end] + tag + value[end:]
    if isinstance(value, dict) and value:
        *others, (last_key, last_value) = value.items()
        return dict(others) | {last_key + tag: last_value}
    if isinstance(value, list) and value:
        return [*value[:-1], _with_tag(value[-1], tag)]
    return f"{value}{tag}"


def _length_of_match(text: str, expected: str) -> int:
    """Return how far a text begins as expected. <think> and <tool_call> do not match in their first letters."""
    shared = commonprefix([text, expected])  # noqa: RUF071 (they are no paths)
    return len(shared if shared == expected else re.sub(r"<[^\s<>]*\Z", "", shared))
