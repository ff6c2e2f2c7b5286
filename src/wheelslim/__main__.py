from wheelslim.cli import run

run()
