from qpasses.cli.main import run

run()
