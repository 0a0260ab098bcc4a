"""Studies of estimators: the comparison, sweeps, and tuning by exact moments."""
