"""Any OpenEnv server, over its WebSocket: its HTTP routes keep no state between steps."""
