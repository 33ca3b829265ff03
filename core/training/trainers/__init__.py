"""TRL's trainers, made to share a process with chat. They know the engine only through `Supervision`."""
