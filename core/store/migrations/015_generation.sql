CREATE TABLE generation_jobs (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT NOT NULL);

-- An item is one prompt, one passage or one request for messages. It is done once it has a row here.
CREATE TABLE generated_rows (
    job INTEGER NOT NULL REFERENCES generation_jobs,
    item INTEGER NOT NULL,
    place INTEGER NOT NULL,
    dropped TEXT,
    -- A cause that depends on the other rows, and so is worked out again as they come.
    screened TEXT,
    confidence REAL,
    body TEXT NOT NULL,
    PRIMARY KEY (job, item, place)
);
CREATE INDEX generated_row_causes ON generated_rows (job, dropped, screened, place);

-- The most that each of a job's unanswered calls may take.
CREATE TABLE generation_holds (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    cost REAL NOT NULL
);
