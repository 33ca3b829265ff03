-- Versions that are not here, whose names are never given to other weights. They outlive their archetype.
-- One with no body went with its archetype before this table, and only its run tells of it.
CREATE TABLE reserved_versions (
    archetype TEXT NOT NULL,
    version TEXT NOT NULL,
    body TEXT,
    PRIMARY KEY (archetype, version)
) WITHOUT ROWID;
INSERT INTO reserved_versions SELECT archetype, version, body FROM deleted_versions;
DROP TABLE deleted_versions;
INSERT OR IGNORE INTO reserved_versions (archetype, version)
SELECT json_extract(body, '$.archetype'), json_extract(body, '$.version') FROM runs WHERE json_valid(body)
EXCEPT SELECT archetype, version FROM versions;
