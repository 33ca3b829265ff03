"""The social-deduction game: a suspect keeps to a story under questioning."""
