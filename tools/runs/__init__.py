"""Reads run directories, for dqn-sweep and dqn-compare."""
