"""dqn-compare: statistics, tables and figures of runs."""
