"""The launcher tinker: the learning is done by Thinking Machines' service, through its SDK."""
