"""Automation, the improvement loop: its cycles, their steps, and each archetype's status."""
