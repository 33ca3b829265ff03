"""The improvement loop: its cycles, their steps, and where each archetype stands."""
