from dqn_tools.sweep.command import cli

cli()
