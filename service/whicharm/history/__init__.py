"""Reads and writes the history: the SQL record of definitions, trials, rewards and their rollups.

*Rollups* are what the writer derives from the rows, such as totals, cohorts and sequential tests. A *shard*
is one of 16 groups of experiments, by a hash of the name, with one stream in Redis and one lock in SQL. A
17th holds the links. A *stamp* identifies one version of an experiment's definition.
"""
