from kbuild.cli import main

main(prog_name="kbuild")
