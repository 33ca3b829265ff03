-- The last day's requests to backends that have a quota.
CREATE TABLE quota_use (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    backend TEXT NOT NULL,
    ended REAL NOT NULL,
    tokens INTEGER NOT NULL
);
CREATE INDEX quota_use_by_time ON quota_use (backend, ended);

-- The most that each of a run's unanswered calls may take.
CREATE TABLE run_holds (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    cost REAL NOT NULL
);
