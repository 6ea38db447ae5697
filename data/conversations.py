"""Chats from JSON Lines, read and checked."""

from pathlib import Path
from typing import Any, NamedTuple

from .decoding import HALF_CHARACTER, read_text
from .folders import some
from .json_lines import read_objects

Message = dict[str, Any]
_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'
_ROLES = "system", "developer", "user", "assistant", "tool"
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Chat(NamedTuple):
    """One line's messages, with the positions of the answers to train on."""

    line: int
    messages: list[Message]
    answers: list[int]
    tools: list[Any] | None


def read_chats(path: Path, encoding: str | None) -> list[Chat]:
    """The chats of a file. Malformed ones are refused together, or the user would mend one for each start."""
    if path.is_dir():
        raise ValueError(f"{path} is a folder: give a JSON Lines file of chats")
    chats, faults = [], []
    for line, record in read_objects(path, read_text(path, encoding), _EXAMPLE):
        try:
            chats.append(_chat(line, record))
        except ValueError as error:
            faults.append((line, error))
    if faults:
        (line, cause), *others = faults
        more = f". Also malformed: line(s) {some([str(line) for line, _ in others], 10)}" if others else ""
        raise ValueError(f"{path}, line {line}: {cause}. Mend the line or remove it{more}")
    if not chats:
        raise ValueError(f"{path} is empty: give a chat on each line, as in {_EXAMPLE}")
    return chats


def _chat(line: int, record: dict[str, Any]) -> Chat:
    prompt: list[Any] = []
    if key := next((key for key in ("messages", "conversations") if record.get(key) is not None), None):
        rest = _listed(record, key)
    elif "prompt" in record and "completion" in record:
        prompt, rest = _listed(record, "prompt", "user"), _listed(record, "completion", "assistant")
    else:
        keys = some(list(record), 10) or "none"
        raise ValueError(f"a chat needs the keys prompt and completion, or looks like {_EXAMPLE}; its keys are {keys}")
    messages = [_message(number, each) for number, each in enumerate([*prompt, *rest], 1)]
    answers = [
        i for i, m in enumerate(messages) if i >= len(prompt) and m["role"] == "assistant" and m.get("weight", 1)
    ]
    if not (answers := [i for i in answers if i]):  # a greeting that opens the chat answers nothing
        raise ValueError("no message of the assistant answers another, so there is nothing to train on")
    if not isinstance(tools := record.get("tools"), list | None):
        raise ValueError(f"tools is {some([repr(tools)])}, not a list")
    return Chat(line, messages, answers, tools or None)


def _listed(record: dict[str, Any], key: str, role: str | None = None) -> list[Any]:
    value = record[key]
    if role and isinstance(value, str):
        return [{"role": role, "content": value}]
    if not isinstance(value, list):
        raise ValueError(f"{key} is {some([repr(value)])}, not {'a text or ' * bool(role)}a list of messages")
    return value


def _message(number: int, given: Any) -> Message:
    if isinstance(given, dict) and given.keys() >= {"from", "value"}:
        given = {"role": _SHAREGPT_ROLES.get(str(given["from"]), given["from"]), "content": given["value"]}
    if not isinstance(given, dict) or "role" not in given:
        raise ValueError(f"message {number} is {some([repr(given)])}, not an object with a role and a content")
    message = {key: value for key, value in given.items() if value is not None}
    role, content = str(given["role"]).strip().lower(), message.get("content", "" if given.get("tool_calls") else None)
    if role not in _ROLES:
        raise ValueError(f"message {number} has the role {given['role']!r}, which is none of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"the content of message {number} is {some([repr(content)])}, not a text")
    if half := HALF_CHARACTER.search(content):  # tokenizers refuse it
        raise ValueError(f"message {number} holds {half[0]!a}, which is half of a character")
    if role == "assistant" and not content.strip() and not given.get("tool_calls"):
        raise ValueError(f"message {number}, the assistant's, is empty")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"the weight of message {number} is {message['weight']!r}, not 0 or 1")
    return message | {"role": role, "content": content}
