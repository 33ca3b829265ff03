"""The Evaluation page: what a version gets wrong, and the rows that taught it so."""
