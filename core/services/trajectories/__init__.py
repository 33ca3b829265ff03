"""What is done with stored trajectories: import, rewards, the judge, datasets and export."""
