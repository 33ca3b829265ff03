-- Keys are never here: they are in the system keyring or the environment.
CREATE TABLE backends (
    name TEXT PRIMARY KEY,
    body TEXT NOT NULL
);
