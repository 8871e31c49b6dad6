from deeptimestream.cli import main

main()
