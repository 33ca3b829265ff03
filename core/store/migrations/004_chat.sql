-- A conversation becomes a tree; core/store/turn_tree.py says what the columns mean.
ALTER TABLE turns ADD COLUMN parent INTEGER;
ALTER TABLE turns ADD COLUMN round INTEGER;
ALTER TABLE turns ADD COLUMN followed INTEGER NOT NULL DEFAULT 1;
ALTER TABLE turns ADD COLUMN picked_at REAL;
-- The content with its case folded. For turns from before this migration, the first search fills it in.
ALTER TABLE turns ADD COLUMN search TEXT;
CREATE INDEX turns_not_searchable ON turns (id) WHERE search IS NULL;
UPDATE turns SET parent = (
    SELECT max(earlier.id) FROM turns AS earlier WHERE earlier.conversation = turns.conversation AND earlier.id < turns.id
);

ALTER TABLE conversations ADD COLUMN targets TEXT NOT NULL DEFAULT '[]';
UPDATE conversations SET targets = json_array(target) WHERE target IS NOT NULL;
-- Only the last reply's target was kept, and that on the conversation.
UPDATE turns SET body = json_set(body, '$.target', (SELECT target FROM conversations WHERE id = turns.conversation))
WHERE id IN (SELECT max(id) FROM turns GROUP BY conversation);

-- One with no body is being made or deleted.
CREATE TABLE batches (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    body TEXT,
    answered INTEGER NOT NULL DEFAULT 0,
    failed INTEGER NOT NULL DEFAULT 0
);

CREATE TABLE batch_prompts (
    batch INTEGER NOT NULL REFERENCES batches,
    place INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (batch, place)
);

CREATE TABLE batch_replies (
    batch INTEGER NOT NULL REFERENCES batches,
    item INTEGER NOT NULL,
    failed INTEGER NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (batch, item)
);
CREATE INDEX batch_failures ON batch_replies (batch, item) WHERE failed;
