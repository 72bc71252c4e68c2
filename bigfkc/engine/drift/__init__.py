"""Judge whether new rows differ from the fitted ones. Start at `Drift` in `verdict`."""
