"""GRPO on the groups that an Atropos server collects from its environments."""
