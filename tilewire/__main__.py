from tilewire.cli.main import main

main(prog_name="tilewire")
