from draftgate.cli import main

main()
