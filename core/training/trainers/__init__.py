"""TRL's trainers, adapted to share a process with chat. They reach the engine only through `StageContext`."""
