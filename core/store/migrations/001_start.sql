-- A `body` is the JSON of the schema type of the same name; the other columns are what queries need.

CREATE TABLE archetypes (
    name TEXT PRIMARY KEY,
    body TEXT NOT NULL
);

CREATE TABLE versions (
    id INTEGER PRIMARY KEY,
    archetype TEXT NOT NULL REFERENCES archetypes ON DELETE CASCADE,
    version TEXT NOT NULL,
    body TEXT NOT NULL,
    UNIQUE (archetype, version)
);

-- Append only. An archetype's newest row names its live version.
CREATE TABLE deployments (
    id INTEGER PRIMARY KEY,
    archetype TEXT NOT NULL REFERENCES archetypes ON DELETE CASCADE,
    version TEXT NOT NULL,
    action TEXT NOT NULL,
    reason TEXT NOT NULL,
    time REAL NOT NULL
);
CREATE INDEX deployments_by_archetype ON deployments (archetype);

CREATE TABLE benchmarks (
    id INTEGER PRIMARY KEY,
    archetype TEXT NOT NULL REFERENCES archetypes ON DELETE CASCADE,
    body TEXT NOT NULL
);
CREATE INDEX benchmarks_by_archetype ON benchmarks (archetype);

-- One that was removed or edited again stays, unlisted, while a run or a benchmark names it.
CREATE TABLE datasets (
    id TEXT PRIMARY KEY,
    listed INTEGER NOT NULL,
    body TEXT NOT NULL,
    edits TEXT
);

-- Runs outlive their archetype, as a record.
CREATE TABLE runs (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    status TEXT NOT NULL,
    body TEXT NOT NULL
);

CREATE TABLE run_metrics (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    step INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (run, step)
) WITHOUT ROWID;

CREATE TABLE run_log (
    id INTEGER PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    body TEXT NOT NULL
);
CREATE INDEX run_log_by_run ON run_log (run);

CREATE TABLE conversations (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    title TEXT NOT NULL,
    target TEXT,
    updated_at REAL NOT NULL
);

CREATE TABLE turns (
    id INTEGER PRIMARY KEY,
    conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
    body TEXT NOT NULL
);
CREATE INDEX turns_by_conversation ON turns (conversation);

CREATE TABLE activity (
    id INTEGER PRIMARY KEY,
    body TEXT NOT NULL
);
