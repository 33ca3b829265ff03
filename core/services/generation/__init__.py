"""Dataset generation: a teacher answers prompts, or writes rows from documents or a description."""
