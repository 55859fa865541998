from draftgate_build.cli import main

main()
