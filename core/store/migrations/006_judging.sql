-- What a judge said of a group. The key is a hash of the judge and the rollouts.
CREATE TABLE verdicts (
    id INTEGER PRIMARY KEY,
    rubric TEXT NOT NULL,
    key TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (rubric, key)
);

CREATE TABLE trace_sets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    body TEXT NOT NULL
);

CREATE TABLE traces (
    trace_set INTEGER NOT NULL REFERENCES trace_sets ON DELETE CASCADE,
    place INTEGER NOT NULL,
    target TEXT NOT NULL,
    completed INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    reward REAL,
    body TEXT NOT NULL,
    PRIMARY KEY (trace_set, place)
);
-- So that counting a set reads none of its text.
CREATE INDEX trace_standings ON traces (trace_set, target, place, completed, failed, reward);
