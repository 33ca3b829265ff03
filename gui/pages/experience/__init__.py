"""The Experience page: trajectories, the judge, traces and environments."""
