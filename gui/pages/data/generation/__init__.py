"""Having a teacher generate a dataset: the form, its sample, and the job."""
