-- What a run settled as it began, apart from the run itself, which is sent to clients at every step.
CREATE TABLE run_setups (run INTEGER PRIMARY KEY REFERENCES runs, body TEXT NOT NULL);
CREATE TABLE sweeps (id INTEGER PRIMARY KEY AUTOINCREMENT, body TEXT NOT NULL);
