"""From tokens to a reply: text, reasoning, tool calls and structured output."""
