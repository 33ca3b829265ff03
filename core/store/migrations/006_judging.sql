-- judging
SELECT 1;
