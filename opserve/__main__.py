from opserve.service.cli import main

main()
