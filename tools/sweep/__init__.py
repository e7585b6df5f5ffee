"""dqn-sweep: plans runs, and trains them on this machine or on SLURM."""
