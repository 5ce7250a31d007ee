from packwell.cli import main

main(prog_name="packwell")
