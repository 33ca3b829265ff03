"""Work on stored trajectories: import, late outcomes, judging, datasets and export."""
