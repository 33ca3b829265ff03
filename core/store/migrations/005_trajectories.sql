-- trajectories
SELECT 1;
