"""Built-in rewards, and the rewards that a recipe names."""
