"""The cast: creating and editing archetypes."""
