from draftgate_load.cli import main

main()
