"""Records as rows in TRL's conversational forms, whatever dialect they came in."""
