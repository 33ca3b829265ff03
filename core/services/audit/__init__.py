"""Audits a dataset: its labels' spellings, conflicts, near-duplicates and doubtful labels."""
