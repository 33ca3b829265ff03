-- quotas
SELECT 1;
