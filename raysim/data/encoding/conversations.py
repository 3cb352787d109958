"""A file's rows as chats, in the form that `apply_chat_template` takes."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raysim.data.encoding.column_types import is_text
from raysim.data.encoding.text import Column, texts_of
from raysim.data.encoding.text_columns import HISTORY, SYSTEM, TOOLS, is_written_chat
from raysim.storage.arrays import objects_of
from raysim.storage.tables import folded

Message = dict[str, Any]

_ROLE_OF_SPEAKER = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "assistant", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "tool", "function_response"), "tool"),
}
_EXPECTED_FORM = "it should list messages, each with a `role`, and text as its `content`"
_TURN = ("user", "assistant")
_LOOKS_LIKE_ASSISTANT = {"assistant", "ai", "bot", "chatbot", "gpt", "model"}


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_length: int = 0
    """How many messages are only the prompt, whoever says them."""
    has_history: bool = False
    """Whether it begins with the turns of Alpaca's `history`, whose answers are learned too."""
    may_lack_answer: bool = False
    """Whether it is in ShareGPT's form, whose published files have chats that were saved before any answer."""

    @property
    def answers(self) -> list[int]:
        """The places of the messages that a model is to learn."""
        places = range(self.prompt_length, len(self.messages))
        return [place for place in places if _is_learned(self.messages[place])]


def _is_learned(message: Message) -> bool:
    """A weight of 0 is OpenAI's mark for an answer that is only to be read."""
    return bool(message["role"] == "assistant" and message.get("weight") != 0)


def read_chats(inputs: Sequence[Column], context: Sequence[Column]) -> list[Chat]:
    """`inputs` is one column of chats, or those of prompts and then one of answers."""
    if len(inputs) == 1:
        return read_prompts(inputs, context)
    answers = _chats_in(inputs[-1], "assistant")
    chats = []
    for prompt, answer in zip(read_prompts(inputs[:-1], context), answers, strict=True):
        prompt_length = 0 if prompt.has_history else len(prompt.messages)
        chats.append(replace(prompt, messages=prompt.messages + answer.messages, prompt_length=prompt_length))
    return chats


def read_prompts(inputs: Sequence[Column], context: Sequence[Column]) -> list[Chat]:
    """`inputs` is one column of chats or texts, or an instruction and its input, as Alpaca has them."""
    if len(inputs) == 1:
        chats = _chats_in(inputs[0], "user")
    else:
        pairs = zip(texts_of(*inputs[0]), inputs[1][0].to_pylist(), strict=True)
        chats = [Chat([{"role": "user", "content": f"{task}\n\n{more}" if more else task}]) for task, more in pairs]
    for cells, place in context:
        add = _ADD_CONTEXT[folded(place.column)]
        for row, cell in enumerate(objects_of(cells)):
            try:
                chats[row] = add(chats[row], cell) if cell else chats[row]
            except ValueError as error:
                raise place.error(row, f"{error}. To leave the column out, list it in data.exclude") from None
    return chats


def _chats_in(column: Column, role: str) -> list[Chat]:
    """A plain text is one message of that role."""
    cells, place = column
    place.refuse_missing(cells)
    values = objects_of(cells)
    chats = []
    for row, value in enumerate(values):
        try:
            if isinstance(value, str) and not (is_text(cells.type) and is_written_chat(value)):
                chats.append(Chat([{"role": role, "content": value}]))
            else:
                chats.append(_chat_of(_parsed(value)))
        except ValueError as error:
            raise place.error(row, str(error)) from None
    return chats


