from boxforge.cli.entry import main

main()
