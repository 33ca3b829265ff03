"""OpenAI's Responses protocol, as a translation to and from chat completions."""
