"""The Archetypes page: creating and editing archetypes."""