def _parsed(value: Any) -> Any:
    """A CSV file, and many Parquet files, hold nested values as JSON in a cell of text."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{value!r:.60} is not valid JSON") from None


def _chat_of(messages: Any) -> Chat:
    if isinstance(messages, dict):  # a column of answers may hold single messages
        messages = [messages]
    if not (isinstance(messages, list) and all(isinstance(message, dict) for message in messages)):
        raise ValueError(_EXPECTED_FORM)
    if all("from" in message and "role" not in message for message in messages):
        return Chat([_from_sharegpt(message) for message in messages], may_lack_answer=True)
    return Chat([_checked(message) for message in messages])


def _from_sharegpt(message: Message) -> Message:
    speaker = str(message["from"]).strip().casefold()
    text = message.get("value")
    if speaker not in _ROLE_OF_SPEAKER:
        raise ValueError(f"the speaker {message['from']!r} is none of {', '.join(_ROLE_OF_SPEAKER)}")
    if speaker == "function_call":
        calls = _parsed(text)
        functions = calls if isinstance(calls, list) else [calls]
        tool_calls = [{"type": "function", "function": function} for function in functions]
        return _checked({"role": "assistant", "content": "", "tool_calls": tool_calls})
    if not isinstance(text, str):
        raise ValueError("each message with a `from` should have text as its `value`")
    others = {key: value for key, value in message.items() if key not in ("from", "value")}
    return _checked(others | {"role": _ROLE_OF_SPEAKER[speaker], "content": text})


def _checked(message: Message) -> Message:
    message = {key: value for key, value in message.items() if value is not None}
    role = message.get("role")
    content = message.get("content")
    calls = message.get("tool_calls")
    if not isinstance(role, str) or (content is None and not calls):
        raise ValueError(_EXPECTED_FORM)
    if role != "assistant" and role.strip().casefold() in _LOOKS_LIKE_ASSISTANT:
        raise ValueError(f"the role {role!r} would count as a prompt. Rename it to `assistant`")
    if "function_call" in message:
        raise ValueError("chat templates would leave its `function_call` out. Write it as one of `tool_calls`")
    if calls and not (isinstance(calls, list) and all(map(_has_name, calls))):
        raise ValueError("`tool_calls` should list calls, each with a `function` that has a `name`")
    is_tool_result = role in ("tool", "ipython", "tool_results")
    if not (content is None or isinstance(content, str) or is_tool_result or _lists_texts(content)):
        raise ValueError("a message's `content` should be text, or list parts of the type `text`")
    return message


def _lists_texts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    )


def function_of(tool: dict[str, Any]) -> Any:
    """Return the part of a tool, or of a call of one, that has its name. Files have it wrapped or bare."""
    return tool.get("function", tool)


def _has_name(tool: Any) -> bool:
    function = function_of(tool) if isinstance(tool, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _with_tools(chat: Chat, cell: Any) -> Chat:
    listed = _parsed(cell) or []
    tools = [_parsed(tool) for tool in (listed if isinstance(listed, list) else [listed])]
    if not all(map(_has_name, tools)):
        raise ValueError("it should list tools, each with a `name` or with a `function` that has one")
    return replace(chat, tools=[*(chat.tools or ()), *tools] or None)


def _with_system_message(chat: Chat, cell: Any) -> Chat:
    if not isinstance(cell, str):
        raise ValueError("it should be the text of a system message")
    first = chat.messages[0] if chat.messages else {}
    if first.get("role") != "system":
        return replace(chat, messages=[{"role": "system", "content": cell}, *chat.messages])
    if first.get("content") != cell:
        raise ValueError("the chat has another system message of its own")
    return chat


def _with_history(chat: Chat, cell: Any) -> Chat:
    pairs = _parsed(cell)
    if not (isinstance(pairs, list) and all(map(_is_pair_of_texts, pairs))):
        raise ValueError("it should list the earlier turns, each as a prompt and its answer")
    earlier = [{"role": role, "content": text} for pair in pairs for role, text in zip(_TURN, pair, strict=True)]
    return replace(chat, messages=earlier + chat.messages, has_history=bool(earlier))


def _is_pair_of_texts(pair: Any) -> bool:
    return isinstance(pair, list) and list(map(type, pair)) == [str, str]


_ADD_CONTEXT = {HISTORY: _with_history, SYSTEM: _with_system_message, **dict.fromkeys(TOOLS, _with_tools)}
