"""The offline HTML pages: a run's report, and a comparison of runs."""
