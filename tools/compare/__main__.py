from dqn_tools.compare.command import cli

cli()
