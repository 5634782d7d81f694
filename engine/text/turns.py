"""Rearranges turns that agents send and that a template would refuse or drop."""

from collections.abc import Sequence

from engine.text.dialect import Dialect, Message


def with_known_roles(conversation: Sequence[Message], dialect: Dialect) -> list[Message]:
    """Opening instructions are joined. Later ones become the user's, and stay where they are."""
    fitted: list[Message] = []
    for message in conversation:
        if message["role"] == "developer" and not dialect.takes_developer:
            message = message | {"role": "system"}
        if message["role"] != "system" or not fitted or dialect.takes_later_system:
            fitted.append(message)
        elif len(fitted) == 1 and fitted[0]["role"] == "system":
            fitted[0] = _joined(fitted[0], message)
        else:
            fitted.append(message | {"role": "user"})
    return fitted


def alternating(conversation: Sequence[Message], dialect: Dialect) -> list[Message]:
    """For a template in which user and assistant must take turns.

    What the user says right after a tool's result joins that result.
    """
    turns: list[Message] = []
    for message in conversation:
        if message["role"] == "system" and not dialect.takes_system:
            message = message | {"role": "user"}
        role = message["role"]
        is_empty = role == "assistant" and not message["content"] and "tool_calls" not in message
        if is_empty and message is not conversation[-1]:
            continue
        last = turns[-1]["role"] if turns and "tool_calls" not in turns[-1] else None
        if role == last != "tool" or (role, last) == ("user", "tool"):
            turns[-1] = _joined(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _joined(first: Message, second: Message) -> Message:
    content = "\n\n".join(filter(None, (first["content"], second["content"])))
    return second | first | {"content": content}
