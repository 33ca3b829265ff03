"""What lasts across restarts: the database and the files beside it."""
