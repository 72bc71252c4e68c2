"""One plan, one run, one scan and one label pass, for the jobs and the estimators alike."""
