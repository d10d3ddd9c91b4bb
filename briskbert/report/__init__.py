"""Where a run's figures go: a file for each destination, behind one small interface."""
