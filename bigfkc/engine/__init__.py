"""Planning, passes over the data, fitting and labelling, for jobs and estimators alike. Start at `run`."""
