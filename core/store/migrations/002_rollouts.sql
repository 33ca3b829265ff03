CREATE TABLE run_rollouts (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    step INTEGER NOT NULL,
    kind TEXT NOT NULL,
    reward REAL,
    body TEXT NOT NULL
);
CREATE INDEX run_rollouts_by_step ON run_rollouts (run, step);
