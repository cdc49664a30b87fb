from trtserve.cli.main import main

main()
