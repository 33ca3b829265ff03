-- Narrow, so that filters and sorting read no long text. Trajectories outlive their archetype, as a record.
CREATE TABLE trajectories (
    id INTEGER PRIMARY KEY,
    trajectory_id TEXT NOT NULL UNIQUE,
    archetype TEXT,
    agent_id TEXT,
    scenario_id TEXT,
    episode_id TEXT,
    window_id TEXT NOT NULL,
    source TEXT NOT NULL,
    start_time INTEGER NOT NULL,
    end_time INTEGER,
    final_status TEXT,
    total_reward REAL,
    late_reward INTEGER NOT NULL DEFAULT 0,
    final_pnl REAL,
    ai_judge_reward REAL,
    is_training_data INTEGER NOT NULL DEFAULT 1,
    used_in_training INTEGER NOT NULL DEFAULT 0,
    step_count INTEGER NOT NULL DEFAULT 0,
    opening TEXT NOT NULL DEFAULT '',
    -- Its ids and opening, with their case folded.
    search TEXT NOT NULL DEFAULT ''
);
CREATE INDEX trajectories_by_time ON trajectories (start_time);
CREATE INDEX trajectories_by_archetype ON trajectories (archetype, start_time);
CREATE INDEX trajectories_by_window ON trajectories (window_id);
CREATE INDEX trajectories_by_scenario ON trajectories (scenario_id);

-- The other fields. `ended`, and a step's `sent`, are digests of what came, which tell a repeat from a clash.
CREATE TABLE trajectory_details (
    trajectory INTEGER PRIMARY KEY REFERENCES trajectories ON DELETE CASCADE,
    ended TEXT,
    body TEXT NOT NULL
);

CREATE TABLE trajectory_steps (
    trajectory INTEGER NOT NULL REFERENCES trajectories ON DELETE CASCADE,
    step_number INTEGER NOT NULL,
    sent TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (trajectory, step_number)
);

-- The datasets that were made from each. A run on one of them marks its trajectories as used.
CREATE TABLE trajectory_datasets (
    dataset TEXT NOT NULL,
    trajectory INTEGER NOT NULL REFERENCES trajectories ON DELETE CASCADE,
    PRIMARY KEY (dataset, trajectory)
) WITHOUT ROWID;
CREATE INDEX trajectory_datasets_by_trajectory ON trajectory_datasets (trajectory);

CREATE TRIGGER trajectories_used AFTER UPDATE OF status ON runs WHEN NEW.status = 'completed' BEGIN
    UPDATE trajectories SET used_in_training = 1 WHERE id IN (
        SELECT trajectory FROM trajectory_datasets
        WHERE dataset IN (SELECT json_extract(value, '$.dataset') FROM json_each(NEW.body, '$.stages'))
    );
END;

-- Feedback on replies in chat.
ALTER TABLE turns ADD COLUMN thumb TEXT;
ALTER TABLE turns ADD COLUMN correction TEXT;
-- Picks from before there were trajectories. The engine records them at its next start.
CREATE TABLE unrecorded_picks AS SELECT conversation, id AS turn FROM turns WHERE picked_at IS NOT NULL;
