from boxforge.cli.main import main

main()
