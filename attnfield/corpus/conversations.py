"""Conversations: their usual layouts, and their ids through a tokenizer's chat template."""

import ast
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from attnfield.theory.core.errors import AttnfieldError, one_line

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
CONVERSATION_EXTRAS = ("system", "tools")
"""Fields beside a conversation that belong to it."""
_CHARS_PER_TOKEN = 6
"""More than most text has."""
_TOKENS_A_CUT_CHANGES = 32
_USUAL_ROLES = ("system", "user", "assistant", "tool")
_SHAREGPT_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bard": "assistant",
    "bing": "assistant",
    "ai": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "observation": "tool",
}


@dataclass(frozen=True)
class Conversation:
    """Turns with a `role` and a `content`, as chat templates take them."""

    turns: list[dict[str, Any]]
    place: str = field(default="the conversation", compare=False)
    """Where it was read, for error messages."""
    tools: list[Any] | None = None


def is_conversation(value: Any) -> bool:
    """Whether `value` is a list of turns."""
    return isinstance(value, list | tuple | np.ndarray) and len(value) > 0 and is_turn(value[0])


def is_turn(value: Any) -> bool:
    """Whether it has `role` and `content`, or `from` and `value`."""
    return (
        isinstance(value, Mapping)
        and ("role" in value or "from" in value)
        and ("content" in value or "value" in value or "tool_calls" in value)
    )


def read_conversation(
    value: Any, place: str = "the conversation", record: Mapping[str, Any] | None = None
) -> Conversation:
    """Bring `messages` or ShareGPT `conversations` to one form.

    Args:
        value: The list of turns, or that list as a table's cell spells it.
        place: Where it was read, for error messages.
        record: The row that holds it. Its `system` and `tools`, if it has any, are used.
    """
    value = spelled_list(value, place)
    if not is_conversation(value):
        raise AttnfieldError(f"{place}: expected a list of turns, each with 'role' and 'content'")
    turns = [_turn(turn, f"{place}, turn {number}") for number, turn in enumerate(value, 1)]
    system, tools = (record.get(name) if record else None for name in CONVERSATION_EXTRAS)
    if isinstance(system, str) and system.strip() and turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": system})
    tools = spelled_list(tools, place)
    return Conversation(turns, place, tools if isinstance(tools, list) and tools else None)


def spelled_list(value: Any, place: str) -> Any:
    """The list that a cell spells in JSON, or in Python as pandas writes it. Else `value`."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(value.strip())
        except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
            continue
    raise AttnfieldError(f"{place}: this cell begins like a list, but is not valid JSON")


def _turn(turn: Any, place: str) -> dict[str, Any]:
    # Parquet gives every turn all the keys that any turn has, as nulls.
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, Mapping) else {}
    role = given.get("role", given.get("from"))
    if not (is_turn(turn) and isinstance(role, str)):
        raise AttnfieldError(f"{place}: a turn needs 'role' and 'content', or 'from' and 'value'")
    role = role.strip().lower()
    content = _content(
        given.pop("value", None) if "content" not in given else given["content"], place
    )
    given.pop("from", None)
    return {**given, "role": _SHAREGPT_ROLES.get(role, role), "content": content}


def _content(content: Any, place: str) -> str:
    """A turn's text, which may come in parts."""
    parts = content if isinstance(content, list | np.ndarray) else [content]
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    if content is not None and not all(isinstance(text, str) for text in texts):
        raise AttnfieldError(f"{place}: the content must be text, or parts that are all text")
    return "" if content is None else "".join(texts)  # type: ignore[arg-type]


def conversation_text(tokenizer: Any, conversation: Conversation, *, prompt: bool = False) -> str:
    """The conversation as the model reads it.

    Args:
        tokenizer: The library's `Tokenizer`.
        conversation: From `read_conversation`.
        prompt: End where the model would go on: after a user's turn, with the opening of the
            assistant's; within an assistant's turn, before the mark that would close it.
    """
    text = _templated(tokenizer.source, conversation, prompt, tokenize=False)
    for turn in conversation.turns:
        # Many templates pass over a role that they do not know.
        if turn["role"] not in _USUAL_ROLES and turn["content"].strip() not in text:
            raise AttnfieldError(
                f"{conversation.place}: the model's chat template leaves out the turns of "
                f"{turn['role'][:40]!r}; the usual roles are {', '.join(_USUAL_ROLES)}"
            )
    return text


def conversation_ids(
    tokenizer: Any,
    conversations: Sequence[Conversation],
    start_token: int,
    *,
    prompt: bool = False,
    most: int | None = None,
) -> list[np.ndarray]:
    """Each conversation's ids, [T], with exactly one start token, whatever the template adds.

    Args:
        tokenizer: The library's `Tokenizer`.
        conversations: From `read_conversation`.
        start_token: The id at position 0.
        prompt: As in `conversation_text`.
        most: Give only so many ids of each, and spare the work on the others.
    """
    if _has_coded_template(tokenizer.source):
        found = [_templated(tokenizer.source, one, prompt, tokenize=True) for one in conversations]
    else:
        texts = [conversation_text(tokenizer, one, prompt=prompt) for one in conversations]
        found = tokenizer.encode(texts) if most is None else _beginnings(tokenizer, texts, most)
    return [with_one_start(ids, start_token)[:most] for ids in found]


def _beginnings(tokenizer: Any, texts: list[str], least: int) -> list[list[int]]:
    """Each text's ids, of which only the first `least` are sure to be there and to be right."""
    tokens = least + _TOKENS_A_CUT_CHANGES
    found = tokenizer.encode([text[: _CHARS_PER_TOKEN * tokens] for text in texts])
    return [
        tokenizer.encode([text])[0] if len(ids) < tokens < len(text) / _CHARS_PER_TOKEN else ids
        for text, ids in zip(texts, found, strict=True)
    ]


def _has_coded_template(source: Any) -> bool:
    """Mistral's own class builds the ids itself, and reads no special token from text."""
    return "MistralCommon" in type(source).__name__


def _templated(source: Any, conversation: Conversation, prompt: bool, tokenize: bool) -> Any:
    answering = conversation.turns[-1]["role"] == "assistant"
    # Mistral's class takes a last turn of the assistant's only as one that goes on.
    left_open = answering and (prompt or _has_coded_template(source))
    if not (_has_coded_template(source) or getattr(source, "chat_template", None)):
        raise AttnfieldError(
            f"{conversation.place} is a conversation, but this model's tokenizer has no chat "
            "template: use a chat model, or give text"
        )
    try:
        found = source.apply_chat_template(
            conversation.turns,
            tools=conversation.tools,
            tokenize=tokenize,
            return_dict=False,
            add_generation_prompt=prompt and not answering,
            continue_final_message=left_open,
        )
    # A template is a program, and raises what it likes.
    except Exception as error:
        raise AttnfieldError(
            f"{conversation.place}: the model's chat template refuses it: {one_line(error)}"
        ) from error
    if left_open and not prompt:
        return found + ([source.eos_token_id] if tokenize else source.eos_token)
    return found


def with_one_start(ids: Any, start_token: int) -> np.ndarray:
    """`ids` as int64, beginning with the start token once, however often they did."""
    ids = np.asarray(ids, dtype=np.int64)
    starts = int(np.logical_and.accumulate(ids == start_token).sum())
    return np.concatenate([[start_token], ids[starts:]])
