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

-- Replies that reached the length limit are counted, and kept out of training data.
ALTER TABLE batches ADD COLUMN cut_off INTEGER NOT NULL DEFAULT 0;
UPDATE batches SET cut_off = (
    SELECT count(*) FROM batch_replies AS reply
    WHERE batch = batches.id AND json_valid(reply.body) AND json_extract(reply.body, '$.finish_reason') = 'length'
);

-- A trace kept only the length of its last reply.
ALTER TABLE traces ADD COLUMN cut_off INTEGER NOT NULL DEFAULT 0;
UPDATE traces SET cut_off = 1, body = json_set(body, '$.finish_reason', 'length')
WHERE NOT failed AND json_valid(body) AND json_extract(body, '$.tokens') >= (
    SELECT json_extract(sets.body, '$.request.max_tokens') FROM trace_sets AS sets
    WHERE id = trace_set AND json_valid(sets.body)
);
DROP INDEX trace_standings;
CREATE INDEX trace_standings ON traces (trace_set, target, place, completed, failed, cut_off, reward);

-- The trajectories of those traces, and of feedback in chat, did not say how their replies had ended.
CREATE TEMP TABLE cut_trajectories AS
SELECT id AS trajectory, 'length' AS reason FROM trajectories
WHERE trajectory_id IN (SELECT json_extract(body, '$.trajectory') FROM traces WHERE cut_off)
UNION ALL
SELECT trajectories.id, json_extract(turns.body, '$.reply.finish_reason') FROM trajectories
JOIN trajectory_details AS details ON details.trajectory = trajectories.id AND json_valid(details.body)
JOIN turns ON turns.id = json_extract(details.body, '$.metadata.turn') AND json_valid(turns.body)
WHERE source = 'chat' AND episode_id = 'chat-' || turns.conversation AND trajectory_id NOT LIKE '%-correction'
AND json_extract(turns.body, '$.reply.finish_reason') IN ('length', 'cancelled');
UPDATE trajectory_details SET body = json_set(body, '$.metadata.finish_reason', reason)
FROM cut_trajectories WHERE cut_trajectories.trajectory = trajectory_details.trajectory AND json_valid(body);
DROP TABLE cut_trajectories;
