"""The small windows that the menus open. Each is built from the menu bar and the context."""
