"""The shape of a chat reply: thinking, an answer and tool calls."""
